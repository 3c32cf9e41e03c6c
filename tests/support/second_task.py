"""A built-in strategy at its second task, with two old and two new classes."""

import torch

from cilbench.registry.discovery import get_builtin_strategies
from cilbench.training.augmentation import normalize
from tests.support.helpers import make_batch, make_strategy_at_task


def make_strategy_at_second_task(name, **settings):
    """Return the built-in strategy `name` after `before_task`, and its task, which has all four classes."""
    return make_strategy_at_task(get_builtin_strategies()[name], 2, "small2", **settings)


def fill_memory_from_task(strategy, task):
    """Move the images of old classes from `task` to the replay buffer, or drop them if there is none."""
    is_old = task.labels < task.old_classes
    if strategy.rehearses:
        fields = strategy.encode_exemplars(task, is_old.nonzero()[:, 0])
        strategy.memory.add(fields.pop("images", None), task.labels[is_old], fields)
    task.images, task.labels = task.images[~is_old], task.labels[~is_old]


def set_constant_logits(head, *logits):
    """Make the linear `head` output `logits` for any input."""
    head.weight.data.zero_()
    head.bias.data = torch.tensor(logits)


def make_task_batch(task, *labels, **batch_settings):
    """Return a batch of the first images of `task`, with `labels`."""
    images = normalize(task.images[: len(labels)])
    return make_batch(images, torch.tensor(labels), old_classes=task.old_classes, **batch_settings)
