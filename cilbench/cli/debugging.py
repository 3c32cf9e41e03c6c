"""What `--debug` prints."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from cilbench.errors import InputError


@contextmanager
def print_tracebacks(debug: bool) -> Iterator[None]:
    """With `debug`, print the traceback and the causes of an error that `main` reduces to one line."""
    try:
        yield
    except (InputError, OSError):
        if debug:
            traceback.print_exc()
        raise
