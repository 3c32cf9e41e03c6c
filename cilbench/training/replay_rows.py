"""Which rows of a phase's data are of earlier tasks."""

import torch
from torch import Tensor


def find_old_labels(labels: Tensor, old_classes: int) -> Tensor:
    """Return which `labels`, (N, ...), are class indices below `old_classes`."""
    if not _are_class_indices(labels):
        return torch.zeros(len(labels), dtype=torch.bool, device=labels.device)
    return labels < old_classes


def find_rows_before_task(labels: Tensor, task_labels: Tensor) -> Tensor:
    """Return which `labels`, (N,), precede `task_labels` at their end, as in `memory.concatenate`'s result.

    Where every task has all classes, the order is all that distinguishes an exemplar from a new image.
    """
    replay_count = len(labels) - len(task_labels)
    if (
        replay_count < 0
        or not _are_class_indices(labels)
        or not labels[replay_count:].long().equal(task_labels)
    ):
        raise ValueError(
            f"cannot tell which of {len(labels):,} rows are of earlier tasks: in a domain-incremental "
            f"scenario they are expected to end with the task's {len(task_labels):,} images, as in the "
            "result of memory.concatenate. For other data, pass is_replay, with a boolean for each row"
        )
    return torch.arange(len(labels), device=labels.device) < replay_count


def _are_class_indices(labels: Tensor) -> bool:
    return labels.ndim == 1 and not labels.is_floating_point()
