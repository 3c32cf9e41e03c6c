"""Steps per second over a whole suite, beside stock Avalanche's.

    pytest tests/benchmarks/test_throughput.py -s

The suite is `cifar100-paper` on noise, with fewer epochs. Its time includes planning, herding, scoring and
checkpoints. Stock Avalanche is timed on the training steps of `replay` alone, its fastest strategy on
ResNet-32. A CPU takes a much smaller part of the suite, which shows that the benchmark runs.
"""

import time

import pytest
import torch

import cilbench
from tests.benchmarks.implementations import start_paused, train_with_avalanche
from tests.support.helpers import write_npz

HAS_GPU = torch.cuda.is_available()
TARGET_RATIO = 40
IMAGES_PER_CLASS, AVALANCHE_STEPS = (500, 100) if HAS_GPU else (26, 3)
# The ladder's smaller budgets have smaller backbones, which would flatter the ratio.
SUITE_SETTINGS = {"budget": 24684160} | (
    {"epochs": 10, "seed": [0, 1, 2]}
    if HAS_GPU
    else {"epochs": 1, "tasks": [5, 5], "class_order": [*range(10)]}
)
JOB_COUNTS = (1, 4, 12) if HAS_GPU else (1,)


@pytest.fixture(scope="module")
def avalanche_rate():
    with start_paused(train_with_avalanche, "replay") as take_steps:
        take_steps(AVALANCHE_STEPS)
        start = time.perf_counter()
        take_steps(AVALANCHE_STEPS)
        return AVALANCHE_STEPS / (time.perf_counter() - start)


@pytest.mark.parametrize("jobs", JOB_COUNTS)
def test_suite_throughput(add_figures, jobs, avalanche_rate, tmp_path):
    data_path = write_npz(tmp_path, [IMAGES_PER_CLASS] * 100, (32, 32, 3))
    settings = SUITE_SETTINGS | {"jobs": jobs, "share_first_task": False}
    start = time.perf_counter()
    runs = cilbench.run("cifar100-paper", data=data_path, out=tmp_path / "runs", progress=False, **settings)
    seconds = time.perf_counter() - start

    assert (runs.status == "done").all(), runs.message.tolist()
    rate = sum(task["train_steps"] for tasks in runs.tasks for task in tasks) / seconds
    ratio = rate / avalanche_rate
    figures = {"Stock Avalanche (steps/s)": avalanche_rate, "cilbench (steps/s)": rate, "Ratio": ratio}
    add_figures("gpu-throughput" if HAS_GPU else "cpu-throughput", "Jobs", str(jobs), figures)
    if HAS_GPU and jobs == max(JOB_COUNTS):
        assert ratio >= TARGET_RATIO
