"""The keys of the feature cache: digests of everything that decides a feature vector."""

import hashlib
import json
import platform
from collections import deque
from collections.abc import Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn

from cilbench.budgets.pretrained_weights import is_byte_identical
from cilbench.networks import timm_layers
from cilbench.networks.feature_store import KEY_BYTES
from cilbench.networks.timm_models import get_own_attributes, list_tensors

CACHE_VERSION = 2
"""Raise it when the code in `timm_layers`, or the way in which features are computed or stored, changes."""

# Copies of the weights that were hashed last. Comparing is faster than hashing, and stays on the device.
_RECENT_WEIGHTS: deque[tuple[list[Tensor], str]] = deque(maxlen=2)


class _UnknownCodeError(Exception):
    """A module's output may depend on code or state that no key covers."""


def compute_image_keys(images: Tensor) -> list[bytes]:
    """Return a digest of the values of each of the fp32 `images`."""
    return [hashlib.sha256(image).digest()[:KEY_BYTES] for image in images.cpu().contiguous().numpy()]


def compute_backbone_key(blocks: nn.Module, images: Tensor) -> str | None:
    """Return a digest of what `blocks` compute from a batch like `images`, under the current autocast.

    Returns None if `blocks` have hooks, are in training mode, or hold code from outside torch and timm.
    """
    import timm

    try:
        structure = json.dumps(list(map(_describe_module, blocks.named_modules())), default=_describe_value)
    except (_UnknownCodeError, TypeError):
        return None
    device, tensors = images.device, list_tensors(blocks)
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        hardware = f"{device.type} {platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    precision = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    layout = [(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()]
    environment = CACHE_VERSION, str(torch.__version__), timm.__version__, hardware, precision
    parts = environment, tuple(images.shape[1:]), structure, layout, _hash_weights(list(tensors.values()))
    return hashlib.sha256(repr(parts).encode()).hexdigest()[: 2 * KEY_BYTES]


def _describe_module(named_module: tuple[str, nn.Module]) -> list[Any]:
    path, module = named_module
    if module.training or module._forward_hooks or module._forward_pre_hooks:
        raise _UnknownCodeError
    return [path, type(module), get_own_attributes(module)]


def _describe_value(value: Any) -> str:
    if isinstance(value, Tensor):
        return "tensor"  # Its values are among the weights.
    if isinstance(value, Enum | torch.dtype):
        return str(value)
    module_name = getattr(value, "__module__", None) or ""
    is_library_code = (
        module_name.partition(".")[0] in ("torch", "timm") or module_name == timm_layers.__name__
    )
    if is_library_code and hasattr(value, "__qualname__") and "<" not in value.__qualname__:
        return f"{module_name}.{value.__qualname__}"
    raise _UnknownCodeError


def _hash_weights(tensors: Sequence[Tensor]) -> str:
    for copies, digest in list(_RECENT_WEIGHTS):
        if len(copies) == len(tensors) and all(map(is_byte_identical, copies, tensors)):
            return digest
    hasher = hashlib.sha256()
    for tensor in tensors:
        hasher.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy())
    _RECENT_WEIGHTS.appendleft(([tensor.detach().clone() for tensor in tensors], hasher.hexdigest()))
    return hasher.hexdigest()
