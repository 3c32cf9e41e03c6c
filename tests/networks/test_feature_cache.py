"""The feature cache: what it saves, and that it never changes a result."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from cilbench.networks import feature_cache
from cilbench.networks.backbones import make_backbone
from cilbench.networks.feature_store import KEY_BYTES, FeatureShard
from cilbench.networks.frozen_backbone import FrozenBackbone
from cilbench.networks.timm_layers import TokenEmbedding
from cilbench.runtime.device import Hardware
from cilbench.runtime.macs import MacCounter
from cilbench.training.augmentation import normalize
from cilbench.training.inference import infer
from tests.support.helpers import make_noise
from tests.support.tiny_vit import make_tiny_vit

CPU = Hardware(device=torch.device("cpu"), precision="fp32")
IMAGES = torch.from_numpy(make_noise(12, (16, 16, 3))).permute(0, 3, 1, 2)


@pytest.fixture
def backbone(monkeypatch, tmp_path):
    """A frozen transformer with an empty feature cache, which computes each image alone."""
    backbone = FrozenBackbone(make_tiny_vit())
    monkeypatch.setattr(feature_cache, "MAX_CPU_BATCH_SIZE", 1)
    monkeypatch.setenv("CILBENCH_CACHE", str(tmp_path))
    return backbone


@pytest.fixture
def batch_sizes(monkeypatch):
    """The number of images in each real forward pass of a transformer."""
    sizes, forward = [], TokenEmbedding.forward

    def record_size(module, inputs):
        sizes.extend([] if inputs.is_meta else [len(inputs)])
        return forward(module, inputs)

    monkeypatch.setattr(TokenEmbedding, "forward", record_size)
    return sizes


@torch.no_grad()
def compute_uncached(backbone, images):
    return torch.cat([backbone(image.contiguous()) for image in normalize(images).split(1)])


def test_each_image_is_computed_once_in_any_batch_copy_or_process(backbone, batch_sizes):
    infer(backbone, IMAGES[[0, 1, 1, 2]], CPU)
    assert sum(batch_sizes) == 3
    feature_cache._open_store.cache_clear()
    features = infer(copy.deepcopy(backbone), IMAGES.flip(0), CPU)
    assert sum(batch_sizes) == len(IMAGES)
    assert features.equal(compute_uncached(backbone, IMAGES.flip(0)))


def test_entries_do_not_depend_on_the_thread_count(backbone):
    torch.set_num_threads(3)
    try:
        features = infer(backbone, IMAGES, CPU)
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(1)
    assert features.equal(compute_uncached(backbone, IMAGES))


def test_a_hit_is_charged_the_macs_of_a_forward_pass(backbone):
    counters = [MacCounter() for _ in range(3)]
    for function, counter in zip((backbone.blocks, backbone, backbone), counters, strict=True):
        infer(function, IMAGES, CPU, counter)
    assert counters[0].macs == counters[1].macs == counters[2].macs > 0


def test_outside_inference_the_backbone_runs(backbone, batch_sizes):
    infer(backbone, IMAGES, CPU)
    batch_sizes.clear()
    with torch.no_grad():
        backbone(normalize(IMAGES))
    assert batch_sizes == [len(IMAGES)]


class Doubling(nn.Module):
    def forward(self, tokens):
        return 2 * tokens


@pytest.mark.parametrize(
    "alter",
    [
        lambda block: block.mlp.fc2.weight.data[-1, -1].add_(1),
        lambda block: setattr(block.norm1, "eps", 0.5),
        lambda block: setattr(block.mlp, "act", nn.ReLU().eval()),
        lambda block: setattr(block.mlp, "act", Doubling().eval()),
        lambda block: setattr(block.mlp, "forward", lambda tokens: tokens),
        lambda block: block.mlp.register_forward_hook(lambda module, inputs, output: 2 * output),
    ],
    ids=["weight", "setting", "layer", "user-layer", "method", "hook"],
)
def test_an_altered_backbone_gets_its_own_features(backbone, alter):
    before = infer(backbone, IMAGES[:1], CPU)
    alter(backbone.blocks[1].layers[0])
    after = infer(backbone, IMAGES[:1], CPU)
    assert not after.equal(before)
    torch.testing.assert_close(after, compute_uncached(backbone, IMAGES[:1]))


def test_each_precision_has_its_own_entries(backbone):
    exact = infer(backbone, IMAGES[:1], CPU)
    rounded = infer(backbone, IMAGES[:1], Hardware(device=CPU.device, precision="bf16"))
    assert rounded.dtype == torch.float32 and not rounded.equal(exact)
    torch.testing.assert_close(rounded, exact, atol=0.1, rtol=0.1)


def test_editing_a_result_leaves_the_cache_unchanged(backbone):
    with feature_cache.use_feature_cache(), torch.no_grad():
        backbone(normalize(IMAGES[:2])).zero_()
    assert infer(backbone, IMAGES[:2], CPU).equal(compute_uncached(backbone, IMAGES[:2]))


def test_concurrent_callers_share_the_work(backbone, batch_sizes):
    @torch.no_grad()
    def read_features(_):
        with feature_cache.use_feature_cache():
            return backbone(normalize(IMAGES))

    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(read_features, range(3))
    assert sum(batch_sizes) == len(IMAGES) and all(map(first.equal, others))


def test_a_backbone_trained_from_scratch_is_not_cached(backbone, tmp_path):
    infer(FrozenBackbone(make_backbone("small2", (3, 16, 16))), IMAGES, CPU)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_batched_entries_do_not_depend_on_the_other_images(backbone, monkeypatch, tmp_path, precision):
    monkeypatch.setattr(feature_cache, "MAX_CPU_BATCH_SIZE", 5)
    hardware = Hardware(device=CPU.device, precision=precision)
    together = infer(backbone, IMAGES, hardware)
    monkeypatch.setenv("CILBENCH_CACHE", str(tmp_path / "other"))
    assert torch.cat([infer(backbone, image, hardware) for image in IMAGES.split(1)]).equal(together)
    tolerance = 1e-4 if precision == "fp32" else 0.1
    torch.testing.assert_close(together, compute_uncached(backbone, IMAGES), atol=tolerance, rtol=tolerance)


def test_a_small_backbone_runs_on_batches_and_stores_them(backbone, batch_sizes, monkeypatch):
    monkeypatch.setattr(feature_cache, "MAX_CPU_BATCH_SIZE", 4)
    features, pass_count = infer(backbone, IMAGES, CPU), len(batch_sizes)
    assert set(batch_sizes) == {4} and pass_count < len(IMAGES)
    assert infer(backbone, IMAGES, CPU).equal(features) and len(batch_sizes) == pass_count


def test_incomplete_and_damaged_rows_count_as_absent(tmp_path):
    path, keys = tmp_path / "shard.rows", [bytes([index]) * KEY_BYTES for index in range(3)]
    values = dict(zip(keys, (b"aaaa", b"bbbb", b"cccc"), strict=True))
    FeatureShard(path, 4).append(values)
    path.write_bytes(path.read_bytes().replace(b"aaaa", b"aaab")[:-3])
    shard = FeatureShard(path, 4)
    assert shard.read(keys) == {keys[1]: b"bbbb"}
    shard.append({key: values[key] for key in keys[::2]})
    assert shard.read(keys) == FeatureShard(path, 4).read(keys) == values
    path.unlink()
    assert shard.read(keys) == {}
    shard.append(values)
    assert shard.read(keys) == values
