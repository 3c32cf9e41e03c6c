"""The task boundary: measuring a strategy's state, trimming its replay buffer, storing and restoring."""

from typing import Any

from torch import Tensor

from cilbench.budgets.ledger import Category, Ledger
from cilbench.budgets.memory_budget import MemoryBudget
from cilbench.budgets.meter import measure
from cilbench.budgets.snapshot import Snapshot
from cilbench.engine.categories import categorize_tensors
from cilbench.engine.exemplars import add_exemplars, set_exemplar_size
from cilbench.engine.hooks import watch_hook
from cilbench.registry.module_state import ModuleState
from cilbench.training.context import RunContext
from cilbench.training.strategy import Strategy
from cilbench.training.task import Task

MAX_SHRINK_ATTEMPTS = 8


class Boundary:
    """Stores and restores strategies of `strategy_class`, with the weight encoding of `context`."""

    def __init__(self, strategy_class: type[Strategy], context: RunContext) -> None:
        self.strategy_class, self.context = strategy_class, context
        self.class_count = 0
        """The number of classes seen, which limits the class means that a rule may leave unbilled."""
        self.module_state = ModuleState(strategy_class)

    def close_task(
        self, strategy: Strategy, task: Task, original_images: Tensor, memory_budget: MemoryBudget
    ) -> Snapshot:
        """Fill the replay buffer from `task`, and return the stored state.

        `original_images` are the task's images before any codec. Raises DoesNotFitError if the state
        exceeds `memory_budget`.
        """
        snapshot = self.store(strategy)
        if strategy.rehearses:
            snapshot = self._fill_buffer(strategy, task, original_images, memory_budget, snapshot)
        memory_budget.enforce(snapshot.ledger)
        memory_budget.check_exemplar_count(len(strategy.memory), task.group_count)
        return snapshot

    def _fill_buffer(
        self,
        strategy: Strategy,
        task: Task,
        original_images: Tensor,
        memory_budget: MemoryBudget,
        snapshot: Snapshot,
    ) -> Snapshot:
        strategy.task = task
        memory_budget = set_exemplar_size(memory_budget, strategy, task, original_images)
        old_group_count = task.old_group_count
        new_counts = (task.labels - task.old_classes).bincount().tolist()
        available = strategy.memory.count_per_group(old_group_count)[:old_group_count] + new_counts
        for attempt in range(MAX_SHRINK_ATTEMPTS):
            ledger = snapshot.ledger
            quotas = memory_budget.compute_quotas(ledger, available)
            strategy.task = task
            if attempt == 0:
                add_exemplars(strategy, task, quotas[old_group_count:], original_images)
            strategy.memory.shrink_to_budget(
                quotas, memory_budget.get_free_bytes(ledger), memory_budget.field_bytes
            )
            with watch_hook(strategy, task):
                strategy.refresh(task)
            snapshot = self.store(strategy)
            # State that derives from the buffer may have grown, and then the buffer shrinks again.
            if memory_budget.is_satisfied(snapshot.ledger):
                break
            available = strategy.memory.count_per_group(task.group_count)
        return snapshot

    def store(self, strategy: Strategy) -> Snapshot:
        """Detach the task from `strategy`, and measure and store all else. Gradients are not stored."""
        vars(strategy).pop("task", None)
        return self._measure(strategy)

    def measure_ledger(self, strategy: Strategy) -> Ledger:
        """Return what `strategy` would be billed now, leaving it as it is."""
        return self._measure(strategy).ledger

    def _measure(self, strategy: Strategy) -> Snapshot:
        attributes = {name: value for name, value in vars(strategy).items() if name != "task"}
        # The network comes first, so that its aliases and copies are the entries that are free.
        ordered = {
            name: attributes[name] for name in ("network", "memory") if name in attributes
        } | attributes
        categories = categorize_tensors(strategy, self.class_count, self.context)
        free_categories = self.context.memory_budget.rule.free
        return measure(
            ordered | self.module_state.get_state(),
            categories,
            strategy,
            self.context.encodings.weights,
            # A rule that exempts BatchNorm statistics needs them in their own category.
            pretrained=None if Category.BATCH_NORM_STATS in free_categories else self.context.timm_weights,
            encodes_pretrained=Category.PRETRAINED not in free_categories,
        )

    def restore(self, snapshot: Snapshot) -> Strategy:
        """Return a new copy of the strategy in `snapshot`, and reset its class and module state."""
        strategy = self.strategy_class.__new__(self.strategy_class)
        self.module_state.set_state(load_state(strategy, snapshot.restore(owner=strategy)))
        return strategy


def load_state(strategy: Strategy, attributes: dict[str, Any]) -> dict[str, Any]:
    """Set the instance attributes among `attributes` on `strategy`, and return the class and module ones."""
    module_state = {name: value for name, value in attributes.items() if "." in name or ":" in name}
    vars(strategy).update({name: value for name, value in attributes.items() if name not in module_state})
    return module_state
