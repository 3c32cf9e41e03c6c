"""The sizes of one run, from a dry run of its strategy and from its budget."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from typing import Any

from cilbench.budgets import image_codec
from cilbench.budgets.ledger import Ledger, get_fixed_entries, sum_bytes
from cilbench.budgets.memory_budget import DoesNotFitError
from cilbench.budgets.snapshot import Snapshot
from cilbench.engine.spec import RunSpec
from cilbench.planning.components import OwnComponentDetector
from cilbench.planning.dry_run import IMAGES_PER_CLASS, iterate_boundaries
from cilbench.runtime.device import Hardware
from cilbench.training.strategy import Strategy, has_capability, is_user_defined

StateCheck = Callable[[type[Strategy], Snapshot], None]


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    """The sizes that a dry run predicts for `spec`."""

    spec: RunSpec
    model_bytes: int
    """The billed state after the last task, without the replay buffer."""
    exemplars_by_task: list[int]
    bytes_per_exemplar: int
    group_count: int
    """The number of classes after the last task, where a class counts once in each domain."""
    required_bytes: int
    """The smallest budget that the run fits in."""
    backbone_in_images: int
    """How many raw images take as many bytes as one backbone."""
    infeasible_reason: str
    """Empty if the run fits."""
    is_estimated: bool
    own_components: list[str]
    """Those of "backbone", "classifier" and "optimizer" that a user's strategy replaces."""
    budget_label: str = ""
    """The budget as it was typed."""
    model_fraction: float | None = None
    """The fraction of the budget by which the backbone was chosen, if it was."""

    @property
    def exemplars(self) -> int:
        """The size of the replay buffer after the last task."""
        return self.exemplars_by_task[-1]

    def to_row(self) -> dict[str, Any]:
        """Return the row that `cilbench plan` shows."""
        spec = self.spec
        return {
            "strategy": spec.strategy_name,
            "budget": self.budget_label,
            "budget_bytes": spec.memory_budget.limit_bytes,
            "backbone": "own" if "backbone" in self.own_components else spec.backbone,
            "model_bytes": self.model_bytes,
            "exemplars": self.exemplars,
            "total_bytes": self.model_bytes + self.exemplars * self.bytes_per_exemplar,
            "needs_bytes": self.required_bytes,
            "backbone_in_images": self.backbone_in_images,
            "estimated": self.is_estimated,
            "fits": not self.infeasible_reason,
            "variant": spec.variant,
            "model_fraction": self.model_fraction,
            "options": spec.options,
            "codec": spec.encodings.codec,
            "weights": spec.encodings.weights,
        }


@dataclass(frozen=True, kw_only=True)
class DryRunResult:
    """What a dry run measures."""

    ledgers: list[Ledger]
    """The ledger after each task."""
    own_components: list[str]


def make_dry_run(spec: RunSpec, check_state: StateCheck | None) -> DryRunResult:
    """Take `spec` through its tasks on noise, and show the final state to `check_state`."""
    hardware, detector, ledgers = Hardware.choose("cpu", "fp32"), OwnComponentDetector(), []
    images_per_class = (
        max(map(max, spec.image_counts)) if _grows_with_image_count(spec, hardware) else IMAGES_PER_CLASS
    )
    for snapshot in iterate_boundaries(
        spec, hardware, images_per_class=images_per_class, callbacks=[detector]
    ):
        ledgers.append(snapshot.ledger)
    if check_state:
        check_state(spec.load_strategy_class(), snapshot)
    return DryRunResult(ledgers=ledgers, own_components=sorted(detector.components))


def _grows_with_image_count(spec: RunSpec, hardware: Hardware) -> bool:
    """Return whether a user's strategy keeps something for each image, outside the replay buffer.

    Its dry run then needs as many images as the real tasks have.
    """
    if not is_user_defined(spec.load_strategy_class()):
        return False

    def measure_fixed_bytes(images_per_class: int) -> int:
        with closing(iterate_boundaries(spec, hardware, images_per_class=images_per_class)) as snapshots:
            return sum(sum_bytes(get_fixed_entries(snapshot.ledger)) for snapshot in islice(snapshots, 2))

    return measure_fixed_bytes(IMAGES_PER_CLASS) != measure_fixed_bytes(IMAGES_PER_CLASS + 1)


def _count_min_exemplars(spec: RunSpec) -> Sequence[int]:
    """Return for each task the number of its exemplars that can never be dropped."""
    if spec.encodings.exemplars == "raw":
        return [len(counts) for counts in spec.image_counts]
    return [image_codec.count_min_images(counts, spec.image_shape) for counts in spec.image_counts]


def _count_eligible_images(spec: RunSpec) -> list[int]:
    """Return for each task the number of its images that a limit per class allows as exemplars."""
    budget = spec.memory_budget.exemplar_budget
    if budget and budget.per_class:
        return [sum(min(count, budget.count) for count in counts) for counts in spec.image_counts]
    return list(map(sum, spec.image_counts))


def make_run_plan(
    spec: RunSpec, strategy_class: type[Strategy], dry_run: DryRunResult, backbone_in_images: int
) -> RunPlan:
    """Return the plan of `spec`: the state in `dry_run`, and the exemplars that fit beside it."""
    rule, rehearses, ledgers = spec.memory_budget.rule, strategy_class.rehearses, dry_run.ledgers
    budgets = [spec.memory_budget.with_exemplars_of(ledger) for ledger in ledgers]
    minimums = [count * rehearses for count in accumulate(_count_min_exemplars(spec))]
    seen_counts = [count * rehearses for count in accumulate(_count_eligible_images(spec))]
    class_counts = list(accumulate(map(len, spec.image_counts)))
    tasks = range(len(ledgers))
    required_bytes = [budgets[task].get_required_bytes(ledgers[task], minimums[task]) for task in tasks]
    tightest = max(tasks, key=required_bytes.__getitem__)
    try:
        for task in (tightest, -1):  # The last task needs the most exemplars.
            budgets[task].get_exemplar_limit(ledgers[task], minimum=minimums[task], available=0)
    except DoesNotFitError as error:
        exemplars, infeasible_reason = [0], str(error)
    else:
        max_exemplars = budgets[-1].get_capacity(ledgers[-1]) if rule.constant_cap else None
        spec = replace(spec, memory_budget=replace(spec.memory_budget, max_exemplars=max_exemplars))
        exemplars, infeasible_reason = [], ""
        for task in tasks:
            exemplars.append(
                replace(budgets[task], max_exemplars=max_exemplars).get_exemplar_limit(
                    ledgers[task], minimum=0, available=seen_counts[task], class_count=class_counts[task]
                )
            )
    return RunPlan(
        spec=spec,
        model_bytes=rule.count_billed_bytes(get_fixed_entries(ledgers[-1])),
        exemplars_by_task=exemplars,
        bytes_per_exemplar=budgets[-1].bytes_per_exemplar,
        group_count=class_counts[-1],
        required_bytes=required_bytes[tightest],
        backbone_in_images=backbone_in_images,
        infeasible_reason=infeasible_reason,
        own_components=dry_run.own_components,
        is_estimated=has_capability(strategy_class, "sized_by_training")
        or (rehearses and spec.encodings.exemplars != "raw"),
    )
