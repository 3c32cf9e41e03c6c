"""From a suite to run plans: each strategy at each budget, with its backbone, recipe and size."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

from cilbench.budgets.encodings import Encodings
from cilbench.budgets.forms import Budget, ExemplarBudget, MatchedBudget, get_sort_key
from cilbench.budgets.memory_budget import MemoryBudget
from cilbench.budgets.rules import RULES, convert_parameters_to_exemplars
from cilbench.engine.spec import RunSpec
from cilbench.errors import InputError
from cilbench.networks.backbones import count_parameters
from cilbench.planning.digests import check_backbone_settings
from cilbench.planning.dry_run_cache import DryRunCache
from cilbench.planning.matching import ResolvedBudget, resolve_matched_budget
from cilbench.planning.model_fraction import find_widest_backbone
from cilbench.planning.recipe import resolve_recipe
from cilbench.planning.run_plan import RunPlan, StateCheck, make_dry_run, make_run_plan
from cilbench.planning.scenarios import adapt_rule, check_scenario_support, count_stream_images
from cilbench.planning.storage import estimate_exemplar_bytes, resolve_model_fraction, resolve_storage
from cilbench.planning.variants import StrategyConfig, expand_strategy_configs, sample_candidates
from cilbench.records.schema import compute_digest
from cilbench.registry import discovery
from cilbench.suites.schema import Suite
from cilbench.suites.tasks import ClassOrder
from cilbench.training.context import ScenarioInfo


def make_plan(suite: Suite, check_state: StateCheck | None = None) -> list[RunPlan]:
    """Return a plan for each strategy and budget of `suite`: exemplar budgets, then ascending bytes.

    `check_state` is shown each strategy's state after the last task of its dry run.
    """
    configs = expand_strategy_configs(suite)
    check_scenario_support(suite, [config.strategy_class for config in configs])
    planner = _Planner(suite, check_state)
    budgets = planner.resolve_budgets()
    if suite.trials:
        plans = list(planner.plan_runs(sample_candidates(configs, suite.trials), budgets))
    else:
        plans = _remove_repeats(planner.plan_runs(configs, budgets))
    check_backbone_settings(suite, [plan.spec.backbone for plan in plans])
    return sorted(plans, key=lambda plan: get_sort_key(plan.spec.memory_budget.limit))


def _remove_repeats(plans: Iterator[RunPlan]) -> list[RunPlan]:
    """Keep one of the plans of a run, which two values of `model_fraction` may have in common."""
    distinct: dict[str, RunPlan] = {}
    for plan in plans:
        spec = plan.spec
        settings = spec.strategy_name, spec.variant, spec.options, spec.backbone, spec.encodings
        distinct.setdefault(compute_digest([settings, spec.memory_budget.limit]), plan)
    return list(distinct.values())


class _Planner:
    """Plans runs on the data of `suite`, and shares dry runs between them."""

    def __init__(self, suite: Suite, check_state: StateCheck | None) -> None:
        self.suite, shape = suite, suite.dataset_info.shape
        # Every class order is validated, and the first one is planned for.
        self.image_counts, *others = (
            _count_training_images(suite, seed, order) for seed, order in suite.replicates
        )
        sizes = list(map(len, self.image_counts))
        for other_sizes in (list(map(len, counts)) for counts in others):
            if other_sizes != sizes:
                raise InputError(
                    f"class_orders give tasks of {sizes} and of {other_sizes} classes; "
                    "expected orders of equal length"
                )
        self.scenario = ScenarioInfo(image_shape=shape, image_count=sum(map(sum, self.image_counts)))
        self.class_count = sizes[0] if suite.has_domains else sum(sizes)
        self.get_exemplar_bytes = cache(partial(estimate_exemplar_bytes, suite))
        self.dry_runs = DryRunCache(partial(make_dry_run, check_state=check_state))

    def resolve_budgets(self) -> list[ResolvedBudget]:
        """Return the suite's distinct budgets. A match replaces a size of the same bytes."""
        resolved = {}
        for budget in self.suite.budgets:
            label = self.suite.get_budget_label(budget)
            if isinstance(budget, MatchedBudget):
                matched = resolve_matched_budget(self.suite, budget, label, self.plan_run)
                resolved[matched.limit] = matched
            else:
                resolved[budget] = ResolvedBudget(limit=budget, label=label)
        return list(resolved.values())

    def plan_runs(self, configs: list[StrategyConfig], budgets: list[ResolvedBudget]) -> Iterator[RunPlan]:
        """Yield the plan of each of `configs` at each of `budgets`. An unbudgeted strategy has one."""
        for config in configs:
            for budget in budgets if config.strategy_class.budgeted else [ResolvedBudget(limit=None)]:
                yield self.plan_run(config, budget)

    def plan_run(self, config: StrategyConfig, budget: ResolvedBudget) -> RunPlan:
        """Return the plan of `config` at `budget`."""
        discovery.resolve(config.source)  # Installs the local imports of a user's file.
        suite, limit = budget.pin_backbone(self.suite), budget.limit
        limit_bytes = limit if isinstance(limit, int) else None
        backbone, encodings = resolve_storage(suite, config, limit_bytes, self.scenario, self.class_count)
        if isinstance(limit, ExemplarBudget) and encodings.exemplars != "raw":
            raise InputError(
                f'{config.label} has exemplars = "{encodings.exemplars}" at the budget {limit}, where a '
                'codec cannot add exemplars; set exemplars = "raw", or give the budget in bytes'
            )
        plan_backbone = partial(self._plan_backbone, config, limit, encodings)
        if limit_bytes and (fraction := resolve_model_fraction(suite, config)):
            backbone = find_widest_backbone(
                backbone,
                self.scenario.image_shape,
                max_bytes=fraction * limit_bytes,
                measure_bytes=lambda name: plan_backbone(name).model_bytes,
            )
            return replace(plan_backbone(backbone), budget_label=budget.label, model_fraction=fraction)
        return replace(plan_backbone(backbone), budget_label=budget.label)

    def _plan_backbone(
        self, config: StrategyConfig, limit: Budget | None, encodings: Encodings, backbone: str
    ) -> RunPlan:
        suite, strategy_class, dataset_info = self.suite, config.strategy_class, self.suite.dataset_info
        spec = RunSpec(
            source=config.source,
            strategy_name=strategy_class.name,
            options=config.options,
            variant=config.variant,
            backbone=backbone,
            encodings=encodings,
            recipe=resolve_recipe(
                suite, strategy_class, allows_flips=dataset_info.mirrorable, backbone=backbone
            ),
            memory_budget=MemoryBudget(
                limit_bytes=limit if isinstance(limit, int) else None,
                exemplar_budget=limit if isinstance(limit, ExemplarBudget) else None,
                rule=adapt_rule(RULES[suite.accounting], suite),
                image_and_label_bytes=self.get_exemplar_bytes(encodings),
            ),
            image_shape=dataset_info.shape,
            image_counts=self.image_counts,
            scenario_name=suite.scenario,
            input_size=suite.input_size,
        )
        dry_run = self.dry_runs.get_result(spec, strategy_class)
        parameter_count = count_parameters(backbone, dataset_info.shape, suite.input_size)
        in_images = convert_parameters_to_exemplars(parameter_count, dataset_info.image_bytes)
        return make_run_plan(spec, strategy_class, dry_run, in_images)


def _count_training_images(suite: Suite, seed: int, order: ClassOrder | None) -> list[list[int]]:
    """Return the number of training images of each class of each task."""
    tasks, counts = suite.get_task_classes(suite.dataset_info, seed, order), suite.dataset_info.counts
    held_out = suite.dataset_info.count_validation_images(suite.validation)
    too_small = [label for task in tasks for label in task if not 0 < held_out[label] < counts[label]]
    if suite.validation and too_small:
        raise InputError(
            f"classes {too_small} have too few distinct images for validation; leave them out of class_order"
        )
    return count_stream_images(
        suite, tasks, [[counts[label] - held_out[label] for label in task] for task in tasks]
    )
