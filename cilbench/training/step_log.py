"""The loss and the strategy's logged values, kept on the device between occasional read-backs."""

import math
from statistics import fmean

import torch
from torch import Tensor

MIN_READ_INTERVAL, MAX_READ_INTERVAL = 5, 32
READS_PER_PHASE = 20


class StepLog:
    """Collects values during a phase of `step_count` steps in the task numbered `task_index` from 0."""

    def __init__(self, step_count: int, task_index: int, device: torch.device) -> None:
        self.step_count, self.task_index = step_count, task_index
        self._read_interval = min(max(step_count // READS_PER_PHASE, MIN_READ_INTERVAL), MAX_READ_INTERVAL)
        self._losses = torch.zeros(step_count, device=device)
        self._totals: dict[str, Tensor] = {}
        """For each name, the sum and the count of its values since the last read."""
        self._read_count = 0
        self._last_loss: float | None = None

    def add_loss(self, loss: Tensor, step_index: Tensor) -> None:
        """Store the scalar `loss` at `step_index`, a device tensor of shape (1,)."""
        self._losses.index_copy_(0, step_index, loss.detach().float().reshape(1))

    def add_value(self, name: str, value: Tensor | float) -> None:
        """Accumulate the scalar `value` under `name`."""
        if name not in self._totals:
            self._totals[name] = self._losses.new_zeros(2)
        total, count = self._totals[name]
        total += value
        count += 1

    def is_due(self, completed_steps: int) -> bool:
        """Return whether the values should be read after `completed_steps` steps."""
        return completed_steps % self._read_interval == 0 or completed_steps == self.step_count

    def read(self, completed_steps: int) -> dict[str, float]:
        """Return the mean of each value since the last read, with one transfer from the device.

        Raises FloatingPointError if a loss since then is not finite.
        """
        new_losses = self._losses[self._read_count : completed_steps]
        numbers = torch.cat([new_losses, *self._totals.values()]).tolist()
        losses, totals = numbers[: len(new_losses)], numbers[len(new_losses) :]
        for step, loss in enumerate(losses, self._read_count + 1):
            if not math.isfinite(loss):
                previous = (
                    "" if self._last_loss is None else f"; the last finite loss was {self._last_loss:.4g}"
                )
                raise FloatingPointError(
                    f"the loss is not finite ({loss}) at step {step} of {self.step_count} "
                    f"in task {self.task_index + 1}{previous}"
                )
            self._last_loss = loss
        self._read_count = completed_steps
        for accumulator in self._totals.values():
            accumulator.zero_()
        logged = zip(self._totals, totals[::2], totals[1::2], strict=True)
        return {"loss": fmean(losses)} | {name: total / count for name, total, count in logged if count}
