"""Symmetric matrices stored as their lower triangle."""

import torch
from torch import Tensor


def count_triangle_entries(size: int) -> int:
    """Return the number of entries on and below the diagonal of a `size` by `size` matrix."""
    return size * (size + 1) // 2


def pack_triangle(matrix: Tensor) -> Tensor:
    """Return the entries on and below the diagonal of the square `matrix`, row by row, as a vector."""
    return matrix.masked_select(_make_lower_mask(len(matrix), matrix.device))


def unpack_triangle(triangle: Tensor, size: int) -> Tensor:
    """Return the symmetric matrix, (size, size), for which `pack_triangle` returns `triangle`."""
    is_lower = _make_lower_mask(size, triangle.device)
    lower = triangle.new_zeros(size, size).masked_scatter_(is_lower, triangle)
    return lower.where(is_lower, lower.T)


def _make_lower_mask(size: int, device: torch.device) -> Tensor:
    indices = torch.arange(size, device=device)
    return indices[:, None] >= indices
