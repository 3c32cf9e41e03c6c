"""Calling a strategy's hooks, from the task loop and from the trainer."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from cilbench.training.fit_spec import FitSpec, TrainerCallback
from cilbench.training.strategy import Strategy, is_user_defined
from cilbench.training.task import Task
from cilbench.training.trainables import find_bare_parameters


def watch_hook(
    strategy: Strategy, task: Task, *, is_train_hook: bool = False
) -> AbstractContextManager[None]:
    """Return the context for one call of a hook of `strategy`. Only a user's code needs watching."""
    if is_user_defined(type(strategy)):
        return task.hook_monitor.watch(is_train_hook=is_train_hook)
    return nullcontext()


class StrategyHooks(TrainerCallback):
    """Gives every phase the optimizer, the batch transform and the bare parameters of `strategy`."""

    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy

    def on_fit_start(self, spec: FitSpec) -> FitSpec:
        """Return `spec` with the strategy's hooks."""
        strategy = self.strategy
        return replace(
            spec,
            configure_optimizer=strategy.configure_optimizer,
            transform_batch=strategy.transform_batch if spec.has_images else None,
            extra_parameters=[*spec.extra_parameters, *find_bare_parameters(strategy, strategy.task.scratch)],
        )
