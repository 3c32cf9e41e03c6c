"""The feature cache, through which a frozen timm backbone runs once on each distinct image.

Entries are addressed by the content of the weights and of the image, so the cache returns only what its
caller could compute. CPU kernels round differently for other batch sizes, indices in a batch and thread
counts, so an entry is always computed with the same ones, and has the same bits whichever run computes it.
"""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import zip_longest
from pathlib import Path

import torch
from torch import Tensor, nn

from cilbench.files import get_cache_directory
from cilbench.networks.feature_keys import compute_backbone_key, compute_image_keys
from cilbench.networks.feature_store import FeatureShard, FeatureStore
from cilbench.networks.timm_layers import TimmStage, is_forward_skipped
from cilbench.networks.timm_models import copy_with_tensors, list_tensors
from cilbench.runtime.macs import MacCountingMode, add_macs, suspend_counting

type Values = dict[bytes, bytes]

# A CPU batches only images that are cheap, since a batch is padded and large images gain little from it.
MAX_CPU_BATCH_MACS, MAX_CPU_BATCH_SIZE = 2**28, 16
_IS_ENABLED = ContextVar("uses_feature_cache", default=False)
_MACS_PER_IMAGE: dict[str, int] = {}


@contextmanager
def use_feature_cache() -> Iterator[None]:
    """Let each `FrozenBackbone` use the cache during the body."""
    token = _IS_ENABLED.set(True)
    try:
        yield
    finally:
        _IS_ENABLED.reset(token)


def find_or_compute_features(blocks: nn.Sequential, images: Tensor) -> Tensor:
    """Return `blocks(images)`, from the cache if that is in use and can identify `blocks`.

    MAC counters are charged for every image, whether it was computed or found.
    """
    last_stage = blocks[-1]
    if (
        not (_IS_ENABLED.get() and isinstance(last_stage, TimmStage) and len(last_stage.output_shape) == 1)
        or is_forward_skipped()
        or torch.is_grad_enabled()
        or not len(images)
    ):
        return blocks(images)
    with suspend_counting():
        backbone_key = compute_backbone_key(blocks, images)
        if backbone_key is not None:
            if backbone_key not in _MACS_PER_IMAGE:
                _MACS_PER_IMAGE[backbone_key] = _count_macs(blocks, images)
            directory = get_cache_directory("features") / backbone_key
            store = _open_store(directory, last_stage.output_shape[0] * torch.float32.itemsize)
            features = _read_through(store, blocks, images.float(), _MACS_PER_IMAGE[backbone_key])
    if backbone_key is None:
        return blocks(images)
    add_macs(len(images) * _MACS_PER_IMAGE[backbone_key])
    return features


@cache
def _open_store(directory: Path, value_bytes: int) -> FeatureStore:
    return FeatureStore(directory, value_bytes)


def _count_macs(blocks: nn.Module, images: Tensor) -> int:
    """Return the MACs for one of `images`, counted on the meta device."""
    tensors = list_tensors(blocks)
    meta_blocks = copy_with_tensors(blocks, tensors, lambda name: tensors[name].detach().to("meta"))
    with MacCountingMode() as mode:
        meta_blocks(images[:1].to("meta"))
    return mode.macs


def _read_through(store: FeatureStore, blocks: nn.Module, images: Tensor, macs_per_image: int) -> Tensor:
    keys = compute_image_keys(images)
    values = store.read(keys)
    if missing := {key: images[index] for index, key in enumerate(keys) if key not in values}:
        slot_count = min(MAX_CPU_BATCH_MACS // max(macs_per_image, 1), MAX_CPU_BATCH_SIZE)
        if not images.is_cpu:
            values |= store.add(_compute_batch(blocks, missing))
        elif slot_count > 1:
            values |= store.add(_compute_in_slots(blocks, missing, slot_count))
        else:
            values |= _compute_by_shard(store, blocks, missing)
    content = bytearray().join(values[key] for key in keys)
    return torch.frombuffer(content, dtype=torch.float32).view(len(keys), -1).to(images.device, copy=True)


def _compute_batch(blocks: nn.Module, images: Mapping[bytes, Tensor]) -> Values:
    features = blocks(torch.stack(list(images.values())).contiguous()).cpu().numpy()
    return {key: row.tobytes() for key, row in zip(images, features, strict=True)}


def _compute_in_slots(blocks: nn.Module, images: Mapping[bytes, Tensor], slot_count: int) -> Values:
    """Compute `images` in batches of `slot_count`, in which an image's key decides its index."""
    slots = [[key for key in images if key[-1] % slot_count == index] for index in range(slot_count)]
    padding = torch.zeros_like(next(iter(images.values())))

    def compute(keys: tuple[bytes | None, ...]) -> Values:
        batch = torch.stack([images[key] if key else padding for key in keys]).contiguous()
        return {key: row.tobytes() for key, row in zip(keys, blocks(batch).numpy(), strict=True) if key}

    return _map_on_single_threads(compute, zip_longest(*slots))


def _compute_by_shard(store: FeatureStore, blocks: nn.Module, images: Mapping[bytes, Tensor]) -> Values:
    """Compute and store each of `images` alone, unless another process does."""

    def compute_singly(keys: list[bytes]) -> Values:
        return {key: _compute_batch(blocks, {key: images[key]})[key] for key in keys}

    def fill_shard(group: tuple[FeatureShard, list[bytes]]) -> Values:
        shard, keys = group
        return shard.fill(keys, compute_singly)

    # Processes that need the same images take the shards in different orders, and so divide the work.
    groups = list(store.group_by_shard(images).items())
    random.Random().shuffle(groups)
    return _map_on_single_threads(fill_shard, groups)


def _map_on_single_threads[Item](compute: Callable[[Item], Values], items: Iterable[Item]) -> Values:
    """Call `compute` for each of `items` on one thread, under the caller's autocast, and merge the values."""
    dtype, is_autocast_enabled = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")

    def compute_without_gradients(item: Item) -> Values:
        with torch.no_grad(), torch.autocast("cpu", dtype, is_autocast_enabled):
            return compute(item)

    thread_count = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            results = pool.map(compute_without_gradients, items)
            return {key: value for values in results for key, value in values.items()}
    finally:
        torch.set_num_threads(thread_count)  # The workers' setting is also the default of new threads.
