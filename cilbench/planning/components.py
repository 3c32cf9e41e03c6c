"""Finding the parts of a run that a user's strategy replaces, so that a report does not mislabel them."""

from collections import Counter

import torch
from torch import nn

from cilbench.engine.callbacks import RunCallback
from cilbench.training.strategy import Strategy, is_user_defined, overrides_hook
from cilbench.training.task import Task
from cilbench.training.trainables import find_instances


class OwnComponentDetector(RunCallback):
    """Collects "backbone", "classifier" and "optimizer" in `components`, if the strategy has its own."""

    def __init__(self) -> None:
        self.components: set[str] = set()

    def on_task_end(self, strategy: Strategy, task: Task) -> None:
        """Inspect `strategy` after `task`."""
        if not is_user_defined(type(strategy)):
            return
        if task.index == 0 and not _holds_suite_backbone(strategy, task):
            self.components.add("backbone")
        if _has_own_classifier(strategy):
            self.components.add("classifier")
        if task.hook_monitor.own_step_count or overrides_hook(type(strategy), "configure_optimizer"):
            self.components.add("optimizer")


def _holds_suite_backbone(strategy: Strategy, task: Task) -> bool:
    """Compare the weights' shapes, since a strategy may keep a copy of the backbone that it was given."""
    backbone = task.context.make_backbone()
    expected = _count_weight_shapes(nn.ModuleList(backbone.blocks))
    return expected <= _count_weight_shapes(nn.ModuleList(find_instances(nn.Module, strategy)))


def _count_weight_shapes(root: nn.Module) -> Counter[torch.Size]:
    """Read the attribute `weight`, which in a frozen copy is not a parameter."""
    weights = (getattr(module, "weight", None) for module in root.modules())
    return Counter(weight.shape for weight in weights if isinstance(weight, torch.Tensor) and weight.ndim > 1)


def _has_own_classifier(strategy: Strategy) -> bool:
    if overrides_hook(type(strategy), "classifier") and strategy.classifier not in ("linear", "nearest-mean"):
        return False  # The strategy has labeled its classifier itself.
    head = getattr(getattr(strategy, "network", None), "head", None)
    has_own_head = type(head) is not nn.Linear and is_user_defined(type(head))
    return has_own_head or overrides_hook(type(strategy), "predict")
