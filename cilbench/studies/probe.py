"""The three diagnostics of Zhou et al. (2023) for which blocks change from task to task."""

import copy
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from cilbench.engine.callbacks import RunCallback
from cilbench.errors import InputError
from cilbench.execution.job_runner import run_job
from cilbench.execution.progress import ProgressReporter
from cilbench.files import get_cache_directory
from cilbench.networks.folding import fuse_for_inference
from cilbench.networks.network import ExpandableNetwork
from cilbench.planning.jobs import Job, make_jobs
from cilbench.planning.planner import make_plan
from cilbench.runtime.device import Hardware
from cilbench.suites.schema import VALIDATION_FRACTION, Suite
from cilbench.training.augmentation import normalize
from cilbench.training.fit_spec import FitSpec, TrainerCallback
from cilbench.training.strategy import Strategy
from cilbench.training.task import Task

COMPARED_PIXELS = 500 * 32 * 32
MIN_COMPARED_IMAGES = 32


def probe(suite: Suite, progress: bool = True) -> pd.DataFrame:
    """Run `suite` at its largest budget, and return a row for each seed, task after the first, and block.

    `progress` shows a progress bar on stderr.
    """
    if suite.scenario == "online":
        raise InputError('scenario is "online"; probe expects tasks that are trained in phases')
    suite = suite.model_copy(
        update={"validation": suite.validation or VALIDATION_FRACTION, "budgets": suite.budgets[-1:]}
    )
    run_plan, *others = make_plan(suite)
    if others or len(run_plan.spec.image_counts) < 2:
        raise InputError(
            f"the suite has {1 + len(others)} variant(s) and {len(run_plan.spec.image_counts)} task(s); "
            "probe expects one strategy with one set of options, and two or more tasks"
        )
    if run_plan.infeasible_reason:
        raise InputError(
            f"{run_plan.spec.strategy_name} on {run_plan.spec.backbone} "
            f"{run_plan.infeasible_reason}; raise the budget"
        )
    jobs = make_jobs(suite, [run_plan], Hardware.choose(suite.device, suite.precision))
    with ProgressReporter([job.record for job in jobs], 0, progress) as reporter:
        rows = [row for job in jobs for row in _probe_job(job, reporter)]
    return pd.DataFrame(rows).assign(strategy=run_plan.spec.strategy_name, backbone=run_plan.spec.backbone)


def suggest_split(rows: pd.DataFrame) -> int:
    """Return the number of blocks before the largest drop in CKA in `rows`, a result of `probe`."""
    drops = rows.groupby("block").cka.mean().diff(-1).dropna()
    return int(drops.index[int(drops.argmax())]) if len(drops) else 1


def compute_linear_cka(first: Tensor, second: Tensor) -> float:
    """Return the centered kernel alignment (Kornblith et al., 2019) of two Gram matrices, each (N, N)."""
    return ((first * second).sum() / (first.norm() * second.norm())).item()


def compute_gram_matrix(activations: Tensor) -> Tensor:
    """Return the Gram matrix, (N, N), of the centered and flattened `activations` of N images."""
    centered = activations.flatten(1).float() - activations.flatten(1).float().mean(0)
    return (centered @ centered.T).cpu().double()


def _get_blocks(network: Any) -> nn.Sequential:
    if type(network) is not ExpandableNetwork:
        raise InputError(
            f"the strategy's network is a {type(network).__name__}; "
            "probe expects an ExpandableNetwork, as replay and der have"
        )
    blocks = [*network.shared, *network.branches[-1].children()]
    return nn.Sequential(*(block for block in blocks if list(block.parameters())))


def _get_filters(block: nn.Module) -> list[Tensor]:
    """Omit biases and BatchNorm's parameters, which are much larger, unless `block` has no others."""
    return [parameter for parameter in block.parameters() if parameter.ndim > 1] or list(block.parameters())


class _RecordGradients(TrainerCallback):
    """Records each block's mean absolute gradient at each step of the phases that train `network`."""

    supports_cuda_graph = False

    def __init__(self, network: nn.Module) -> None:
        self.network, self.blocks, self.is_active = network, _get_blocks(network), False
        self.gradients: list[Tensor] = []

    def on_fit_start(self, spec: FitSpec) -> FitSpec:
        self.is_active = spec.network is self.network
        return spec

    def after_backward(self) -> None:
        def compute_mean_gradient(block: nn.Module) -> Tensor:
            parts = [
                torch.zeros_like(part) if part.grad is None else part.grad for part in _get_filters(block)
            ]
            return torch.cat([part.flatten() for part in parts]).abs().mean()

        if self.is_active:
            self.gradients.append(torch.stack([compute_mean_gradient(block) for block in self.blocks]))


@dataclass(kw_only=True)
class _Observations(RunCallback):
    backbones: list[nn.Sequential] = field(default_factory=list)
    gradients: list[list[Tensor]] = field(default_factory=list)
    """By task and step: each block's mean absolute gradient."""

    def on_train_start(self, strategy: Strategy, task: Task) -> None:
        task.trainer.callbacks.append(recorder := _RecordGradients(strategy.network))
        self.gradients.append(recorder.gradients)

    def on_task_end(self, strategy: Strategy, task: Task) -> None:
        self.backbones.append(copy.deepcopy(_get_blocks(strategy.network)))


def _probe_job(job: Job, reporter: ProgressReporter) -> Iterator[dict[str, Any]]:
    observations = _Observations()
    with tempfile.TemporaryDirectory(dir=get_cache_directory("checkpoints")) as directory:
        record = run_job(
            job,
            Path(directory, "probe"),
            on_progress=partial(reporter.advance, job.record),
            callbacks=[observations],
        )
    reporter.finish(record)
    backbones = observations.backbones
    if record.status != "done":
        raise InputError(f"the probed run did not finish: {record.message}")
    if len({tuple(part.shape for part in blocks.parameters()) for blocks in backbones}) > 1:
        raise InputError("probe needs a backbone that keeps its shape from task to task")
    if not all(observations.gradients):
        raise InputError(
            f"{record.strategy} does not train its whole network in every task; "
            "probe expects a strategy that does, such as replay or der"
        )
    images = next(job.load_scenario().iterate_test_data(len(backbones) - 1)).images
    inputs = normalize(
        images[: max(COMPARED_PIXELS // images[0, 0].numel(), MIN_COMPARED_IMAGES)].to(job.hardware.device)
    )
    grams = [list(_iterate_gram_matrices(blocks, inputs)) for blocks in backbones]
    for task in range(1, len(backbones)):
        for block_index, pair in enumerate(zip(backbones[task - 1], backbones[task], strict=True)):
            before, after = (
                torch.cat([part.detach().flatten() for part in _get_filters(block)]) for block in pair
            )
            similarities = [
                compute_linear_cka(earlier[block_index], grams[task][block_index]) for earlier in grams[:task]
            ]
            yield {
                "seed": record.seed,
                "task": task + 1,
                "block": block_index + 1,
                "gradient": torch.stack(observations.gradients[task])[:, block_index].mean().item(),
                "shift": (after - before).square().mean().item(),
                "relative_shift": ((after - before).norm() / before.norm()).item(),
                "cka": sum(similarities) / task,
            }


@torch.no_grad()
def _iterate_gram_matrices(blocks: nn.Sequential, feature_maps: Tensor) -> Iterator[Tensor]:
    for block in fuse_for_inference(blocks, torch.float32):
        yield compute_gram_matrix(feature_maps := block(feature_maps))
