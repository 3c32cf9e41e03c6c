"""Resolving `match:STRATEGY` to the bytes that the strategy's real networks and its exemplars take."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from cilbench.budgets.forms import Budget, MatchedBudget
from cilbench.errors import InputError
from cilbench.planning.run_plan import RunPlan
from cilbench.planning.variants import StrategyConfig, make_strategy_config
from cilbench.suites.schema import Suite


@dataclass(frozen=True, kw_only=True)
class ResolvedBudget:
    """A budget of a suite, with any match replaced by its bytes."""

    limit: Budget | None
    """None for an unbudgeted strategy."""
    label: str = ""
    """The budget as it was typed."""
    backbones: dict[str, str] = field(default_factory=dict)
    """Pins by strategy, which keep a matched strategy on the backbone that it was measured with."""

    def pin_backbone(self, suite: Suite) -> Suite:
        """Return `suite` with `backbones` in place of its own pins for those strategies."""
        pins = {name: {1: backbone} for name, backbone in self.backbones.items()}
        return suite.model_copy(update={"pins": suite.pins | pins})


def resolve_matched_budget(
    suite: Suite,
    budget: MatchedBudget,
    label: str,
    plan_run: Callable[[StrategyConfig, ResolvedBudget], RunPlan],
) -> ResolvedBudget:
    """Return the final size of `budget.strategy` under its exemplar budget, with raw exemplars.

    Args:
        label: `budget` as it was typed.
        plan_run: Plans a strategy at a budget in `suite`.
    """
    config = make_strategy_config(suite, budget.strategy, role=f"strategy of the budget {label!r},")
    strategy_class = config.strategy_class
    if not strategy_class.budgeted:
        raise InputError(f"the budget {label!r} names {config.label}, which has no budget; match another")
    config = replace(config, encodings=config.encodings | {"exemplars": "raw", "quality": None})
    plan = plan_run(config, ResolvedBudget(limit=budget.exemplars))
    exemplar_count = budget.exemplars.get_limit(plan.group_count) if strategy_class.rehearses else 0
    # Strategies that share the matched strategy's pins, as memo shares der's, keep that backbone too.
    pinned_name = next((name for name in config.lineage if name in suite.pins), config.label)
    return ResolvedBudget(
        limit=plan.model_bytes + exemplar_count * plan.bytes_per_exemplar,
        label=label,
        backbones={} if config.backbone else dict.fromkeys((config.label, pinned_name), plan.spec.backbone),
    )
