"""A replay buffer for tasks that all have the same classes."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from cilbench.memory.buffer import ReplayBuffer


class DomainReplayBuffer(ReplayBuffer):
    """Exemplars with a quota for each class in each domain, domain by domain.

    They are kept in the raw or encoded buffer `storage`, whose labels are groups: `domain * classes + class`.
    An exemplar's domain therefore takes no bytes. The quotas that the methods take are those of the groups.
    """

    def __init__(self, storage: ReplayBuffer) -> None:
        self.storage, self.class_count, self.current_domain = storage, 1, 0

    @property
    def images(self) -> Tensor:  # type: ignore[override]
        """uint8, (exemplars, channels, height, width)."""
        return self.storage.images

    @property
    def labels(self) -> Tensor:  # type: ignore[override]
        """Class indices, int16, (exemplars,)."""
        return self.groups % self.class_count

    @property
    def groups(self) -> Tensor:
        """`domain * classes + class` for each exemplar, int16, (exemplars,)."""
        return self.storage.labels

    @property
    def fields(self) -> dict[str, Tensor]:
        """Named tensors with one row for each exemplar."""
        return self.storage.fields

    @fields.setter
    def fields(self, fields: dict[str, Tensor]) -> None:
        self.storage.fields = fields

    @property
    def has_images(self) -> bool:
        """False if the exemplars consist of fields only."""
        return self.storage.has_images

    def __len__(self) -> int:
        return len(self.storage)

    def begin_task(self, task_index: int, class_count: int) -> None:
        """Assign the exemplars that are added from now on to the domain `task_index`."""
        self.current_domain, self.class_count = task_index, class_count

    def add(
        self,
        images: Tensor | None,
        labels: Tensor,
        fields: Mapping[str, Tensor] | None = None,
        originals: Tensor | None = None,
    ) -> None:
        """Append exemplars of the current domain, whose `labels` are class indices."""
        self.storage.add(images, self.current_domain * self.class_count + labels, fields, originals)

    def is_held_out(self, images: Tensor) -> Tensor:
        """Return which uint8 `images` are in the holdout of `storage`."""
        return self.storage.is_held_out(images)

    def get_stored_tensors(self) -> tuple[Sequence[Tensor], Tensor]:
        """Return the tensors that hold the images between tasks, and the one that holds the groups."""
        return self.storage.get_stored_tensors()

    def estimate_min_exemplar_bytes(self, images: Tensor, planned_bytes: int) -> int:
        """Return the lower estimate of `storage` for the bytes per exemplar of `images`."""
        return self.storage.estimate_min_exemplar_bytes(images, planned_bytes)

    def shrink_to_budget(self, quotas: Sequence[int], free_bytes: int | None, field_bytes: int) -> None:
        """Shrink to the groups' `quotas`, which derive from `free_bytes` and `field_bytes` per exemplar."""
        self.storage.shrink_to_budget(quotas, free_bytes, field_bytes)

    def shrink(self, quotas: Sequence[int]) -> None:
        """Keep the first `quotas[g]` exemplars of each group g."""
        self.storage.shrink(quotas)
