"""The description of a stream, which planning and workers share. It needs no images."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

ScenarioName = Literal["class-incremental", "domain-incremental", "online"]
ImbalanceOrder = Literal["ordered", "shuffled"]

_SHUFFLE_SEED = 0
_ROUNDING_TOLERANCE = 1e-9  # 49 * 49 ** -1 is below 1.


@dataclass(frozen=True, kw_only=True)
class LongTail:
    """Class sizes that decay exponentially (Cui et al., 2019), in the two orders of Liu et al. (2022).

    Attributes:
        ratio: The training images of the largest class, divided by those of the smallest.
        order: With "ordered", the classes arrive from the largest to the smallest. With "shuffled", the
            sizes are in a random order that depends only on the class count, so every seed has the same.
    """

    ratio: float
    order: ImbalanceOrder = "ordered"

    def get_ranks(self, class_count: int) -> np.ndarray:
        """Return the size rank of each class in order of arrival, (class_count,). The largest has rank 0."""
        if self.order == "ordered":
            return np.arange(class_count)
        return np.random.RandomState(_SHUFFLE_SEED).permutation(class_count)

    def compute_counts(self, max_count: int, class_count: int) -> list[int]:
        """Return the training images of each class in order of arrival, if the largest has `max_count`."""
        exponents = self.get_ranks(class_count) / max(class_count - 1, 1)
        return (max_count * float(self.ratio) ** -exponents + _ROUNDING_TOLERANCE).astype(int).tolist()

    def make_head_and_tail_masks(self, class_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return masks, (class_count,), of the third of the classes with most and with fewest images."""
        ranks, size = self.get_ranks(class_count), max(class_count // 3, 1)
        return ranks < size, ranks >= class_count - size


@dataclass(frozen=True, kw_only=True)
class Domain:
    """The images of one task of a domain-incremental stream.

    Attributes:
        name: The name in records and reports.
        source_index: An index into the data set's `domain_names`, or None for all of its images.
        rotation: A counterclockwise rotation of every image, in degrees.
        permutation_seed: The seed of a permutation of every image's pixels, or None for none.
    """

    name: str
    source_index: int | None = None
    rotation: float = 0.0
    permutation_seed: int | None = None

    def make_mask(self, source_indices: np.ndarray) -> np.ndarray:
        """Return which images belong to this domain, given their `Split.domains`, (images,)."""
        if self.source_index is None:
            return np.ones(len(source_indices), dtype=bool)
        return source_indices == self.source_index


@dataclass(frozen=True, kw_only=True)
class StreamOptions:
    """How a stream differs from a class-incremental one with all images.

    Attributes:
        long_tail: The profile to which the training data is subsampled, if any.
        domains: The domain of each task, if every task has all classes.
    """

    long_tail: LongTail | None = None
    domains: tuple[Domain, ...] = ()


DEFAULT_STREAM_OPTIONS = StreamOptions()
