"""The on-disk format of decoded data sets: one directory per digest, with a checksum for each file."""

import json
import zlib
from collections.abc import Iterable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from cilbench.data.images import ImageSet, Split
from cilbench.errors import InputError
from cilbench.files import get_cache_directory, open_atomic

_ARRAY_NAMES = [f"{split}-{part}" for split in ("train", "test") for part in ("images", "labels", "domains")]


class DamagedCacheError(InputError):
    """A cache file is missing, or does not match its checksum."""


def get_cache_files(digest: str) -> list[Path]:
    """Return the paths of all files of the data set `digest`."""
    return [*(_get_array_path(digest, name) for name in _ARRAY_NAMES), _get_metadata_path(digest)]


def open_dataset(digest: str) -> ImageSet:
    """Verify the files of the data set `digest`, and return it with its images left on disk.

    Raises:
        DamagedCacheError: A file is missing or damaged. A damaged file is deleted, so that it is restored.
    """
    metadata = read_checked_json(_get_metadata_path(digest))
    for name, checksum in metadata.pop("checksums").items():
        path = _get_array_path(digest, name)
        if not path.exists() or _compute_checksum(path, get_file_signature(path)) != checksum:
            raise _discard_damaged_file(path)
    train, test = (
        Split(
            path=_get_array_path(digest, f"{split}-images"),
            labels=np.load(_get_array_path(digest, f"{split}-labels")),
            domains=np.load(_get_array_path(digest, f"{split}-domains")),
        )
        for split in ("train", "test")
    )
    return ImageSet(train=train, test=test, digest=digest, **metadata)


def write_array(digest: str, name: str, shape: tuple[int, ...], chunks: Iterable[np.ndarray]) -> None:
    """Write the array `name` of the data set `digest`, of `shape`, from `chunks` along its first axis."""
    path = _get_array_path(digest, name)
    path.parent.mkdir(exist_ok=True)
    with open_atomic(path, sync=False) as stream:
        for index, chunk in enumerate(chunks):
            if index == 0:
                header = {"descr": chunk.dtype.str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(stream, header)
            stream.write(chunk.data)


def write_metadata(digest: str, **metadata: Any) -> None:
    """Complete the data set `digest` with the checksums of its arrays and the ImageSet fields `metadata`."""
    paths = {name: _get_array_path(digest, name) for name in _ARRAY_NAMES}
    checksums = {name: _compute_checksum(path, get_file_signature(path)) for name, path in paths.items()}
    write_checked_json(_get_metadata_path(digest), metadata | {"checksums": checksums})


def write_checked_json(path: Path, content: dict[str, Any]) -> None:
    """Write `content` to `path` as two JSON lines: the CRC-32 of the second line, and `content`."""
    payload = json.dumps(content).encode()
    with open_atomic(path, sync=False) as stream:
        stream.write(b"%d\n%s" % (zlib.crc32(payload), payload))


def read_checked_json(path: Path) -> dict[str, Any]:
    """Return the content that `write_checked_json` wrote to `path`, or raise DamagedCacheError."""
    checksum, _, payload = (path.read_bytes() if path.exists() else b"").partition(b"\n")
    if not payload or checksum != b"%d" % zlib.crc32(payload):
        raise _discard_damaged_file(path)
    return json.loads(payload)


def get_file_signature(path: Path) -> tuple[int, int, int]:
    """Return the size and the timestamps of `path`, which change when it is written."""
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _get_array_path(digest: str, name: str) -> Path:
    return get_cache_directory("data") / digest / f"{name}.npy"


def _get_metadata_path(digest: str) -> Path:
    return get_cache_directory("data") / digest / "metadata.jsonl"


@lru_cache(maxsize=64)
def _compute_checksum(path: Path, signature: tuple[int, int, int]) -> int:
    """Return the CRC-32 of `path`. `signature` is the memoization key, so a process reads each file once."""
    checksum = 0
    with path.open("rb") as stream:
        for block in iter(partial(stream.read, 2**20), b""):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _discard_damaged_file(path: Path) -> DamagedCacheError:
    path.unlink(missing_ok=True)
    return DamagedCacheError(f"the cache file {path} is missing or damaged; repeat the command to rebuild it")
