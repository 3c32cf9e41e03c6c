"""A replay buffer that stores its images as compressed sheets, each a grid of many images."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cilbench.budgets import image_codec
from cilbench.budgets.encodings import Encodings
from cilbench.memory.buffer import ReplayBuffer, compute_checksums, make_checksum_holdout_mask
from cilbench.memory.selection import compute_class_ranks

SIZE_ESTIMATE_MARGIN = 0.8


class EncodedReplayBuffer(ReplayBuffer):
    """Each image is encoded once with `encodings`, and is dropped together with its sheet.

    A task's exemplars are put on the sheets by rank, so its last sheets hold each class's worst.
    `images`, `labels` and `fields` are in class order, as in a raw buffer.
    """

    _decoded: Tensor | None = None

    def __init__(self, shape: Sequence[int], device: torch.device, encodings: Encodings) -> None:
        self.shape, self.encodings = torch.Size(shape), encodings
        self.encoded_bytes = torch.empty(0, dtype=torch.uint8)
        self.index = torch.empty(0, 2, dtype=torch.int32)
        """The byte count and the image count of each sheet."""
        self.signed_labels = torch.empty(0, dtype=torch.int16, device=device)
        """Labels in sheet order, bitwise inverted for held-out images, whose checksum a codec changes."""
        self.fields = {}

    @property
    def labels(self) -> Tensor:  # type: ignore[override]
        """int16, (exemplars,)."""
        return self._sheet_labels[self._class_order]

    @property
    def images(self) -> Tensor:  # type: ignore[override]
        """The decoded images, which are cached until the next boundary."""
        if self._decoded is None:
            pixels = torch.empty(0, *self.shape, dtype=torch.uint8)
            if len(self):
                parts = self.encoded_bytes.cpu().split(self.index[:, 0].tolist())
                decode = partial(image_codec.decode, shape=self.shape)
                pixels = torch.cat(
                    image_codec.map_in_threads(decode, [part.numpy().tobytes() for part in parts])
                )
            self._decoded = pixels.to(self.signed_labels.device)[self._class_order]
            self._version = self._decoded._version
        return self._decoded

    @property
    def has_images(self) -> bool:
        """Always true."""
        return True

    @property
    def _sheet_labels(self) -> Tensor:
        return torch.maximum(self.signed_labels, ~self.signed_labels)

    @property
    def _class_order(self) -> Tensor:
        return self._sheet_labels.argsort(stable=True)

    def __len__(self) -> int:
        return len(self.signed_labels)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("images", "labels"):
            raise TypeError(f"memory.{name} cannot be replaced when exemplars are encoded; use memory.add")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        self._check_unchanged()
        return {name: value for name, value in vars(self).items() if name not in ("_decoded", "_version")}

    def _check_unchanged(self) -> None:
        if self._decoded is not None and self._decoded._version != self._version:
            raise TypeError("memory.images was changed in place, which encoded exemplars cannot keep")

    def get_stored_tensors(self) -> tuple[Sequence[Tensor], Tensor]:
        """Return the sheets with their index, and the signed labels."""
        return (self.encoded_bytes, self.index), self.signed_labels

    def is_held_out(self, images: Tensor) -> Tensor:
        """Return which uint8 `images` are in the holdout. An exemplar keeps the side that it was added on."""
        sides = (self.signed_labels < 0)[self._class_order].tolist()
        return make_checksum_holdout_mask(
            images, dict(zip(compute_checksums(self.images), sides, strict=True))
        )

    def add(
        self,
        images: Tensor | None,
        labels: Tensor,
        fields: Mapping[str, Tensor] | None = None,
        originals: Tensor | None = None,
    ) -> None:
        """Encode and append exemplars. `originals` replace `images` that have been through the codec."""
        if images is None:
            raise TypeError(
                f'exemplars = "{self.encodings.exemplars}" compresses images, but encode_exemplars returned '
                'no "images"; set exemplars = "raw"'
            )
        self._check_unchanged()
        class_order = torch.cat([self.labels, labels.short()]).argsort(stable=True)
        self.fields = {
            name: values[class_order] for name, values in self._append_fields(fields or {}).items()
        }
        rank_order = compute_class_ranks(labels.long()).argsort(stable=True)
        image_counts = image_codec.get_sheet_sizes(len(rank_order), self.shape)
        pixels = images if originals is None else originals
        sheets = image_codec.map_in_threads(
            lambda indices: image_codec.encode(pixels[indices], self.encodings),
            rank_order.split(image_counts),
        )
        new_bytes = torch.from_numpy(np.frombuffer(b"".join(sheets), np.uint8).copy())
        new_index = torch.tensor([list(map(len, sheets)), image_counts]).T.int()
        new_labels = torch.where(super().is_held_out(images), ~labels, labels)[rank_order].short()
        self.encoded_bytes = torch.cat([self.encoded_bytes.cpu(), new_bytes])
        self.index = torch.cat([self.index.cpu(), new_index])
        self.signed_labels, self._decoded = torch.cat([self.signed_labels, new_labels]), None

    def estimate_min_exemplar_bytes(self, images: Tensor, planned_bytes: int) -> int:
        """Return a little less than a sample of `images` takes, or than the stored exemplars take."""
        estimates = [image_codec.estimate_bytes_per_image(images, self.encodings)]
        estimates += [len(self.encoded_bytes) / len(self)] if len(self) else []
        return max(int(SIZE_ESTIMATE_MARGIN * min(estimates)), 1)

    def shrink_to_budget(self, quotas: Sequence[int], free_bytes: int | None, field_bytes: int) -> None:
        """Keep the best-ranked sheets that fit in `free_bytes`, and any with a class's first exemplar.

        The sheets' real sizes decide, since `quotas` rest on a lower estimate.
        """
        if free_bytes is None:
            return self.shrink(quotas)
        byte_counts, image_counts = self.index.cpu().numpy().astype(np.int64).T
        ranks = compute_class_ranks(self._sheet_labels.long()).cpu().split(image_counts.tolist())
        worst_ranks = np.array([int(sheet.max()) if sheet.min() else 0 for sheet in ranks])
        order = worst_ranks.argsort(kind="stable")
        sizes = (
            byte_counts + self.index[0].nbytes + image_counts * (self.signed_labels.itemsize + field_bytes)
        )
        is_kept = worst_ranks == 0
        is_kept[order] |= sizes[order].cumsum() <= free_bytes
        self._keep_sheets(is_kept)

    def shrink(self, quotas: Sequence[int]) -> None:
        """Drop the sheets that hold no exemplar within `quotas`."""
        labels = self._sheet_labels.long()
        is_within_quota = compute_class_ranks(labels) < labels.new_tensor(quotas)[labels]
        sheets = is_within_quota.split(self.index[:, 1].tolist())
        self._keep_sheets(np.array([sheet.any().item() for sheet in sheets]))

    def _keep_sheets(self, is_kept: np.ndarray) -> None:
        self._check_unchanged()
        index = self.index.cpu()
        byte_counts, image_counts = index.numpy().T
        image_mask = torch.from_numpy(is_kept.repeat(image_counts)).to(self.signed_labels.device)
        self._select_fields(image_mask[self._class_order])
        self.encoded_bytes = torch.from_numpy(self.encoded_bytes.cpu().numpy()[is_kept.repeat(byte_counts)])
        self.index = index[torch.from_numpy(is_kept)]
        self.signed_labels, self._decoded = self.signed_labels[image_mask], None
