"""Several runs in one process, each on its own thread and CUDA stream.

The host lock serializes the runs' Python code, since they share the global random generators. A run
releases it only while it replays CUDA graphs or waits for another run. Outside `run_on_own_stream`,
acquiring and releasing it do nothing.
"""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch

# torch hands out 32 streams for each priority in turn. Two runs that shared one would share its cuBLAS
# workspace, so runs take priority -1 and the side streams, which all runs share, take priority 0.
MAX_CONCURRENT_RUNS = 31
_RUN_PRIORITY = -1


class _ThreadState(threading.local):
    generator: torch.Generator | None = None
    holds_lock = False
    host_rng_states: tuple[torch.Tensor, Any, Any] | None = None


_host_lock = threading.Lock()
_thread = _ThreadState()


def make_run_stream(device: torch.device | int | None = None) -> torch.cuda.Stream:
    """Return a stream on `device` for one run at a time."""
    return torch.cuda.Stream(device, priority=_RUN_PRIORITY)


@cache
def get_side_stream(index: int, device: torch.device) -> torch.cuda.Stream:
    """Return the `index`-th stream on `device` for work that forks from a run's stream."""
    return torch.cuda.Stream(device)


def get_capture_stream() -> torch.cuda.Stream:
    """Return the current stream, or a substitute for the default stream, which cannot be captured."""
    stream = torch.cuda.current_stream()
    return _get_default_substitute(stream.device) if stream == torch.cuda.default_stream() else stream


_get_default_substitute = cache(make_run_stream)


def get_cuda_generator() -> torch.Generator | None:
    """Return the calling run's generator, which it may use without the host lock, or None."""
    return _thread.generator


def acquire_host() -> None:
    """Wait for the host lock, and restore the calling run's random state."""
    if _thread.generator is None or _thread.holds_lock:
        return
    _host_lock.acquire()
    _thread.holds_lock = True
    torch.cuda.default_generators[torch.cuda.current_device()].graphsafe_set_state(_thread.generator)
    if _thread.host_rng_states:
        torch_state, numpy_state, python_state = _thread.host_rng_states
        torch.set_rng_state(torch_state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def release_host() -> None:
    """Let other runs execute. Until `acquire_host`, the caller must not use a global generator."""
    if _thread.holds_lock:
        _thread.host_rng_states = torch.get_rng_state(), np.random.get_state(), random.getstate()
        _thread.holds_lock = False
        _host_lock.release()


@contextmanager
def run_on_own_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """Run the body on `stream` with a private CUDA generator, holding the host lock."""
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        _thread.generator = torch.Generator(stream.device)
        try:
            acquire_host()
            yield
        finally:
            release_host()
            _thread.generator = None
