"""Recording whether a run's tasks so far would be the same in a longer stream."""

from dataclasses import fields
from typing import Any

from cilbench.budgets.snapshot import Snapshot
from cilbench.engine.spec import RunSpec
from cilbench.records.schema import compute_digest
from cilbench.training.context import ScenarioInfo

_LENGTH_INDEPENDENT_ATTRIBUTES = frozenset({"name", "image_shape", "was_length_read", "__class__"})


class MonitoredScenarioInfo(ScenarioInfo):
    """A copy of `scenario` that notes any read of an attribute that depends on the stream's length."""

    was_length_read = False

    def __init__(self, scenario: ScenarioInfo) -> None:
        super().__init__(**{field.name: getattr(scenario, field.name) for field in fields(scenario)})

    def __getattribute__(self, name: str) -> Any:
        if name not in _LENGTH_INDEPENDENT_ATTRIBUTES:
            object.__setattr__(self, "was_length_read", True)
        return super().__getattribute__(name)


def compute_continuation_key(spec: RunSpec, task_count: int, snapshot: Snapshot) -> str:
    """Return a digest of what a record's identity omits about the first `task_count` tasks of `spec`.

    That is the limits that a plan derives from the whole stream, and the layout of the tensors in `snapshot`,
    the state after those tasks. A saved model restores neither views nor unusual strides.
    """
    budget = spec.memory_budget
    block_sizes = sorted(block.nbytes for block in snapshot.blocks)
    return compute_digest(
        [
            spec.image_counts[:task_count],
            budget.max_exemplars,
            budget.image_and_label_bytes,
            block_sizes,
            sorted(repr(constant) for constant in snapshot.constants if not _is_empty_layout(constant)),
        ]
    )


def _is_empty_layout(constant: object) -> bool:
    """Return whether `constant` has a shape with no elements, whose strides are arbitrary."""
    return isinstance(constant, tuple) and any(isinstance(part, tuple) and 0 in part for part in constant)
