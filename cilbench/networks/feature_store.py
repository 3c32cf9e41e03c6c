"""Feature vectors on disk, in append-only files that concurrent processes share."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

KEY_BYTES = 16
SHARD_COUNT = 64
_CHECKSUM_BYTES = 4


class FeatureShard:
    """The file at `path`, whose rows are a key, `value_bytes` of features and a checksum of both.

    A row that is incomplete or damaged counts as absent. Reading needs no lock.
    """

    def __init__(self, path: Path, value_bytes: int) -> None:
        self._path, self._row_bytes = path, KEY_BYTES + value_bytes + _CHECKSUM_BYTES
        self._offsets: dict[bytes, int] = {}
        self._indexed_bytes = 0

    def read(self, keys: Iterable[bytes]) -> dict[bytes, bytes]:
        """Return the value of each of `keys` that the file has."""
        values: dict[bytes, bytes] = {}
        try:
            stream = self._path.open("rb", buffering=0)
        except FileNotFoundError:
            self._offsets, self._indexed_bytes = {}, 0
            return values
        with stream:
            offset = stream.seek(self._indexed_bytes)
            while len(row := stream.read(self._row_bytes)) == self._row_bytes:
                self._offsets[row[:KEY_BYTES]] = offset
                self._indexed_bytes = offset = offset + self._row_bytes
            for key in self._offsets.keys() & keys:
                stream.seek(self._offsets[key])
                row = stream.read(self._row_bytes)
                if row == _make_row(key, value := row[KEY_BYTES:-_CHECKSUM_BYTES]):
                    values[key] = value
        return values

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other writers during the body. The lock ends with its process, however that stops."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self._path.with_suffix(".lock")):
            yield

    def fill(
        self, keys: list[bytes], compute: Callable[[list[bytes]], dict[bytes, bytes]]
    ) -> dict[bytes, bytes]:
        """Return the value of each of `keys`. Under the lock, `compute` gives those that the file lacks."""
        with self.lock():
            found = self.read(keys)  # Another process may have held the lock for these.
            computed = compute([key for key in keys if key not in found])
            self.append(computed)
        return found | computed

    def append(self, values: Mapping[bytes, bytes]) -> None:
        """Add `values` by key. The caller holds the lock."""
        with self._path.open("ab") as stream:
            stream.truncate(stream.tell() - stream.tell() % self._row_bytes)  # An interrupted write's part.
            stream.write(b"".join(_make_row(key, value) for key, value in values.items()))


def _make_row(key: bytes, value: bytes) -> bytes:
    return key + value + zlib.crc32(key + value).to_bytes(_CHECKSUM_BYTES)


class FeatureStore:
    """Values of `value_bytes` in `directory`, divided between shards by key."""

    def __init__(self, directory: Path, value_bytes: int) -> None:
        self._shards = [
            FeatureShard(directory / f"{index:02}.rows", value_bytes) for index in range(SHARD_COUNT)
        ]

    def group_by_shard(self, keys: Iterable[bytes]) -> dict[FeatureShard, list[bytes]]:
        """Return `keys` by the shard that holds them."""
        groups: dict[FeatureShard, list[bytes]] = {}
        for key in keys:
            groups.setdefault(self._shards[key[0] % SHARD_COUNT], []).append(key)
        return groups

    def read(self, keys: Iterable[bytes]) -> dict[bytes, bytes]:
        """Return the value of each of `keys` that is stored."""
        groups = self.group_by_shard(keys).items()
        return {key: value for shard, group in groups for key, value in shard.read(group).items()}

    def add(self, values: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
        """Store those of `values` that are new, and return the stored value for each of their keys."""
        stored: dict[bytes, bytes] = {}
        for shard, keys in self.group_by_shard(values).items():
            stored |= shard.fill(keys, lambda new_keys: {key: values[key] for key in new_keys})
        return stored
