"""Filling a replay buffer of fixed capacity from a stream, one batch at a time."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor

from cilbench.memory.buffer import ReplayBuffer
from cilbench.memory.selection import compute_class_ranks

ReplacementPolicy = Literal["reservoir", "class-balanced"]
Columns = dict[str, Tensor]
"""Tensors with a row for each exemplar: "images" if there are any, and the named fields."""


class PreallocatedStorage:
    """Allocates `capacity` rows for `memory`, whose tensors become views of the filled rows.

    If `memory` holds more than `capacity` exemplars, `policy` chooses those that stay.

    Args:
        template: Columns with the shapes and types of the exemplars to come.
    """

    def __init__(
        self, memory: ReplayBuffer, *, capacity: int, policy: ReplacementPolicy, template: Columns
    ) -> None:
        self.memory, self.capacity, self.policy = memory, capacity, policy
        shrink_buffer(memory, capacity, policy)
        self._labels = memory.labels.new_zeros(capacity)
        self._columns = {name: _allocate_rows(values, capacity) for name, values in template.items()}
        if count := len(memory):
            images = {"images": memory.images} if memory.has_images else {}
            self._write_rows(slice(count), memory.labels, images | memory.fields)
        self._set_length(count)

    def choose_slots(self, labels: Tensor, seen_count: int) -> dict[int, int]:
        """Return a map from slots to the indices of the `labels`, (N,), whose exemplars belong there.

        `seen_count` is the number of images in the stream before these.
        """
        free_slots = range(len(self.memory), self.capacity)
        slots = dict(zip(free_slots, range(len(labels)), strict=False))
        remaining = range(len(slots), len(labels))
        if self.policy == "reservoir":
            # Algorithm R of Vitter (1985), after which every image seen is equally likely to be stored.
            draws = {index: int(torch.randint(seen_count + index + 1, ())) for index in remaining}
            return slots | {slot: index for index, slot in draws.items() if slot < self.capacity}
        stored, new_labels = self._labels.to("cpu", torch.long), labels.tolist()
        stored[list(slots)] = labels[: len(slots)].cpu()
        for index in remaining:
            counts = stored.bincount(minlength=new_labels[index] + 1)
            if counts[new_labels[index]] + 1 < counts.max():
                candidates = (counts[stored] == counts.max()).nonzero()
                slot = int(candidates[torch.randint(len(candidates), ())])
                stored[slot], slots[slot] = new_labels[index], index
        return slots

    def write(self, slots: Tensor, labels: Tensor, columns: Columns) -> None:
        """Store the exemplars with `labels` and `columns` at the distinct `slots`, all with N rows."""
        self._write_rows(slots, labels, columns)
        self._set_length(max(len(self.memory), int(slots.max()) + 1))

    @contextmanager
    def expose_all_rows(self) -> Iterator[None]:
        """Extend the buffer to its capacity during the body, so that the meter categorizes every row."""
        self.check_views(self.memory)
        count = len(self.memory)
        self._set_length(self.capacity)
        try:
            yield
        finally:
            self._set_length(count)

    def check_views(self, memory: ReplayBuffer) -> None:
        """Raise TypeError unless `memory` still consists of the views that this storage gave it."""
        if list(map(id, _get_tensors(memory))) != list(map(id, self._views)):
            raise TypeError(
                "observe replaced self.memory or one of its tensors; expected in-place changes only, since "
                "the harness fills the preallocated buffer of an online stream"
            )

    def _write_rows(self, rows: Tensor | slice, labels: Tensor, columns: Columns) -> None:
        if (found := _describe_columns(columns)) != (expected := _describe_columns(self._columns)):
            raise TypeError(
                f"exemplars have the parts {found} and {expected}; expected the same parts from every call "
                "of encode_exemplars. To change a field's shape, replace it in memory.fields in before_task"
            )
        self._labels[rows] = labels.short()
        for name, values in columns.items():
            self._columns[name][rows] = values

    def _set_length(self, count: int) -> None:
        memory, views = self.memory, {name: values[:count] for name, values in self._columns.items()}
        memory.images, memory.labels = views.pop("images", memory.images), self._labels[:count]
        memory.fields = views
        self._views = _get_tensors(memory)


def shrink_buffer(memory: ReplayBuffer, capacity: int, policy: ReplacementPolicy) -> None:
    """Keep at most `capacity` exemplars of `memory`, in new tensors that have no unused rows.

    A reservoir keeps a random subset, and a class-balanced buffer evicts from its largest classes.
    """
    order = torch.randperm(len(memory)).to(memory.labels.device)
    if policy == "class-balanced":
        order = order[compute_class_ranks(memory.labels[order].long()).argsort(stable=True)]
    keep_rows(memory, order[:capacity].sort().values)


def keep_rows(memory: ReplayBuffer, indices: Tensor) -> None:
    """Replace the tensors of `memory` with copies of their rows at `indices`."""
    if memory.has_images:
        memory.images = memory.images[indices]
    memory.labels = memory.labels[indices]
    memory.fields = {name: values[indices] for name, values in memory.fields.items()}


def _get_tensors(memory: ReplayBuffer) -> list[Tensor]:
    return [memory.images, memory.labels, *memory.fields.values()]


def _allocate_rows(template: Tensor, row_count: int) -> Tensor:
    memory_format = torch.channels_last if template.ndim == 4 else torch.contiguous_format
    shape = row_count, *template.shape[1:]
    return torch.empty(
        shape, dtype=template.dtype, device=template.device, memory_format=memory_format
    ).zero_()


def _describe_columns(columns: Mapping[str, Tensor]) -> dict[str, str]:
    return {name: f"{values.dtype} {tuple(values.shape[1:])}" for name, values in columns.items()}
