"""The replay buffer: exemplars with labels, uint8 images and any named fields."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cilbench.memory.selection import select_first_per_class

HOLDOUT_ONE_IN = 10


@dataclass(frozen=True, kw_only=True)
class Exemplars:
    """N exemplars drawn from a replay buffer."""

    images: Tensor | None
    """uint8, (N, channels, height, width), or None if the buffer stores no images."""
    labels: Tensor
    """Class indices, int64, (N,)."""
    fields: dict[str, Tensor]
    """Each named field, (N, ...), in its stored type."""
    indices: Tensor
    """The index of each exemplar in the buffer, (N,)."""


class ReplayBuffer:
    """Exemplars of images of `shape` (channels, height, width), class by class, each class's best first."""

    images: Tensor
    """uint8, (exemplars, channels, height, width). It has no rows if exemplars consist of fields only."""
    labels: Tensor
    """int16, (exemplars,)."""
    fields: dict[str, Tensor]
    """Named tensors with one row for each exemplar."""

    def __init__(self, shape: Sequence[int], device: torch.device) -> None:
        self.images = torch.empty((0, *shape), dtype=torch.uint8, device=device)
        self.labels = torch.empty(0, dtype=torch.int16, device=device)
        self.fields = {}

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def has_images(self) -> bool:
        """False if the exemplars consist of fields only."""
        return len(self.images) == len(self)

    @property
    def groups(self) -> Tensor:
        """The group whose quota each exemplar fills, int16, (exemplars,). Without domains it is the label."""
        return self.labels

    def begin_task(self, task_index: int, class_count: int) -> None:
        """Prepare for the exemplars of the task numbered `task_index`, with `class_count` classes seen."""

    def sample(self, count: int) -> Exemplars:
        """Return `count` random exemplars. None repeats unless the buffer has fewer than `count`."""
        if not len(self):
            raise ValueError(
                f"memory.sample({count}) found an empty replay buffer. It is first filled at the end of "
                "task 1, so check len(self.memory)"
            )
        labels = self.labels
        indices = (
            torch.rand(-(-count // len(self)), len(self), device=labels.device).argsort(1).flatten()[:count]
        )
        return Exemplars(
            images=self.images[indices] if self.has_images else None,
            labels=labels[indices].long(),
            fields={name: values[indices] for name, values in self.fields.items()},
            indices=indices,
        )

    def count_per_class(self, classes: int) -> list[int]:
        """Return the number of exemplars of each of at least `classes` classes."""
        return self.labels.long().bincount(minlength=classes).tolist()

    def count_per_group(self, group_count: int) -> list[int]:
        """Return the number of exemplars of each of at least `group_count` groups."""
        return self.groups.long().bincount(minlength=group_count).tolist()

    def concatenate(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the exemplars' images and int64 labels, followed by uint8 `images` and their `labels`."""
        if not len(self):  # Concatenating copies, and a first task can be half of ImageNet.
            return images, labels
        if not self.has_images:
            raise TypeError(
                f"the exemplars have no images, only the fields {list(self.fields)}, so the default `train` "
                'cannot use them. Return "images" from encode_exemplars too, or override `train`'
            )
        pixels = torch.cat([part.permute(0, 2, 3, 1) for part in (self.images, images)])
        return pixels.permute(0, 3, 1, 2), torch.cat([self.labels.long(), labels])

    def pad_fields(self, row_count: int) -> dict[str, Tensor]:
        """Return the fields followed by `row_count` rows of zeros, to match `concatenate`."""
        return {
            name: torch.cat([values, values.new_zeros(row_count, *values.shape[1:])])
            for name, values in self.fields.items()
        }

    def is_held_out(self, images: Tensor) -> Tensor:
        """Return which uint8 `images` are in the holdout. The pixels decide, so nothing needs storing."""
        return make_checksum_holdout_mask(images, {})

    def get_stored_tensors(self) -> tuple[Sequence[Tensor], Tensor]:
        """Return the tensors that hold the images between tasks, and the one that holds the labels."""
        return (self.images,), self.labels

    def add(
        self,
        images: Tensor | None,
        labels: Tensor,
        fields: Mapping[str, Tensor] | None = None,
        originals: Tensor | None = None,
    ) -> None:
        """Append exemplars, which must have the same parts as those in the buffer.

        `originals` are `images` before any codec. Only an encoded buffer uses them.
        """
        self.fields = self._append_fields(fields or {})
        if len(self) and self.has_images != (images is not None):
            raise TypeError('encode_exemplars must return "images" either in every task or in none')
        if images is not None:
            self.images, _ = self.concatenate(images, labels)
        self.labels = torch.cat([self.labels, labels.short()])

    def _append_fields(self, fields: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if not len(self):
            return dict(fields)
        found, expected = _describe_fields(fields), _describe_fields(self.fields)
        if found != expected:
            raise TypeError(
                f"encode_exemplars returned the fields {found}, but the replay buffer holds {expected}. "
                "To change a field's shape, replace it in self.memory.fields in after_task"
            )
        return {name: torch.cat([values, fields[name]]) for name, values in self.fields.items()}

    def estimate_min_exemplar_bytes(self, images: Tensor, planned_bytes: int) -> int:
        """Return a lower estimate of the bytes per exemplar of `images`, so that enough are selected."""
        return planned_bytes

    def shrink_to_budget(self, quotas: Sequence[int], free_bytes: int | None, field_bytes: int) -> None:
        """Shrink to the `quotas` that were derived from `free_bytes` and `field_bytes` per exemplar."""
        self.shrink(quotas)

    def shrink(self, quotas: Sequence[int]) -> None:
        """Keep the first `quotas[c]` exemplars of each class c. Indexing copies, so the rest is freed."""
        indices = select_first_per_class(self.labels.long(), quotas)
        self._select_fields(indices)
        if self.has_images:
            self.images = self.images[indices]
        self.labels = self.labels[indices]

    def _select_fields(self, indices: Tensor) -> None:
        for name, values in self.fields.items():
            if len(values) != len(self):
                raise TypeError(
                    f"memory.fields[{name!r}] has {len(values)} rows; expected one for each of the "
                    f"{len(self)} exemplars"
                )
        self.fields = {name: values[indices] for name, values in self.fields.items()}


def _describe_fields(fields: Mapping[str, Tensor]) -> dict[str, str]:
    return {name: f"{values.dtype} {tuple(values.shape[1:])}" for name, values in fields.items()}


def compute_checksums(images: Tensor) -> list[int]:
    """Return the CRC-32 of each of the uint8 `images`."""
    return [zlib.crc32(image.tobytes()) for chunk in images.split(256) for image in chunk.cpu().numpy()]


def make_checksum_holdout_mask(images: Tensor, known: Mapping[int, bool]) -> Tensor:
    """Return which `images` are held out: as `known` says for their checksum, or else one in ten."""
    mask = [known.get(checksum, checksum % HOLDOUT_ONE_IN == 0) for checksum in compute_checksums(images)]
    return torch.tensor(mask, dtype=torch.bool, device=images.device)
