"""The cost of training one task, and the values that were logged during it."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean

from cilbench.runtime.macs import MacCounter

MAX_RECORDED_POINTS = 12

LogSeries = list[tuple[int, float]]
"""Pairs of an optimizer step, counted from the start of the task, and a value."""


@dataclass(kw_only=True)
class TrainingMetrics:
    """Counters that the harness owns. They cover all training phases of one task."""

    steps: int = 0
    train_seconds: float = 0.0
    peak_memory_bytes: int = 0
    is_reused: bool = False
    """Whether another run trained this task, in which case the counters are that run's."""
    mac_counter: MacCounter = field(default_factory=MacCounter)
    logs: dict[str, LogSeries] = field(default_factory=dict)
    _is_timing: bool = False

    @contextmanager
    def time_training(self) -> Iterator[None]:
        """Add the duration of the body to `train_seconds`. Nested calls count once."""
        if self._is_timing:
            yield
            return
        self._is_timing, start = True, time.perf_counter()
        try:
            yield
        finally:
            self._is_timing = False
            self.train_seconds += time.perf_counter() - start

    def add_log_values(self, values: dict[str, float]) -> None:
        """Append each of `values` to its series at the current step. JSON cannot hold non-finite ones."""
        for name, value in values.items():
            if math.isfinite(value):
                self.logs.setdefault(name, []).append((self.steps, value))

    def get_downsampled_logs(self) -> dict[str, LogSeries]:
        """Return each series as at most `MAX_RECORDED_POINTS` means, with five significant digits."""
        downsampled = {}
        for name, series in self.logs.items():
            size = math.ceil(len(series) / MAX_RECORDED_POINTS)
            groups = [series[start : start + size] for start in range(0, len(series), size)]
            downsampled[name] = [
                (group[-1][0], float(f"{fmean(value for _, value in group):.5g}")) for group in groups
            ]
        return downsampled
