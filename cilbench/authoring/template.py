"""The template of a new strategy file."""

import re
from pathlib import Path

from cilbench.errors import InputError
from cilbench.registry.discovery import get_builtin_strategies

_TEMPLATE = '''\
import torch.nn.functional as F

from cilbench.strategies.replay import Replay


class {class_name}(Replay):
    """Replay with label smoothing."""

    name = "{name}"
    smoothing: float = 0.1  # An option: --set options.{name}.smoothing=0.2

    def before_task(self, task):
        super().before_task(task)  # Makes self.network, or widens its head.
        # What one task needs, such as a teacher, is free in task.scratch.

    def loss(self, batch):
        logits = self.network(batch.images)
        return F.cross_entropy(logits, batch.labels, label_smoothing=self.smoothing)

    def after_task(self, task):
        super().after_task(task)
        # Whatever is on self from here on is billed, and leaves less for exemplars.
'''


def write_template(name: str) -> Path:
    """Create NAME.py in the working directory with a strategy called `name`, and return its path."""
    name = name.removesuffix(".py")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,63}", name):
        raise InputError(
            f"{name!r} cannot name a strategy; use a letter, then up to 63 letters, digits, _ or -"
        )
    if name in get_builtin_strategies():
        raise InputError(f"{name!r} is a built-in strategy; choose another name")
    path, class_name = Path(f"{name}.py"), re.sub("[_-]", "", name.title()) + "Strategy"
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(_TEMPLATE.format(name=name, class_name=class_name))
    except OSError as error:
        raise InputError(
            f"cannot create {path} ({error.strerror}); choose another name or directory"
        ) from error
    return path
