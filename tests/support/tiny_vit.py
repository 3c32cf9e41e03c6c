"""A tiny vision transformer with random weights in a local file, in place of a downloaded one."""

from functools import cache

import safetensors.torch
import torch

from cilbench.budgets.pretrained_weights import open_weights
from cilbench.files import get_cache_directory
from cilbench.networks.backbones import make_backbone
from cilbench.networks.pretrained import cache_pretrained_weights

TINY_VIT = "timm/test_vit"
INPUT_SIZE = 32


def make_random_timm_model(name, **settings):
    """Every tensor is random, the biases and the normalization layers included."""
    import timm

    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        model = timm.create_model(name.removeprefix("timm/"), **settings)
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor.add_(0.02 * torch.randn_like(tensor))
    return model.eval()


@cache
def get_tiny_vit_path():
    path = get_cache_directory("tests") / "tiny-vit.safetensors"
    safetensors.torch.save_file(make_random_timm_model(TINY_VIT, img_size=INPUT_SIZE).state_dict(), path)
    return path


def get_tiny_vit_settings():
    """Suite keys for a ViT of 6 blocks of width 64, with 2 heads and 5 tokens."""
    return {
        "backbone": TINY_VIT,
        "pretrained": str(get_tiny_vit_path()),
        "input_size": INPUT_SIZE,
        "accounting": "exclude-pretrained",
    }


@cache
def get_tiny_vit_digest():
    return cache_pretrained_weights(str(get_tiny_vit_path()), TINY_VIT, (3, 32, 32), INPUT_SIZE)


def make_tiny_vit(image_shape=(3, 32, 32)):
    return make_backbone(TINY_VIT, image_shape, INPUT_SIZE, open_weights(get_tiny_vit_digest()))
