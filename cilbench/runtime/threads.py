"""Keeping OpenMP threads from spinning while the thread that they wait for has no core."""

import ctypes
import os
import sys
import threading
from functools import cache

import torch


def limit_spin_wait() -> None:
    """Make the idle threads of GNU OpenMP sleep after 100 spins instead of 300,000, in the whole process.

    With the default, one busy core slows every parallel operation by a scheduler time slice. libgomp reads
    GOMP_SPINCOUNT when torch is imported, which is too early for a library to set it. But it also lowers the
    count while it has more threads than the process has CPUs, so this keeps that many threads asleep.
    An explicit GOMP_SPINCOUNT or OMP_WAIT_POLICY is left in effect.
    """
    is_configured = {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & os.environ.keys()
    if sys.platform == "linux" and torch.get_num_threads() > 1 and not is_configured:
        _start_idle_pool()


@cache
def _start_idle_pool() -> None:
    process = ctypes.CDLL(None)  # torch loads its OpenMP library into the global namespace.
    if not hasattr(process, "GOMP_parallel"):
        return
    thread_count, has_started = len(os.sched_getaffinity(0)) + 1, threading.Event()

    def hold_thread_pool() -> None:
        process.GOMP_parallel(process.getpid, None, thread_count, 0)
        has_started.set()
        threading.Event().wait()  # libgomp frees a thread's pool when that thread ends.

    threading.Thread(target=hold_thread_pool, name="idle-openmp-pool", daemon=True).start()
    has_started.wait()
