"""A ResNet-32 training step at task 10, with augmentation. Run with `pytest -s`."""

import timeit
from functools import partial
from statistics import median

import pytest
import torch

from tests.benchmarks.implementations import start_paused, train_with_avalanche, train_with_cilbench

# A GPU runs ahead of Python, so it is timed over many steps at once.
STEPS_PER_ROUND = 10 if torch.cuda.is_available() else 1
ROUNDS, WARM_UP_ROUNDS = 12, 3
TABLE = "gpu-step" if torch.cuda.is_available() else "cpu-step"


def measure_step_ms(train, name):
    with start_paused(train, name) as take_steps:
        take_steps(WARM_UP_ROUNDS * STEPS_PER_ROUND)
        seconds = timeit.repeat(lambda: take_steps(STEPS_PER_ROUND), number=1, repeat=ROUNDS)
        # The trainer counts its own steps: one before the first pause, and one after the last round.
        assert take_steps(1) == 2 + STEPS_PER_ROUND * (ROUNDS + WARM_UP_ROUNDS)
    return 1000 * median(seconds) / STEPS_PER_ROUND


@pytest.mark.parametrize("name", ["replay", "icarl", "der", "memo"])
def test_step(add_figures, name):
    stock, own = (measure_step_ms(train, name) for train in (train_with_avalanche, train_with_cilbench))
    figures = {"Stock Avalanche (ms)": stock, "cilbench (ms)": own, "Ratio": stock / own}
    if torch.cuda.is_available():
        compiled = measure_step_ms(partial(train_with_cilbench, compiles_layers=True), name)
        figures |= {"With compile_layers (ms)": compiled, "Ratio with it": stock / compiled}
    add_figures(TABLE, "Strategy", name, figures)
