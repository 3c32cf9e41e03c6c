"""The cache directory, atomic writes and text input."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import platformdirs

from cilbench.errors import InputError


def get_cache_directory(name: str) -> Path:
    """Create and return the subdirectory `name` of $CILBENCH_CACHE, or of the user's cache directory."""
    directory = Path(os.environ.get("CILBENCH_CACHE") or platformdirs.user_cache_path("cilbench")) / name
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def ensure_writable_directory(path: Path) -> Path:
    """Create the directory `path`, check that it is writable, and return it with `~` expanded."""
    try:
        (directory := path.expanduser()).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise InputError(
            f"cannot write to {path} ({error.strerror}); choose another output directory"
        ) from error
    return directory


@contextmanager
def open_atomic(path: Path, *, sync: bool = True) -> Iterator[BinaryIO]:
    """Yield a binary stream whose content replaces `path` only if the block completes.

    `sync` flushes the content to the disk first. A file with a checksum that can be rebuilt needs none.
    """
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary_path.open("wb") as stream:
            yield stream
            if sync:
                stream.flush()
                os.fsync(stream.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def read_text(path: Path) -> str:
    """Return the UTF-8 text of the user's file `path`, without a byte order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror})") from error
