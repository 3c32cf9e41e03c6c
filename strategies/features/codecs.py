"""The forms in which feature vectors are stored: fp16, int8, or product-quantized."""

from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor, nn

from cilbench.budgets.quantization import quantize_rows

CODEBOOK_SIZE = 256
K_MEANS_ITERATIONS = 10
MAX_K_MEANS_ROWS = 32 * CODEBOOK_SIZE


class FeatureCodec(Protocol):
    """Converts between features, (N, D), and named tensors with N rows."""

    def encode(self, features: Tensor) -> dict[str, Tensor]:
        """Return the fields that store `features`."""

    def decode(self, fields: Mapping[str, Tensor]) -> Tensor:
        """Return the fp32 features that `fields`, a result of `encode`, approximate."""


class HalfCodec:
    """Stores each value in fp16."""

    def encode(self, features: Tensor) -> dict[str, Tensor]:
        return {"features": features.half()}

    def decode(self, fields: Mapping[str, Tensor]) -> Tensor:
        return fields["features"].float()


class Int8Codec:
    """Stores each value in one byte, and each vector's scale in two."""

    def encode(self, features: Tensor) -> dict[str, Tensor]:
        levels, scales = quantize_rows(features, bits=8)
        return {"levels": levels, "scales": scales}

    def decode(self, fields: Mapping[str, Tensor]) -> Tensor:
        return fields["levels"] * fields["scales"].float()


class ProductQuantizer(nn.Module):
    """Product quantization (Jégou et al., 2011): each subvector is the index of its nearest centroid.

    Args:
        features: The vectors, (N, D), to which k-means fits `CODEBOOK_SIZE` centroids for each subvector.
        code_bytes: The number of subvectors, at most D. Their lengths differ by at most one.
    """

    def __init__(self, features: Tensor, code_bytes: int) -> None:
        super().__init__()
        self.code_bytes = code_bytes
        sample = features[torch.randperm(len(features), device=features.device)[:MAX_K_MEANS_ROWS]]
        self.centroids = torch.cat(list(map(_fit_centroids, self._split(sample))), dim=1).half()
        """The codebooks side by side, (CODEBOOK_SIZE, D)."""

    def encode(self, features: Tensor) -> dict[str, Tensor]:
        codes = map(_find_nearest, self._split(features), self._split(self.centroids.float()))
        return {"codes": torch.stack(list(codes), dim=1).byte()}

    def decode(self, fields: Mapping[str, Tensor]) -> Tensor:
        pairs = zip(self._split(self.centroids.float()), fields["codes"].long().T, strict=True)
        return torch.cat([codebook[codes] for codebook, codes in pairs], dim=1)

    def _split(self, vectors: Tensor) -> tuple[Tensor, ...]:
        return vectors.tensor_split(self.code_bytes, dim=1)


def _find_nearest(vectors: Tensor, centroids: Tensor) -> Tensor:
    return torch.addmm(centroids.square().sum(1), vectors, centroids.T, alpha=-2).argmin(1)


def _fit_centroids(vectors: Tensor) -> Tensor:
    """Run Lloyd's algorithm from the first rows of the shuffled `vectors`, which repeat if they are few."""
    centroids = vectors[torch.arange(CODEBOOK_SIZE, device=vectors.device) % len(vectors)]
    for _ in range(K_MEANS_ITERATIONS):
        codes = _find_nearest(vectors, centroids)
        counts = codes.bincount(minlength=CODEBOOK_SIZE)[:, None]
        means = torch.zeros_like(centroids).index_add_(0, codes, vectors) / counts
        centroids = means.where(counts > 0, centroids)
    return centroids
