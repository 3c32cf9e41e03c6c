"""Seeding the global random generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from cilbench.engine.callbacks import RunCallback, Stage


class SeedStages(RunCallback):
    """Derives each stage's seed from the run's `seed`, so that resuming or sharing one changes no other."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_stage_start(self, stage: Stage, task_index: int) -> None:
        """Seed Python, NumPy and torch."""
        seed = derive_seed(self.seed, task_index, stage)
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)


def derive_seed(run_seed: int, task_index: int, purpose: str) -> int:
    """Return a seed for `purpose` in the task numbered `task_index` of the run with `run_seed`."""
    return int(np.random.SeedSequence([run_seed, task_index, *purpose.encode()]).generate_state(1)[0])


@contextmanager
def preserve_random_state(device: torch.device) -> Iterator[None]:
    """Restore the generators of Python, NumPy, and torch on the CPU and on `device`, after the body."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)
