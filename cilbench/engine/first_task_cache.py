"""Training a first task once for all the runs that would train it identically."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from cilbench.engine import checkpoint
from cilbench.engine.learner import train_strategy
from cilbench.networks.network import is_frozen
from cilbench.records.schema import compute_digest
from cilbench.runtime import cuda_streams
from cilbench.training.strategy import Strategy, is_user_defined
from cilbench.training.task import Task


@dataclass(frozen=True, kw_only=True)
class FirstTaskCache:
    """`directory` must last for one command only, in which data, tasks and hardware are fixed."""

    directory: Path
    seed: int
    options: dict[str, Any]

    def train(self, strategy: Strategy, task: Task) -> None:
        """Train `strategy` on `task`, or load the weights of another run that did the same."""
        # Read from the class itself, since a subclass may have changed the loss.
        label = vars(type(strategy)).get("first_task")
        if task.index or not label or strategy.avalanche_plugins or is_frozen(strategy.network):
            return train_strategy(strategy, task)
        metrics, path = task.trainer.metrics, self.directory / self._compute_key(label, strategy, task)
        cuda_streams.release_host()  # The run that holds the file's lock needs the host to finish.
        with FileLock(path.with_suffix(".lock")):
            cuda_streams.acquire_host()
            if (cached := checkpoint.read(path, torch.device("cpu"))) is None:
                train_strategy(strategy, task)
                weights = list(strategy.network.state_dict().values())
                costs = metrics.train_seconds, metrics.steps, metrics.mac_counter.macs, metrics.logs
                checkpoint.write(path, (weights, costs))
                return
        weights, costs = cached
        metrics.train_seconds, metrics.steps, metrics.mac_counter.macs, metrics.logs = costs
        metrics.is_reused = True
        for tensor, values in zip(strategy.network.state_dict().values(), weights, strict=True):
            tensor.copy_(values)
        strategy.network.train()

    def _compute_key(self, label: str, strategy: Strategy, task: Task) -> str:
        shapes = [tuple(tensor.shape) for tensor in strategy.network.state_dict().values()]
        # A user's option may change the first task, whatever the label promises.
        variant = [strategy.name, self.options] if self.options and is_user_defined(type(strategy)) else []
        recipe = replace(task.recipe, incremental_phase=task.phase)
        return compute_digest(
            [label, variant, strategy.logit_adjustment, self.seed, task.context.backbone, shapes, recipe]
        )
