"""Online replay beside Avalanche's, in CPU time on one thread.

CILBENCH_CIFAR100=PATH pytest -s tests/benchmarks/test_online.py
"""

import os
import time
from statistics import fmean, stdev

import pytest
import torch

from tests.benchmarks.online_replay import IMPLEMENTATIONS, make_replay_jobs

MIN_SPEEDUP = 2


@pytest.fixture(scope="module", autouse=True)
def use_one_thread():
    """Idle threads spin, which would count as CPU time."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def test_online_replay_on_cifar100(add_figures):
    data = os.environ.get("CILBENCH_CIFAR100") or pytest.skip("CILBENCH_CIFAR100 is not set")
    jobs = make_replay_jobs(data=data, tasks=[5, 5, 5, 5], budget="1000 exemplars", seeds=[0, 1, 2])
    seconds = {}
    for name, run in IMPLEMENTATIONS.items():
        start = time.process_time()
        curves = [run(job) for job in jobs]
        seconds[name] = (time.process_time() - start) / len(jobs)
        averages, last_accuracies = list(map(fmean, curves)), [curve[-1] for curve in curves]
        figures = {
            "Average accuracy": fmean(averages),
            "SD of average": stdev(averages),
            "Last accuracy": fmean(last_accuracies),
            "SD of last": stdev(last_accuracies),
            "CPU seconds a run": seconds[name],
        }
        add_figures("online", "Implementation", name, figures)
    assert seconds["Avalanche"] >= MIN_SPEEDUP * seconds["cilbench"]


def test_online_replay_agrees_with_avalanche_within_the_spread_of_seeds():
    jobs = make_replay_jobs(data="digits", tasks=[2] * 5, budget="100 exemplars", seeds=[0, 1, 2, 3, 4])
    expected, actual = ([fmean(run(job)) for job in jobs] for run in IMPLEMENTATIONS.values())
    assert min(actual) > 60  # Without replay, the average accuracy is below 46%.
    assert abs(fmean(actual) - fmean(expected)) <= max(stdev(expected), stdev(actual))
