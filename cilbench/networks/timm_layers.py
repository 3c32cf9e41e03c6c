"""The modules that turn a timm model into a sequence of blocks."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilbench.data.images import get_pixel_statistics

# Inference batches are sized for the stored images, which may be 50 times smaller than the resized ones.
_CPU_CHUNK_SIZE, _ACCELERATOR_CHUNK_SIZE = 16, 512

_SKIPS_FORWARD = ContextVar("skips_forward", default=False)


@contextmanager
def skip_forward_passes() -> Iterator[None]:
    """Make every `TimmStage` return noise of its output shape during the body, without running its layers."""
    token = _SKIPS_FORWARD.set(True)
    try:
        yield
    finally:
        _SKIPS_FORWARD.reset(token)


def is_forward_skipped() -> bool:
    """Return whether the caller is inside `skip_forward_passes`."""
    return _SKIPS_FORWARD.get()


class TimmStage(nn.Module):
    """One block of a timm backbone: `layers` in sequence, with `output_shape` for one image.

    The last stage, whose output is a feature vector, returns fp32.
    """

    holds_pretrained_tensors = True

    def __init__(self, layers: Iterable[nn.Module], output_shape: Iterable[int]) -> None:
        super().__init__()
        self.layers, self.output_shape = nn.Sequential(*layers), tuple(output_shape)

    def forward(self, inputs: Tensor) -> Tensor:
        if is_forward_skipped():
            return self._make_noise(inputs)
        chunk_size = _CPU_CHUNK_SIZE if inputs.is_cpu else _ACCELERATOR_CHUNK_SIZE
        if self.training or torch.is_grad_enabled() or len(inputs) <= chunk_size:
            outputs = self.layers(inputs)
        else:
            outputs = torch.cat([self.layers(chunk) for chunk in inputs.split(chunk_size)])
        return outputs.float() if outputs.ndim == 2 else outputs

    def _make_noise(self, inputs: Tensor) -> Tensor:
        """Return noise that has a zero gradient for the inputs and for every parameter."""
        sources = [tensor for tensor in (inputs, *self.parameters()) if tensor.requires_grad]
        noise = torch.rand(len(inputs), *self.output_shape, device=inputs.device)
        return noise + 0 * sum(tensor.flatten()[:1].sum() for tensor in sources)


class TimmPreprocessing(nn.Module):
    """Maps images in cilbench's normalization to RGB inputs of `input_size` for the timm model `model_name`.

    It resizes as Pillow's bicubic filter does, without a crop and without rounding to 8 bits.
    """

    def __init__(self, model_name: str, input_size: int) -> None:
        super().__init__()
        self.model_name, self.input_size = model_name, input_size

    def forward(self, images: Tensor) -> Tensor:
        stored_mean, stored_std, mean, std = _get_statistics(self.model_name, images.shape[1], images.device)
        with torch.autocast("cuda" if images.is_cuda else "cpu", enabled=False):
            pixels = images.float() * stored_std + stored_mean
            # Pillow resizes rows and then columns, and clips the overshoot after each.
            for size in ((images.shape[2], self.input_size), (self.input_size, self.input_size)):
                if pixels.shape[2:] != size:
                    pixels = F.interpolate(pixels, size, mode="bicubic", antialias=True).clamp(0, 1)
            return (pixels - mean) / std


@cache
def _get_statistics(model_name: str, channels: int, device: torch.device) -> list[Tensor]:
    import timm

    config = timm.get_pretrained_cfg(model_name)
    statistics = *get_pixel_statistics(channels), config.mean, config.std
    return [torch.tensor(values, device=device)[:, None, None] for values in statistics]


class TokenEmbedding(nn.Module):
    """Maps inputs to tokens, (N, tokens, width). `model` is a VisionTransformer without its later layers."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: Any = model

    def forward(self, inputs: Tensor) -> Tensor:
        return self.model.forward_features(inputs)


class TokenPooling(nn.Module):
    """Maps normalized tokens to features. `model` is a VisionTransformer without its earlier layers."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: Any = model

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model.forward_head(tokens)
