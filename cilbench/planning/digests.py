"""Digests of the weights and installed code, other than a strategy's, on which a run's results depend."""

import inspect
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cilbench.budgets import image_codec
from cilbench.budgets.encodings import Encodings
from cilbench.errors import InputError
from cilbench.networks import pretrained, timm_models
from cilbench.networks.backbones import Shape, get_installed_factory
from cilbench.records.identity import PRETRAINED_PREFIX_LENGTH
from cilbench.records.schema import compute_digest
from cilbench.suites.schema import Suite

_PROBE_SHAPE = (3, 32, 32)
_PROBE_IMAGE_COUNT = 4


def check_backbone_settings(suite: Suite, backbones: Collection[str]) -> None:
    """Raise InputError if `input_size` or `accounting` of `suite` has no meaning for its `backbones`."""
    others = [name for name in backbones if not timm_models.is_timm_name(name)]
    if suite.input_size and len(others) == len(backbones):
        raise InputError(
            f"input_size is {suite.input_size}, but only a timm backbone resizes its input, and the backbone "
            f"is {others[0]}; set image_size to change the stored size"
        )
    for name in others:
        if suite.accounting == "exclude-pretrained" and _get_weights_source(suite, name):
            raise InputError(
                f'accounting is "exclude-pretrained", but the weights of {name} are converted from their '
                'checkpoint, and so are not identical to it; set backbone = "timm/NAME"'
            )


def _get_weights_source(suite: Suite, backbone: str) -> str:
    default = pretrained.get_published_source(backbone) if timm_models.is_timm_name(backbone) else ""
    return suite.pretrained.get(backbone, suite.pretrained.get("*")) or default


def cache_weights(suite: Suite, backbone: str, shape: Shape) -> str:
    """Cache the weights of `backbone` in `suite` for `shape`. Return their digest, or "" if it has none."""
    source = _get_weights_source(suite, backbone)
    return source and pretrained.cache_pretrained_weights(source, backbone, shape, suite.input_size)


def describe_backbone(suite: Suite, backbone: str) -> dict[str, Any]:
    """Cache the pretrained weights of `backbone` in `suite`, and return the record's fields about it."""
    fields: dict[str, Any] = {"backbone": backbone, "backbone_digest": compute_backbone_digest(backbone)}
    if digest := cache_weights(suite, backbone, suite.dataset_info.shape):
        name = Path(_get_weights_source(suite, backbone)).name
        fields |= {"pretrained": f"{name} {digest[:PRETRAINED_PREFIX_LENGTH]}", "pretrained_digest": digest}
    if timm_models.is_timm_name(backbone):
        config = timm_models.get_model_config(backbone)
        fields["input_size"] = timm_models.resolve_input_size(backbone, suite.input_size)
        fields["preprocessing"] = {
            "interpolation": "bicubic",
            "mean": list(config.mean),
            "std": list(config.std),
        }
    return fields


def compute_backbone_digest(name: str) -> str:
    """Return a digest of the module that provides the backbone `name`, or "" for a built-in backbone."""
    factory = get_installed_factory(name)
    module = factory and inspect.getmodule(getattr(factory, "func", factory))
    return compute_digest(inspect.getsource(module)) if module else ""


@cache
def compute_codec_digest(encodings: Encodings) -> str:
    """Return a digest of the size and pixels of fixed images after the exemplar codec, or "" if it is raw.

    One quality gives different sizes in different builds of Pillow, and so different numbers of exemplars.
    """
    if encodings.exemplars == "raw":
        return ""
    # Gradients with noise, from the generator whose stream NumPy keeps fixed.
    steps = np.random.RandomState(0).randint(-12, 13, (_PROBE_IMAGE_COUNT, *_PROBE_SHAPE))
    images = torch.from_numpy((128 + steps.cumsum(2) + steps.cumsum(3)).clip(0, 255).astype(np.uint8))
    encoded = image_codec.encode(images, encodings)
    return compute_digest([len(encoded), image_codec.decode(encoded, _PROBE_SHAPE).tolist()])
