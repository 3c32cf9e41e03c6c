"""Stopping on SIGTERM as cleanly as on Ctrl-C."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Terminated(BaseException):
    """Not an Exception or a SystemExit, either of which would be recorded as the failure of one run."""


def _raise_terminated(signal_number: int, frame: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second signal must not interrupt the cleanup.
    raise _Terminated


@contextmanager
def unwind_on_sigterm() -> Iterator[None]:
    """On SIGTERM, release the body's locks and temporary files, and then terminate by that signal.

    A handler that the program has installed stays in place.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, _raise_terminated)
    try:
        yield
    except _Terminated:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
        # The kernel ignores the signal in a container's first process.
        raise SystemExit(128 + signal.SIGTERM) from None
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
