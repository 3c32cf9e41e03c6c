"""Steps per second of several `replay` runs that share a GPU, with and without compiled layers.

pytest tests/benchmarks/test_streams.py -s
"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import pytest
import torch
from torch._dynamo.utils import counters

from cilbench.runtime.cuda_streams import make_run_stream, run_on_own_stream
from tests.benchmarks.implementations import train_with_cilbench

WARM_UP_STEPS, TIMED_STEPS = 10, 200
BARRIER_TIMEOUT_SECONDS = 300


class TimingFinishedError(Exception):
    pass


def train_between_barriers(barrier, is_compiled):
    step_numbers = count(1)

    def after_step():
        if (step_number := next(step_numbers)) in (WARM_UP_STEPS, WARM_UP_STEPS + TIMED_STEPS):
            torch.cuda.current_stream().synchronize()
            barrier.wait()
            if step_number > WARM_UP_STEPS:
                raise TimingFinishedError

    with run_on_own_stream(make_run_stream()), suppress(TimingFinishedError):
        train_with_cilbench("replay", after_step, is_compiled)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("stream_count", [1, 4, 8, 16])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_steps_per_second(add_figures, is_compiled, stream_count):
    times = []
    barrier = threading.Barrier(
        stream_count, lambda: times.append(time.perf_counter()), BARRIER_TIMEOUT_SECONDS
    )
    with ThreadPoolExecutor(stream_count) as threads:
        list(threads.map(train_between_barriers, [barrier] * stream_count, [is_compiled] * stream_count))
    start, end = times
    rate = stream_count * TIMED_STEPS / (end - start)
    column = "Compiled (steps/s)" if is_compiled else "Uncompiled (steps/s)"
    add_figures("gpu-streams", "Streams", str(stream_count), {column: rate})
    assert counters["stats"]["unique_graphs"] or not is_compiled
