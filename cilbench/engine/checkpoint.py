"""Private working files, from which a stopped run continues. They hold pickles, so they stay in the cache."""

import io
import sys
import zlib
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from cilbench.budgets.snapshot import Snapshot
from cilbench.files import get_cache_directory, open_atomic
from cilbench.records.schema import Record, TaskRecord, compute_digest
from cilbench.registry.fingerprint import compute_package_digest
from cilbench.runtime.device import Hardware

_CHECKSUM_BYTES = 4


def get_checkpoint_path(*, output_directory: Path, record: Record, hardware: Hardware) -> Path:
    """Return the path of the checkpoint of `record`'s run.

    A pickle depends on the modules and classes that it names, so any change to cilbench changes the path.
    """
    package = version("cilbench"), compute_package_digest(), sys.version_info[:2]
    key = compute_digest([str(output_directory.resolve()), record.id, hardware, package])
    return get_cache_directory("checkpoints") / key


def write(path: Path, value: object) -> None:
    """Write `value` to `path` atomically, after a checksum."""
    # Written by Python, since torch's own writer reports a full disk as a mismatch of file positions.
    torch.save(value, content := io.BytesIO())
    with open_atomic(path) as stream:
        stream.write(_compute_checksum(content.getbuffer()))
        stream.write(content.getbuffer())


def read(path: Path, device: torch.device) -> Any:
    """Return the value that `write` stored at `path`, or None if the file is missing, damaged or outdated.

    Tensors that were on an accelerator are moved to `device`.
    """

    def map_location(storage: Any, location: str) -> Any:
        return storage if location == "cpu" or device.type == "cpu" else storage.to(device=device)

    try:
        with path.open("rb") as stream:
            checksum, content = stream.read(_CHECKSUM_BYTES), stream.read()
        if checksum != _compute_checksum(content):
            return None
        return torch.load(io.BytesIO(content), map_location=map_location, weights_only=False)
    except (OSError, EOFError, ImportError, AttributeError):
        return None


def _compute_checksum(content: bytes | memoryview) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)


def save(path: Path, strategy_class: type, snapshot: Snapshot, tasks: list[TaskRecord]) -> None:
    """Write the state of a run of `strategy_class` after the finished `tasks`."""
    write(path, (strategy_class.__module__, snapshot, tasks))


def load(path: Path, strategy_class: type, device: torch.device) -> tuple[Snapshot | None, list[TaskRecord]]:
    """Return the snapshot and the finished tasks at `path`, or None and no tasks if it cannot be used."""
    if (content := read(path, device)) is None:
        return None, []
    module_name, snapshot, tasks = content
    # A user's file is loaded under another name on another machine, or after a comment has changed.
    sys.modules.setdefault(module_name, sys.modules[strategy_class.__module__])
    return snapshot, tasks
