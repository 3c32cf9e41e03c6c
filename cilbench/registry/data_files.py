"""The data files, such as settings, that a user's code reads while it is imported."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from cilbench.registry.local_modules import is_user_file

MAX_BUNDLED_BYTES = 1_000_000

_open_logs: list[list[str]] = []


@contextmanager
def find_data_files(directory: Path) -> Iterator[set[Path]]:
    """Yield a set that, after the block, holds the files it read in `directory` or the working directory."""
    _install_audit_hook()
    found: set[Path] = set()
    opened: list[str] = []
    _open_logs.append(opened)
    try:
        yield found
    finally:
        _open_logs.pop()
    for path in (Path(name).resolve() for name in opened if not name.endswith((".py", ".pyc"))):
        is_nearby = path.is_relative_to(directory) or path.is_relative_to(Path.cwd())
        # Files of the operating system, which change at every read, report no size.
        if is_nearby and path.is_file() and path.stat().st_size and is_user_file(str(path)):
            found.add(path)


@cache
def _install_audit_hook() -> None:
    def log_open(event: str, arguments: tuple[Any, ...]) -> None:
        if _open_logs and event == "open":
            path, _, flags = arguments
            if not isinstance(path, int) and not flags & (os.O_WRONLY | os.O_RDWR):
                _open_logs[-1].append(os.fsdecode(path))

    sys.addaudithook(log_open)


def read_signature(path: Path) -> bytes | tuple[int, int] | None:
    """Return the content of a small file, the size and modification time of a large one, or None."""
    if not path.is_file():
        return None
    status = path.stat()
    return path.read_bytes() if status.st_size <= MAX_BUNDLED_BYTES else (status.st_size, status.st_mtime_ns)
