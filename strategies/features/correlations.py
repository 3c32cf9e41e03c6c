"""One correlation matrix for each class, stored whole or with a limited rank."""

import torch
from torch import Tensor, nn

from cilbench.strategies.features.class_statistics import pad_classes
from cilbench.strategies.features.triangle import count_triangle_entries, pack_triangle, unpack_triangle
from cilbench.strategies.sizing import choose_largest_size

MIN_RESIDUAL_VARIANCE = 1e-3
"""Keeps a matrix of limited rank positive definite, although its factor is rounded to fp16."""


def convert_to_correlation(covariance: Tensor) -> Tensor:
    """Return `covariance`, (D, D), whose diagonal must be positive, rescaled to a diagonal of ones."""
    deviations = covariance.diagonal().sqrt()
    return covariance / deviations / deviations[:, None]


def count_correlation_bytes(feature_size: int, rank: int) -> int:
    """Return the bytes that `ClassCorrelations` of `feature_size` and `rank` stores for each class."""
    if rank == feature_size:
        return torch.float32.itemsize * count_triangle_entries(feature_size - 1)
    return torch.float16.itemsize * rank * feature_size


def choose_correlation_rank(feature_size: int, bytes_per_class: int | None) -> int:
    """Return the largest rank, from 0 to `feature_size`, that fits in `bytes_per_class`. None is no limit."""
    return choose_largest_size(
        lambda rank: count_correlation_bytes(feature_size, rank), bytes_per_class, range(feature_size + 1)
    )


class ClassCorrelations(nn.Module):
    """A `feature_size` by `feature_size` correlation matrix for each class, on `device`.

    If `rank` equals `feature_size`, the entries below the diagonal are stored in fp32. Otherwise the `rank`
    leading principal components are stored in fp16, as in probabilistic PCA (Tipping and Bishop, 1999).
    The diagonal consists of ones, so it is never stored.
    """

    def __init__(self, feature_size: int, rank: int, device: torch.device) -> None:
        super().__init__()
        self.feature_size, self.rank = feature_size, rank
        if self.is_full_rank:
            self.values = torch.zeros(0, count_triangle_entries(feature_size - 1), device=device)
        else:
            self.values = torch.zeros(0, rank, feature_size, dtype=torch.float16, device=device)

    @property
    def is_full_rank(self) -> bool:
        """Whether the matrices are stored without approximation."""
        return self.rank == self.feature_size

    def grow(self, class_count: int) -> None:
        """Add identity matrices, up to `class_count` classes."""
        self.values = pad_classes(self.values, class_count)

    def set_matrix(self, label: int, correlation: Tensor) -> None:
        """Store `correlation`, (feature_size, feature_size), for the class `label`."""
        if self.is_full_rank:
            self.values[label] = pack_triangle(correlation[1:, :-1])
            return
        variances, directions = torch.linalg.eigh(correlation.double())  # In ascending order.
        dropped_count = self.feature_size - self.rank
        excess_variances = (variances[dropped_count:] - variances[:dropped_count].mean()).clamp(min=0)
        self.values[label] = (directions[:, dropped_count:] * excess_variances.sqrt()).T

    def get_matrix(self, label: int) -> Tensor:
        """Return the float64 matrix, (feature_size, feature_size), of the class `label`."""
        values = self.values[label].double()
        if self.is_full_rank:
            lower = values.new_zeros(self.feature_size, self.feature_size)
            lower[1:, :-1] = unpack_triangle(values, self.feature_size - 1).tril()
            return (lower + lower.T).fill_diagonal_(1)
        explained = values.T @ values
        return explained + (1 - explained.diagonal()).clamp(min=MIN_RESIDUAL_VARIANCE).diag()
