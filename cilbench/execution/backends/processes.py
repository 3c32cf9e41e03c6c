"""Training in worker processes. One that dies fails only its own job, and is replaced."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from cilbench.execution.backends.in_process import LocalSettings
from cilbench.execution.backends.worker import STOP_POLL_SECONDS, RunCancelled, Worker
from cilbench.execution.events import EventHandler
from cilbench.execution.signals import unwind_on_sigterm
from cilbench.planning.jobs import Job
from cilbench.records.schema import Record

TERMINATION_TIMEOUT_SECONDS = 5

_start_lock = threading.Lock()


def get_process_context() -> Any:
    """Return a multiprocessing context whose processes start with torch and Avalanche imported."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["cilbench.execution.backends.preload"])
    return context


def start_fork_server() -> None:
    """Let the fork server, if this platform has one, begin its imports in the background."""
    if get_process_context().get_start_method() == "forkserver":
        from multiprocessing import forkserver

        forkserver.ensure_running()


class ProcessWorker(Worker):
    """Runs jobs in a child process, under `settings`.

    Args:
        gpu_index: The CUDA device of the process, or None.
        imports_main: Whether the process imports the calling script, to find the classes that it defines.
    """

    def __init__(self, settings: LocalSettings, *, gpu_index: int | None, imports_main: bool) -> None:
        self.settings, self.gpu_index, self.imports_main = settings, gpu_index, imports_main
        self.process: BaseProcess | None = None

    def start(self) -> None:
        if self.process and self.process.is_alive():
            return
        context = get_process_context()
        self.connection, child_connection = context.Pipe()
        arguments = {
            "connection": child_connection,
            "settings": self.settings,
            "gpu_index": self.gpu_index,
            "environment": dict(os.environ),
        }
        process = context.Process(target=_serve_jobs, kwargs=arguments)
        with child_connection, _start_lock, nullcontext() if self.imports_main else _hide_main_module():
            process.start()
        self.process = process

    def run(
        self, job: Job, checkpoint_path: Path, *, on_event: EventHandler, stop_event: threading.Event
    ) -> Record:
        self.start()
        try:
            self.connection.send((job, checkpoint_path))
            while not isinstance(message := self._receive(stop_event), Record):
                on_event(message)
        except (EOFError, OSError):
            self.close()
            return job.make_failed_record(
                "its process died, perhaps out of memory; run the suite again to continue"
            )
        if message.status == "failed" and self.gpu_index is not None:
            self.close()  # After a CUDA error, every later call in the process fails.
        return message

    def close(self) -> None:
        if self.process:
            self.process.terminate()
            self.process.join(TERMINATION_TIMEOUT_SECONDS)
            self.process.kill()
            self.process.join()
            self.connection.close()
            self.process = None

    def _receive(self, stop_event: threading.Event) -> Any:
        while not self.connection.poll(STOP_POLL_SECONDS):
            if stop_event.is_set():
                raise RunCancelled
        return self.connection.recv()


@contextmanager
def _hide_main_module() -> Iterator[None]:
    """Keep a new process from importing the calling script, which may have no `__main__` guard."""
    main_module = sys.modules["__main__"]
    substitute = ModuleType("__main__")
    vars(substitute).update(vars(main_module), __spec__=None)
    vars(substitute).pop("__file__", None)
    sys.modules["__main__"] = substitute
    try:
        yield
    finally:
        sys.modules["__main__"] = main_module


def _serve_jobs(
    *, connection: Connection, settings: LocalSettings, gpu_index: int | None, environment: dict[str, str]
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent stops its workers.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # The fork server has the environment of the first command that used it, and its own GOMP_SPINCOUNT.
    for name in os.environ.keys() - environment.keys() - {"GOMP_SPINCOUNT"}:
        del os.environ[name]
    os.environ.update(environment)
    if gpu_index is not None:
        torch.cuda.set_device(gpu_index)
    with unwind_on_sigterm(), suppress(EOFError):
        while True:
            job, checkpoint_path = connection.recv()
            connection.send(
                job.check_worker_source() or settings.run_job(job, checkpoint_path, connection.send)
            )


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
