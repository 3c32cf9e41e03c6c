"""Selecting and encoding a task's exemplars through the strategy's hooks, and validating the result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from cilbench.budgets.memory_budget import MemoryBudget
from cilbench.engine.hooks import watch_hook
from cilbench.errors import format_source_location
from cilbench.training.strategy import Strategy
from cilbench.training.task import Task

SIZE_PROBE_IMAGES = 2


def set_exemplar_size(
    memory_budget: MemoryBudget, strategy: Strategy, task: Task, original_images: Tensor
) -> MemoryBudget:
    """Return `memory_budget` with the size of one of the exemplars that `strategy` makes in `task`."""
    probe_indices = torch.arange(len(task.labels), device=task.device)[:SIZE_PROBE_IMAGES]
    images, fields = encode_checked_exemplars(strategy, task, probe_indices)
    if images is None:
        image_and_label_bytes = memory_budget.rule.get_bytes_per_exemplar(0)
    else:
        planned_bytes = memory_budget.image_and_label_bytes
        image_and_label_bytes = strategy.memory.estimate_min_exemplar_bytes(original_images, planned_bytes)
    field_bytes = sum(values[0].nbytes for values in fields.values())
    return replace(memory_budget, image_and_label_bytes=image_and_label_bytes, field_bytes=field_bytes)


def add_exemplars(strategy: Strategy, task: Task, quotas: Sequence[int], original_images: Tensor) -> None:
    """Add up to `quotas[i]` exemplars of the i-th class of `task` to the replay buffer of `strategy`.

    `original_images` are the task's images before any codec.
    """
    with watch_hook(strategy, task):
        indices = strategy.select_exemplars(task, quotas)
    images, fields = encode_checked_exemplars(strategy, task, indices)
    originals = None
    if images is not None and task.context.encodings.is_lossy and images.equal(task.images[indices]):
        originals = original_images[indices]
    strategy.memory.add(images, task.labels[indices], fields, originals)


def encode_checked_exemplars(
    strategy: Strategy, task: Task, indices: Tensor
) -> tuple[Tensor | None, dict[str, Tensor]]:
    """Return the exemplars' images, if they have any, and their other fields."""
    with watch_hook(strategy, task):
        parts = strategy.encode_exemplars(task, indices)

    def make_error(problem: str) -> TypeError:
        return TypeError(f"encode_exemplars {problem}{format_source_location(strategy.encode_exemplars)}")

    if not isinstance(parts, Mapping) or not parts:
        raise make_error(f"must return a non-empty dict of tensors, not {parts!r:.40}")
    for name, values in parts.items():
        if not isinstance(values, Tensor) or values.shape[:1] != (len(indices),):
            found = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
            raise make_error(
                f"returned {found} for {name!r}; expected a tensor with {len(indices)} "
                "rows, one for each index"
            )
    fields = {name: values.detach().to(task.device) for name, values in parts.items()}
    images = fields.pop("images", None)
    if images is not None and (images.dtype, images.shape[1:]) != (torch.uint8, task.images.shape[1:]):
        raise make_error(
            f'returned "images" of {images.dtype} {tuple(images.shape[1:])}; expected uint8 '
            f"{tuple(task.images.shape[1:])}. Store any other form under another name"
        )
    return images, fields
