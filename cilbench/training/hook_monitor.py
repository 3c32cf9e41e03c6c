"""Watching what a user's hook does outside `task.fit` and `task.infer`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from cilbench.runtime.macs import MacCountingMode
from cilbench.training.metrics import TrainingMetrics
from cilbench.training.modes import force_evaluation_mode


class HookMonitor:
    """Keeps modules in evaluation mode, and adds the cost of a hook's own optimizer loop to `metrics`."""

    def __init__(self, metrics: TrainingMetrics) -> None:
        self._metrics = metrics
        self._installed: ExitStack | None = None
        self.own_step_count = 0
        """The optimizer steps that hooks took outside `task.fit`, in the whole task."""

    @contextmanager
    def watch(self, *, is_train_hook: bool) -> Iterator[None]:
        """Watch one hook call.

        Modules run in evaluation mode, except in an optimizer loop. In `train`, any call with gradients
        enabled counts as one. In another hook, the loop is known from its first step on.
        """
        self._is_train_hook, self._earlier_steps = is_train_hook, self.own_step_count
        self._mac_mode, self._step_depth = MacCountingMode(), 0
        self._install()
        try:
            yield
        finally:
            self._uninstall()
        if step_count := self.own_step_count - self._earlier_steps:
            self._metrics.steps += step_count
            self._metrics.mac_counter.macs += self._mac_mode.macs

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Stop watching during the body, which sets modes and counts its cost by itself."""
        if self._installed is None:
            yield
            return
        self._uninstall()
        try:
            yield
        finally:
            self._install()

    def _install(self) -> None:
        self._installed = stack = ExitStack()
        stack.enter_context(force_evaluation_mode(self._is_outside_own_loop))
        stack.enter_context(register_optimizer_step_pre_hook(self._enter_step))
        stack.enter_context(register_optimizer_step_post_hook(self._exit_step))
        stack.enter_context(self._mac_mode)

    def _uninstall(self) -> None:
        if self._installed:
            self._installed.close()
        self._installed = None

    def _is_outside_own_loop(self) -> bool:
        has_stepped = self.own_step_count > self._earlier_steps
        return not (torch.is_grad_enabled() and (self._is_train_hook or has_stepped))

    def _enter_step(self, *arguments: Any) -> None:
        # An optimizer that wraps another takes one step, not two.
        self.own_step_count += self._step_depth == 0
        self._step_depth += 1

    def _exit_step(self, *arguments: Any) -> None:
        self._step_depth -= 1
