"""Reuse, invalidation and repair of the cache."""

import numpy as np
import pytest

from cilbench import InputError
from cilbench.data import cache, pixels
from tests.support.layouts import EXTRA, assert_official_split, load_data, write_hub_shards, write_table

SHARD = "data/train-00001-of-00002.parquet"


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("CILBENCH_CACHE", str(tmp_path / "cache"))
    return write_hub_shards(tmp_path / "hub")


def test_data_is_decoded_again_only_when_a_file_changes(root, monkeypatch):
    first = load_data(root)
    with monkeypatch.context() as patch:
        patch.delattr(pixels, "decode")
        assert load_data(root).digest == first.digest
    write_table(root / SHARD, EXTRA)
    assert load_data(root).digest != first.digest


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[: len(content) // 2],
        lambda content: content[:-40] + bytes([content[-40] ^ 1]) + content[-39:],
        lambda content: content[:-200] + b"\0" * 100 + content[-100:-1] + b"\1",
        lambda content: b"",
    ],
    ids=["truncated", "bit flip", "zeroed", "empty"],
)
def test_each_damaged_cache_file_is_rebuilt(root, tmp_path, damage):
    digest = load_data(root).digest
    for file in (*cache.get_cache_files(digest), *tmp_path.glob("cache/data/*.jsonl")):
        content = file.read_bytes()
        file.unlink()  # A new inode has a new change time, however coarse the clock is.
        file.write_bytes(damage(content))
        assert_official_split(data := load_data(root))
        assert data.digest == digest and file.read_bytes() == content


def test_a_worker_does_not_open_a_damaged_file(root):
    data = load_data(root)
    np.save(data.train.path, np.zeros_like(data.train.images))
    with pytest.raises(InputError, match=r"train-images.npy is missing or damaged"):
        cache.open_dataset(data.digest)
    assert not data.train.path.exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "their names say there are 2"),
        (lambda path: path.write_bytes(path.read_bytes()[:100]), "00001-of-00002.parquet is not a readable"),
        (lambda path: write_table(path, EXTRA[:1], label=[-1]), "row 0: the label is -1"),
    ],
)
def test_a_damaged_shard_is_refused(root, damage, message):
    damage(root / SHARD)
    with pytest.raises(InputError, match=message):
        load_data(root)
