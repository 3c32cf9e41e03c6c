"""Ridge regression from random ReLU features to one-hot labels, as in RanPAC (McDonnell et al., 2023)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cilbench.strategies.features.class_statistics import compute_class_sums

HOLDOUT_ONE_IN = 5
_CHUNK_ROWS = 4096
_BLOCK_WIDTH = 512


def draw_projection_seed() -> int:
    """Return a seed for `make_projection`, from torch's global generator."""
    return int(torch.randint(2**31, ()))


def make_projection(seed: int, width: int, feature_size: int, device: torch.device) -> Tensor:
    """Return the standard normal matrix, (width, feature_size), of `seed`, on `device`."""
    # NumPy guarantees the stream of RandomState. torch's depends on the device and on the CPU's instructions.
    values = np.random.RandomState(seed).standard_normal((width, feature_size))
    return torch.from_numpy(values).float().to(device)


def project_features(features: Tensor, projection: Tensor) -> Tensor:
    """Return the random features, (N, width), of `features`, (N, D), under `projection`, (width, D)."""
    return F.linear(features, projection).relu_()


@dataclass(frozen=True, kw_only=True)
class NormalEquations:
    """The sums over some images that determine a ridge regression from their random features."""

    gram: Tensor
    """The sum of the outer products of the random features, (width, width)."""
    class_sums: Tensor
    """The sum of the random features of each class, (classes, width)."""

    def add_features(self, features: Tensor, labels: Tensor, projection: Tensor) -> None:
        """Add `features`, (N, D), with their `labels`, (N,), under `projection`, (width, D)."""
        for chunk, chunk_labels in zip(features.split(_CHUNK_ROWS), labels.split(_CHUNK_ROWS), strict=True):
            projected = project_features(chunk, projection)
            self.class_sums.add_(compute_class_sums(projected, chunk_labels, len(self.class_sums)))
            # Only the blocks on and below the diagonal are multiplied, which halves the work.
            for start in range(0, len(projection), _BLOCK_WIDTH):
                end = start + _BLOCK_WIDTH
                self.gram[start:end, :end].addmm_(projected[:, start:end].T, projected[:, :end])
                self.gram[:start, start:end] = self.gram[start:end, :start].T

    def get_min_ridge(self) -> float:
        """Return a ridge that exceeds the rounding error of `gram`, and so makes it positive definite."""
        limits = torch.finfo(self.gram.dtype)
        return max(limits.eps * self.gram.trace().item(), limits.tiny)

    def solve(self, ridge: float) -> Tensor:
        """Return the weights, (classes, width), for a `ridge` that is raised to `get_min_ridge`."""
        regularized = self.gram.to(torch.float64, copy=True)
        regularized.diagonal().add_(max(ridge, self.get_min_ridge()))
        factor = torch.linalg.cholesky(regularized)
        return torch.cholesky_solve(self.class_sums.T.double(), factor).T.float()


@dataclass(frozen=True, kw_only=True)
class RidgeFit:
    """The `equations` of some training images, and the `ridge` that was chosen for them."""

    equations: NormalEquations
    ridge: float


def fit_ridge(features: Tensor, labels: Tensor, projection: Tensor, class_count: int) -> RidgeFit:
    """Accumulate all `features`, (N, D), with `labels`, (N,), under `projection`, and choose the ridge.

    The ridge is the power of ten with the lowest squared error on every fifth image, after a fit to the rest.
    """
    width = len(projection)
    equations = NormalEquations(
        gram=features.new_zeros(width, width), class_sums=features.new_zeros(class_count, width)
    )
    is_held_out = torch.arange(len(labels), device=labels.device) % HOLDOUT_ONE_IN == HOLDOUT_ONE_IN - 1
    equations.add_features(features[~is_held_out], labels[~is_held_out], projection)
    ridge = _choose_ridge(equations, project_features(features[is_held_out], projection), labels[is_held_out])
    equations.add_features(features[is_held_out], labels[is_held_out], projection)
    return RidgeFit(equations=equations, ridge=ridge)


def _choose_ridge(equations: NormalEquations, projected: Tensor, labels: Tensor) -> float:
    """Descend from the Gram matrix's mean eigenvalue, which takes about 3 solves where a grid takes 17."""
    targets, min_ridge = F.one_hot(labels, len(equations.class_sums)), equations.get_min_ridge()

    @cache
    def compute_error(exponent: int) -> float:
        if 10.0**exponent < min_ridge:
            return math.inf
        return (F.linear(projected, equations.solve(10.0**exponent)) - targets).square().sum().item()

    exponent = round(math.log10(max(equations.gram.diagonal().mean().item(), 10 * min_ridge)))
    for step in (-1, 1):
        while compute_error(exponent + step) < compute_error(exponent):
            exponent += step
    return 10.0**exponent


def make_ridge_head(weights: Tensor, projection: Tensor) -> Callable[[Tensor], Tensor]:
    """Return the function from features, (N, D), to scores, for `weights`, (classes, width)."""
    return lambda features: F.linear(project_features(features, projection), weights)
