"""The input of a strategy's loss."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor


@dataclass(kw_only=True)
class Batch:
    """One training batch of N images, on the run's device."""

    images: Tensor
    """Augmented and normalized floats, (N, channels, height, width).

    If `task.fit` was given other tensors than uint8 images, these are their rows, unchanged.
    """
    labels: Tensor
    """Class indices in order of arrival, (N,)."""
    indices: Tensor
    """The index of each image in the tensors that were passed to `task.fit`, (N,)."""
    raw_images: Tensor
    """The same images as uint8, before augmentation."""
    is_replay: Tensor
    """Whether each image belongs to an earlier task, (N,)."""
    fields: dict[str, Tensor] = field(default_factory=dict)
    """The replay buffer's named fields, (N, ...). The rows of new images are zero."""
    _get_log_prior: Callable[[], Tensor]

    @property
    def log_prior(self) -> Tensor:
        """The log of each class's probability in this phase's batches, (classes,). It is -1e4 for none."""
        return self._get_log_prior()
