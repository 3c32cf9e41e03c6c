"""Hyperparameter tuning: equally many validation runs for every strategy, and one choice for each budget."""

from collections.abc import Sequence
from dataclasses import replace

from cilbench.planning.run_plan import RunPlan
from cilbench.records.schema import Record
from cilbench.reporting.summary import compute_metrics, group_by
from cilbench.suites.schema import VALIDATION_FRACTION, Suite


def make_trial_suite(suite: Suite) -> Suite:
    """Return a copy of `suite` that is scored on a validation split, with its first replicate only."""
    changes = {
        "validation": suite.validation or VALIDATION_FRACTION,
        "seeds": suite.seeds[:1],
        "class_orders": suite.class_orders and suite.class_orders[:1],
    }
    return suite.model_copy(update=changes)


def has_failed_trials(trials: Sequence[Record], *, allows_divergence: bool) -> bool:
    """Return whether any of `trials` failed, so that the best configuration is unknown.

    With `allows_divergence`, a trial with a non-finite loss counts as the worst result, not as a failure.
    """
    return any(
        trial.status == "failed" and not (allows_divergence and trial.error_type == "FloatingPointError")
        for trial in trials
    )


def select_best_configs(plans: Sequence[RunPlan], trials: Sequence[Record]) -> list[RunPlan]:
    """Return the plan with the best average accuracy for each strategy and budget.

    `trials` has the validation run of each of `plans`, in the same order.
    """
    candidates = group_by(
        zip(plans, trials, strict=True),
        lambda pair: (pair[0].spec.strategy_name, pair[0].spec.memory_budget.limit),
    )
    best_plans = []
    for pairs in candidates.values():
        plan, _ = max(pairs, key=lambda pair: compute_metrics(pair[1])["average_accuracy"] or -1)
        spec = replace(plan.spec, variant=f"{plan.spec.strategy_name}, tuned", trials=len(pairs))
        best_plans.append(replace(plan, spec=spec))
    return best_plans
