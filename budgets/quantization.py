"""Weights in fewer than 32 bits. Decoded weights encode to the same bytes, so frozen ones never change."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .encodings import WEIGHT_BITS

# Its 8 bits times a level's 7 are exact in fp32, which is what makes the round trip repeat.
SCALE_TYPE = torch.bfloat16


def is_encodable(tensor: Tensor) -> bool:
    """Return whether `tensor` is an fp32 filter or matrix parameter. Vectors are small, and stay in fp32."""
    return type(tensor) is nn.Parameter and tensor.dtype == torch.float32 and tensor.ndim > 1 < tensor.numel()


def quantize_rows(rows: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Return int8 levels of `bits` bits, (N, D), and scales, (N, 1), whose product approximates `rows`."""
    max_level = 2 ** (bits - 1) - 1
    scales = (rows.abs().amax(1, keepdim=True) / max_level).to(SCALE_TYPE)
    return (rows / scales.float()).nan_to_num().round().clamp(-max_level, max_level).to(torch.int8), scales


def encode(weights: Tensor, weight_type: str) -> Tensor:
    """Return `weights` in `weight_type` as flat uint8. An integer type starts with each row's scale."""
    rows = weights.detach().flatten(1)
    if weight_type == "fp16":
        return rows.half().flatten().view(torch.uint8)
    levels, scales = quantize_rows(rows, bits := WEIGHT_BITS[weight_type])
    packed = _regroup_bits(levels.flatten().view(torch.uint8), bits, 8)
    return torch.cat([scales.flatten().view(torch.uint8), packed])


def decode(encoded: Tensor, weight_type: str, shape: Sequence[int]) -> Tensor:
    """Return the fp32 weights of `shape` from `encoded`, a result of `encode` for `weight_type`."""
    if weight_type == "fp16":
        return encoded.view(torch.float16).float().view(*shape)
    bits = WEIGHT_BITS[weight_type]
    scales, packed = encoded.tensor_split([SCALE_TYPE.itemsize * shape[0]])
    codes = _regroup_bits(packed, 8, bits)[: math.prod(shape)]
    # The arithmetic shift extends the sign bit.
    levels = (codes << (8 - bits)).view(torch.int8) >> (8 - bits)
    return (levels.view(shape[0], -1) * scales.view(SCALE_TYPE).float()[:, None]).view(*shape)


def _regroup_bits(values: Tensor, input_bits: int, output_bits: int) -> Tensor:
    """Concatenate the lowest `input_bits` of uint8 `values`, and split them into values of `output_bits`."""
    if input_bits == output_bits:
        return values
    shifts = torch.arange(8, dtype=torch.uint8, device=values.device)
    bits = ((values[:, None] >> shifts[:input_bits]) & 1).flatten()
    groups = F.pad(bits, (0, -len(bits) % output_bits)).view(-1, output_bits)
    return (groups << shifts[:output_bits]).sum(1, dtype=torch.uint8)
