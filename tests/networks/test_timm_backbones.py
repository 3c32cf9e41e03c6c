"""Backbones named timm/NAME: their features, preprocessing, weights and errors."""

import socket
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch import nn

from cilbench.budgets.pretrained_weights import open_weights
from cilbench.errors import InputError
from cilbench.networks.backbones import check_name, count_parameters, make_backbone
from cilbench.networks.pretrained import cache_pretrained_weights
from cilbench.networks.timm_layers import TimmPreprocessing
from cilbench.networks.transformer import get_transformer
from cilbench.training.augmentation import normalize
from tests.support.helpers import make_noise
from tests.support.tiny_vit import TINY_VIT, get_tiny_vit_path, make_random_timm_model, make_tiny_vit

SHAPE = (3, 32, 32)
PUBLISHED_VIT = "test_vit.r160_in1k"


def make_images(count, shape=(32, 32, 3)):
    return torch.from_numpy(make_noise(count, shape)).permute(0, 3, 1, 2)


def load_backbone(name, state, directory, input_size=32):
    safetensors.torch.save_file(state, path := directory / "weights.safetensors")
    digest = cache_pretrained_weights(str(path), name, SHAPE, input_size)
    return make_backbone(name, SHAPE, input_size, open_weights(digest))


@pytest.fixture
def offline_hub(monkeypatch, tmp_path):
    """An empty Hugging Face cache in offline mode. Any use of the network fails the test."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("a host was looked up"))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a connection was opened"))
    return tmp_path


@pytest.mark.parametrize(
    ("name", "settings", "block_count"),
    [
        ("test_vit", {"img_size": 32}, 8),
        ("test_vit2", {"img_size": 32}, 10),
        ("test_resnet", {}, 8),
        ("test_convnext", {}, 6),
        ("pvt_v2_b0", {}, 1),
    ],
)
@torch.no_grad()
def test_the_blocks_compute_the_features_of_the_timm_model(tmp_path, name, settings, block_count):
    model, images = make_random_timm_model(name, **settings), make_images(20)
    backbone = load_backbone(f"timm/{name}", model.state_dict(), tmp_path)
    mean, std = (torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    expected = model.forward_head(model.forward_features((images / 255 - mean) / std), pre_logits=True)
    torch.testing.assert_close(
        nn.Sequential(*backbone.blocks).eval()(normalize(images)), expected, atol=1e-4, rtol=1e-4
    )
    assert (len(backbone.blocks), backbone.feature_size) == (block_count, expected.shape[1])
    assert backbone.parameter_count == count_parameters(f"timm/{name}", SHAPE, 32)


def test_a_model_that_is_one_block_cannot_be_split():
    with pytest.raises(InputError, match="cannot be divided"):
        make_backbone("timm/pvt_v2_b0", SHAPE, 32).split_at(None)


@pytest.mark.parametrize(("shape", "input_size"), [((32, 32, 3), 224), ((28, 20, 1), 64), ((96, 80, 3), 32)])
def test_resizing_equals_pillows_bicubic_filter_up_to_its_rounding(shape, input_size):
    images = make_images(2, shape)
    inputs = TimmPreprocessing("test_vit", input_size)(normalize(images))
    for image, actual in zip(images.expand(-1, 3, -1, -1), inputs, strict=True):
        resized = Image.fromarray(image.permute(1, 2, 0).numpy()).resize((input_size,) * 2, Image.BICUBIC)
        pixels = (actual.permute(1, 2, 0).numpy() * 0.5 + 0.5) * 255
        assert np.abs(pixels - np.asarray(resized)).max() < 1.2


def test_the_parts_of_a_transformer_compute_its_features():
    backbone, images = make_tiny_vit(), normalize(make_images(2))
    parts = get_transformer(backbone.blocks)
    tokens = nn.Sequential(*parts.blocks)(parts.embed(images))
    assert tokens.shape == (2, parts.prefix_token_count + 4, parts.width)
    assert parts.pool(parts.norm(tokens)).equal(nn.Sequential(*backbone.blocks)(images))
    with pytest.raises(InputError, match="plain vision transformer"):
        get_transformer(make_backbone("small2", SHAPE).blocks)


def test_position_embeddings_are_resampled_for_another_input_size():
    digest = cache_pretrained_weights(str(get_tiny_vit_path()), TINY_VIT, SHAPE, 48)
    parts = get_transformer(make_backbone(TINY_VIT, SHAPE, 48, open_weights(digest)).blocks)
    assert parts.embed(normalize(make_images(1))).shape == (1, 10, 64)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"blocks.5.norm1.bias": None}, "they lack 'blocks.5.norm1.bias'"),
        ({"blocks.6.norm1.bias": torch.ones(64)}, "they have the extra 'blocks.6.norm1.bias'"),
        ({"norm.bias": torch.ones(3)}, "size mismatch for norm.bias"),
    ],
)
def test_a_file_for_another_model_is_refused(tmp_path, changes, message):
    state = safetensors.torch.load_file(get_tiny_vit_path()) | changes
    with pytest.raises(InputError, match=f"do not fit timm/test_vit: .*{message}"):
        load_backbone(TINY_VIT, {key: value for key, value in state.items() if value is not None}, tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("timm/vit_tyny_patch16_224", "Did you mean 'timm/vit_tiny_patch16_224'"),
        ("timm/test_vit.absent", "has no weights 'absent'. Choose from: 'r160_in1k'"),
        ("timm/", "has no model ''"),
        ("timm/hf-hub:someone/model", "has no model"),
    ],
)
def test_an_unknown_model_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        check_name(name)


@pytest.mark.parametrize(
    ("name", "input_size", "message"),
    [(TINY_VIT, 40, "multiple of its patch size, 16"), ("timm/test_convnext", 8, "It was trained at 160")],
)
def test_an_impossible_input_size_is_refused(name, input_size, message):
    with pytest.raises(InputError, match=f"cannot take input_size = {input_size}: .*{message}"):
        make_backbone(name, SHAPE, input_size)


def test_a_missing_timm_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match="pip install timm"):
        check_name(TINY_VIT)


def test_a_failed_download_names_the_alternative(offline_hub):
    with pytest.raises(InputError, match=r"could not be downloaded .* set pretrained to a local file"):
        cache_pretrained_weights(PUBLISHED_VIT, TINY_VIT, SHAPE, 32)


def test_an_earlier_download_is_used_without_the_hub(offline_hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    repository, revision = offline_hub / f"models--timm--{PUBLISHED_VIT}", "0" * 40
    for directory in ("refs", f"snapshots/{revision}"):
        (repository / directory).mkdir(parents=True)
    (repository / "refs/main").write_text(revision)
    (repository / f"snapshots/{revision}/model.safetensors").write_bytes(get_tiny_vit_path().read_bytes())
    expected = cache_pretrained_weights(str(get_tiny_vit_path()), TINY_VIT, SHAPE, 32)
    assert cache_pretrained_weights(PUBLISHED_VIT, TINY_VIT, SHAPE, 32) == expected
