"""Searching for a width and filter groups under a budget (Ioannou et al., 2016), on the first task alone."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, cast

import numpy as np
import pandas as pd

from cilbench.errors import InputError
from cilbench.execution.scheduler import ExecutionOptions, execute
from cilbench.networks.backbones import make_backbone
from cilbench.networks.groups import find_groupable_layers
from cilbench.planning.planner import RunPlan, make_plan
from cilbench.reporting.summary import compute_metrics, format_outcome
from cilbench.suites.schema import VALIDATION_FRACTION, Suite

WIDTHS = (2, 4, 8, 16, 24, 32, 40, 48, 64)
MAX_GROUP_DOUBLINGS = 3  # Up to 8 groups.
MAX_TRIALS = 10_000
PROXY_TASK_COUNT = 2

Objective = Callable[[int, Sequence[int]], float]
"""Maps a width and each layer's group count to the value to maximize."""


def search(suite: Suite, trials: int, execution_options: ExecutionOptions) -> pd.DataFrame:
    """Return a row for each of `trials` trials of Bayesian search, random search and plain narrowing.

    `suite` has one strategy and one budget, and `execution_options` apply to each trial's run.
    """
    if not 0 < trials <= MAX_TRIALS:
        raise InputError(f"trials is {trials}; it must be from 1 to {MAX_TRIALS:,}")
    _check_suite(suite)
    _import_optuna()
    stream = _ProxyStream(suite, execution_options)
    layer_count = len(find_groupable_layers(make_backbone("small2", suite.dataset_info.shape).blocks))
    widths = [
        width
        for width in WIDTHS
        if stream.fits(stream.format_name(width, [2**MAX_GROUP_DOUBLINGS] * layer_count))
    ]
    if not widths:
        raise InputError("the budget is too small for every backbone in the search; raise it")
    rows: list[dict[str, Any]] = []
    for method in ("bayesian", "random", "narrowing"):

        def evaluate_backbone(width: int, groups: Sequence[int], method: str = method) -> float:
            rows.append({"method": method} | stream.run_trial(stream.format_name(width, groups)))
            return rows[-1]["average_accuracy"] or 0.0

        if method == "narrowing":
            for width in [width for width in widths if stream.fits(f"small{width}")][-trials:]:
                evaluate_backbone(width, [1] * layer_count)
        else:
            maximize_objective(evaluate_backbone, widths, layer_count, trials, method, suite.seeds[0])
    return pd.DataFrame(rows)


def maximize_objective(
    objective: Objective, widths: Sequence[int], layer_count: int, trials: int, method: str, seed: int
) -> float:
    """Return the maximum of `objective` in `trials` trials over `widths` and `layer_count` group counts.

    `method` is `bayesian`, a tree-structured Parzen estimator, or `random`. Either is seeded with `seed`.
    """
    optuna = _import_optuna()
    bayesian = optuna.samplers.TPESampler(n_startup_trials=min(max(trials // 3, 2), 10), seed=seed)
    sampler = bayesian if method == "bayesian" else optuna.samplers.RandomSampler(seed)

    def evaluate_trial(trial: Any) -> float:
        groups = [
            2 ** trial.suggest_int(f"doublings {layer}", 0, MAX_GROUP_DOUBLINGS)
            for layer in range(layer_count)
        ]
        return objective(widths[trial.suggest_int("width", 0, len(widths) - 1)], groups)

    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.optimize(evaluate_trial, trials)
    return study.best_value


def _check_suite(suite: Suite) -> None:
    if suite.scenario != "class-incremental" or suite.imbalance_ratio > 1:
        raise InputError(
            f'scenario is "{suite.scenario}" and imbalance_ratio is {suite.imbalance_ratio:g}; search trains '
            'on the first task alone, so it expects "class-incremental" and 1. Compare backbones with a grid '
            "and validation = true"
        )


def _import_optuna() -> Any:
    try:
        import optuna
    except ImportError as error:
        raise InputError("search needs Optuna: pip install optuna") from error
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    return optuna


class _ProxyStream:
    """The first task's classes as a stream, with as many exemplars per class as the whole stream ends with.

    The bytes that a smaller backbone saves thus add the right number of exemplars.
    """

    def __init__(self, suite: Suite, execution_options: ExecutionOptions) -> None:
        tasks = suite.get_task_classes(suite.dataset_info, *suite.replicates[0])
        if len(first := tasks[0]) < PROXY_TASK_COUNT:
            raise InputError(
                f"the first task has {len(first)} class; search splits it in two, so it expects 2 or more"
            )
        self.suite = suite.model_copy(update={"pins": {}, "trials": None, "seeds": suite.seeds[:1]})
        sizes = [len(part) for part in np.array_split(range(len(first)), PROXY_TASK_COUNT)]
        changes = {
            "class_order": first,
            "class_orders": None,
            "tasks": sizes,
            "validation": suite.validation or VALIDATION_FRACTION,
        }
        self.proxy_suite, self.execution_options = self.suite.model_copy(update=changes), execution_options
        self.class_fraction = len(first) / sum(map(len, tasks))
        self.plan, self.run_trial = cache(self._plan), cache(self._run_trial)

    def format_name(self, width: int, groups: Sequence[int]) -> str:
        """Return the backbone's name, with each of `groups` lowered to a divisor of its layer's channels."""
        layers = find_groupable_layers(make_backbone(f"small{width}", self.suite.dataset_info.shape).blocks)
        counts = [
            math.gcd(count, layer.conv.in_channels) for count, layer in zip(groups, layers, strict=True)
        ]
        return f"small{width}" + f"-g{'.'.join(map(str, counts))}" * (max(counts) > 1)

    def _plan(self, backbone: str) -> RunPlan:
        run_plan, *others = make_plan(self.suite.model_copy(update={"backbone": backbone}))
        if others or run_plan.spec.backbone != backbone:
            raise InputError(
                "search takes one --budget, and one --strategy with no grid or backbone of its own"
            )
        if not (run_plan.spec.memory_budget.limit_bytes and run_plan.spec.load_strategy_class().rehearses):
            raise InputError(
                f"search trades weights for exemplars, which {run_plan.spec.strategy_name} does not"
            )
        return run_plan

    def fits(self, backbone: str) -> bool:
        return not self.plan(backbone).infeasible_reason

    def _run_trial(self, backbone: str) -> dict[str, Any]:
        run_plan, accuracy = self.plan(backbone), None
        if not run_plan.infeasible_reason:
            proxy_suite = self.proxy_suite.model_copy(update={"backbone": backbone})
            [proxy_plan] = make_plan(proxy_suite)
            exemplar_bytes = math.ceil(
                self.class_fraction * (cast(int, self.suite.budgets[0]) - run_plan.model_bytes)
            )
            budget = max(proxy_plan.model_bytes + exemplar_bytes, proxy_plan.required_bytes)
            [record] = execute(proxy_suite.model_copy(update={"budgets": [budget]}), self.execution_options)
            if record.status == "failed":
                raise InputError(f"the trial of {backbone} {format_outcome(record)}")
            accuracy = compute_metrics(record)["average_accuracy"]
        return {
            "backbone": backbone,
            "model_bytes": run_plan.model_bytes,
            "exemplars": run_plan.exemplars,
            "average_accuracy": accuracy,
            # The paper's objective. It favors tiny, inaccurate models, so it selects nothing here.
            "accuracy_per_model_mib": accuracy and accuracy / run_plan.model_bytes * 2**20,
        }
