"""Feeding one task of an online stream to a strategy, with the budget enforced between batches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cilbench.budgets.ledger import Ledger
from cilbench.budgets.memory_budget import DoesNotFitError, MemoryBudget
from cilbench.budgets.snapshot import Snapshot
from cilbench.engine.boundary import MAX_SHRINK_ATTEMPTS, Boundary
from cilbench.engine.exemplars import encode_checked_exemplars, set_exemplar_size
from cilbench.engine.hooks import watch_hook
from cilbench.engine.rng import preserve_random_state
from cilbench.memory.preallocation import Columns, PreallocatedStorage, keep_rows, shrink_buffer
from cilbench.training.online import OnlineTask
from cilbench.training.strategy import Strategy, is_user_defined
from cilbench.training.task import Task
from cilbench.training.trainables import find_instances, flatten_containers

# Ledger names of the state that is not on the strategy. No attribute of a strategy has a space in its name.
SCRATCH_ENTRY, OPTIMIZER_ENTRY, GRADIENTS_ENTRY = "task scratch", "optimizer state", "parameter gradients"
TASK_ATTRIBUTES_ENTRY = "task attributes"
_TRANSIENT_ENTRIES = SCRATCH_ENTRY, OPTIMIZER_ENTRY, GRADIENTS_ENTRY, TASK_ATTRIBUTES_ENTRY


METERING_INTERVAL = 100
"""The number of batches between two measurements of a built-in strategy, whose size is constant in a task.

A user's strategy is measured after every batch.
"""


AnytimeAccuracies = list[tuple[int, float | None]]
"""The images seen and the accuracy at each evaluation. It is None at a task's end, which is scored anyway."""


@dataclass(frozen=True, kw_only=True)
class OnlineStream:
    """How the images of one task arrive, and how a strategy is scored on the way."""

    batches: Sequence[Tensor]
    """The indices of each batch's images, in order of arrival."""
    earlier_image_count: int = 0
    """The number of images in earlier tasks."""
    compute_accuracy: Callable[[Snapshot], float] | None = None
    """Scores a stored state. None turns anytime evaluation off."""


class OnlineFeeder:
    """Gives `strategy` the batches of `task`, fills its replay buffer, and meters all that it keeps.

    `make_task_copy` gives another strategy a task like `task`, with a trainer of its own.
    """

    def __init__(
        self,
        *,
        strategy: Strategy,
        task: OnlineTask,
        boundary: Boundary,
        memory_budget: MemoryBudget,
        make_task_copy: Callable[[Strategy], Task],
    ) -> None:
        self.strategy, self.task, self.boundary, self.memory_budget = strategy, task, boundary, memory_budget
        self.make_task_copy = make_task_copy
        self.anytime_accuracies: AnytimeAccuracies = []
        self._peak_ledger: Ledger = []
        self._storage: PreallocatedStorage | None = None
        self._template: Columns = {}

    def feed_stream(self, images: Tensor, labels: Tensor, stream: OnlineStream) -> None:
        """Feed the task's uint8 `images` and their `labels` in the batches of `stream`.

        They are never kept on this object, which the strategy can reach through its task. Raises
        DoesNotFitError at the first measurement that exceeds the budget.
        """
        task, seen_count = self.task, stream.earlier_image_count
        interval = task.recipe.evaluation_interval
        max_capacity = len(self.strategy.memory) + len(labels)
        meters_every_batch = is_user_defined(type(self.strategy)) and not task.context.is_dry_run
        measure_strategy, task.measure_strategy = task.measure_strategy, lambda: self._measure_state().ledger
        for number, indices in enumerate(stream.batches, 1):
            is_last = number == len(stream.batches)
            is_scored = seen_count % interval + len(indices) >= interval
            try:
                self._feed_batch(images[indices], labels[indices], seen_count, max_capacity)
                seen_count += len(indices)
                if meters_every_batch or is_scored or is_last or (number - 1) % METERING_INTERVAL == 0:
                    snapshot = self._enforce_budget()
                    if stream.compute_accuracy and is_scored:
                        accuracy = None if is_last else self._score_copy(snapshot, stream.compute_accuracy)
                        self.anytime_accuracies.append((seen_count, accuracy))
            except DoesNotFitError as error:
                raise DoesNotFitError(f"batch {number}, {error}") from error
        task.trainer.close_stream()
        task.measure_strategy = measure_strategy

    def close_task(self, strategy: Strategy, task: Task) -> Snapshot:
        """Return the stored state of `strategy` at the end of `task`, which may both be copies.

        Its ledger is the largest of the task. Raises DoesNotFitError if the state exceeds the budget.
        """
        memory_budget, snapshot = self.memory_budget, self.boundary.store(strategy)
        for _ in range(MAX_SHRINK_ATTEMPTS if strategy.rehearses else 0):
            capacity = self._get_capacity(snapshot.ledger, len(strategy.memory))
            shrink_buffer(strategy.memory, capacity, strategy.replacement_policy)
            strategy.task = task
            with watch_hook(strategy, task):
                strategy.refresh(task)
            snapshot = self.boundary.store(strategy)
            if memory_budget.is_satisfied(snapshot.ledger):
                break
        memory_budget.enforce(snapshot.ledger)
        memory_budget.check_exemplar_count(len(strategy.memory), task.classes)
        ledger = max(snapshot.ledger, self._peak_ledger, key=memory_budget.rule.count_billed_bytes)
        return replace(snapshot, ledger=ledger)

    def _feed_batch(self, images: Tensor, labels: Tensor, seen_count: int, max_capacity: int) -> None:
        strategy, task = self.strategy, self.task
        with task.trainer.metrics.time_training(), _show_batch(task, images, labels):
            with watch_hook(strategy, task, is_train_hook=True):
                strategy.observe(task.make_incoming_batch())
            if strategy.rehearses:
                self._store_exemplars(self._storage or self._allocate_first_storage(max_capacity), seen_count)

    def _enforce_budget(self) -> Snapshot:
        """Return all state between two batches, after shrinking the replay buffer if other state has grown.

        Raises DoesNotFitError if the state exceeds the budget.
        """
        snapshot, memory_budget = self._measure_state(), self.memory_budget
        if self._storage and not memory_budget.is_satisfied(snapshot.ledger):
            self._allocate_storage(snapshot.ledger, self._storage.capacity)
            snapshot = self._measure_state()
        memory_budget.enforce(snapshot.ledger)
        memory_budget.check_exemplar_count(len(self.strategy.memory), self.task.classes)
        self._peak_ledger = max(snapshot.ledger, self._peak_ledger, key=memory_budget.rule.count_billed_bytes)
        return snapshot

    def _measure_state(self) -> Snapshot:
        """Store the strategy together with the scratch, optimizer state and gradients of the task."""
        attributes = vars(self.strategy)
        attributes.update(self._get_transient_state())
        try:
            with self._storage.expose_all_rows() if self._storage else nullcontext():
                return self.boundary.store(self.strategy)
        finally:
            for name in _TRANSIENT_ENTRIES:
                del attributes[name]
            self.strategy.task = self.task

    def _score_copy(self, snapshot: Snapshot, compute_accuracy: Callable[[Snapshot], float]) -> float:
        """End the task for a copy of the state in `snapshot` and score it, with no effect on the run."""
        with preserve_random_state(self.task.device), self.boundary.module_state.isolate_state():
            strategy = self.boundary.restore(snapshot)
            transient_state = {name: vars(strategy).pop(name) for name in _TRANSIENT_ENTRIES}
            keep_rows(strategy.memory, torch.arange(len(self.strategy.memory), device=self.task.device))
            strategy.task = task = self.make_task_copy(strategy)
            vars(task).update(transient_state[TASK_ATTRIBUTES_ENTRY])
            vars(task.scratch).update(transient_state[SCRATCH_ENTRY])
            with watch_hook(strategy, task):
                strategy.after_task(task)
            return compute_accuracy(self.close_task(strategy, task))

    def _get_transient_state(self) -> dict[str, Any]:
        task, holders = self.task, (self.strategy, self.task.scratch)
        modules = nn.ModuleList(find_instances(nn.Module, *holders))
        parameters = [*modules.parameters(), *find_instances(Tensor, *holders)]
        optimizer = task.trainer.optimizer
        return {
            SCRATCH_ENTRY: vars(task.scratch),
            OPTIMIZER_ENTRY: [
                value
                for value in flatten_containers(vars(optimizer).values() if optimizer else ())
                if isinstance(value, Tensor | np.ndarray) and not isinstance(value, nn.Parameter)
            ],
            GRADIENTS_ENTRY: [
                parameter.grad for parameter in parameters if parameter.is_leaf and parameter.grad is not None
            ],
            TASK_ATTRIBUTES_ENTRY: task.get_strategy_attributes(),
        }

    def _allocate_first_storage(self, max_capacity: int) -> PreallocatedStorage:
        """This follows the first `observe`, since an optimizer allocates its state in its first step."""
        self.memory_budget = set_exemplar_size(self.memory_budget, self.strategy, self.task, self.task.images)
        first_index = torch.zeros(1, dtype=torch.long, device=self.task.device)
        self._template = {name: values[:0].clone() for name, values in self._encode(first_index).items()}
        return self._allocate_storage(self._measure_state().ledger, max_capacity)

    def _allocate_storage(self, ledger: Ledger, max_capacity: int) -> PreallocatedStorage:
        self._storage = PreallocatedStorage(
            self.strategy.memory,
            capacity=self._get_capacity(ledger, max_capacity),
            policy=self.strategy.replacement_policy,
            template=self._template,
        )
        return self._storage

    def _get_capacity(self, ledger: Ledger, max_capacity: int) -> int:
        return self.memory_budget.get_exemplar_limit(
            ledger, minimum=self.task.classes, available=max_capacity
        )

    def _store_exemplars(self, storage: PreallocatedStorage, seen_count: int) -> None:
        storage.check_views(self.strategy.memory)
        if indices_by_slot := storage.choose_slots(self.task.labels, seen_count):
            slots, indices = torch.tensor(list(indices_by_slot.items()), device=self.task.device).T
            storage.write(slots, self.task.labels[indices], self._encode(indices))

    def _encode(self, indices: Tensor) -> Columns:
        images, fields = encode_checked_exemplars(self.strategy, self.task, indices)
        return fields if images is None else {"images": images} | fields


@contextmanager
def _show_batch(task: OnlineTask, images: Tensor, labels: Tensor) -> Iterator[None]:
    empty_tensors = task.images, task.labels
    task.images, task.labels = images, labels
    try:
        yield
    finally:
        task.images, task.labels = empty_tensors
