"""The configurations that a suite compares: its strategies, their labeled variants, and grids of either."""

import math
import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, fields
from itertools import product
from typing import Any, NamedTuple

from cilbench import extensions
from cilbench.budgets.encodings import Encodings
from cilbench.errors import InputError, make_unknown_name_error
from cilbench.networks.backbones import check_name
from cilbench.records.schema import compute_digest
from cilbench.registry import discovery
from cilbench.registry.options import configure_strategy_class, get_declared_options, validate_options
from cilbench.suites.schema import MAX_RUNS, Suite
from cilbench.training.strategy import Strategy


@dataclass(frozen=True, kw_only=True)
class StrategyConfig:
    """A strategy with one choice of options."""

    source: discovery.Origin
    strategy_class: type[Strategy]
    options: dict[str, Any]
    variant: str
    """The variant's label, or empty for the strategy under its own name."""
    backbone: str | None
    """Overrides the suite's backbone and pins."""
    encodings: dict[str, Any]
    """Overrides these of the suite's encoding keys."""
    model_fraction: float | None = None
    """Overrides the suite's `model_fraction` and pins."""

    @property
    def label(self) -> str:
        """The variant's label, or else the strategy's name."""
        return self.variant or self.strategy_class.name

    @property
    def lineage(self) -> list[str]:
        """The label, then the names of the strategy and its base classes, whose pins it inherits."""
        return [self.label, *(vars(base).get("name", "") for base in self.strategy_class.__mro__)]


class _LoadedStrategy(NamedTuple):
    strategy_class: type[Strategy]
    source: discovery.Origin


def expand_strategy_configs(suite: Suite) -> list[StrategyConfig]:
    """Validate the strategies, options and backbones of `suite`, and return its distinct configurations."""
    resolver = _NameResolver(suite)
    fraction_names = [name for name in suite.model_fraction if name != "*"]
    for name in (*suite.pins, *fraction_names, *suite.options, *suite.grid, *suite.display_names):
        loaded = resolver.resolve(name)
        discovery.resolve(loaded.source)  # Installs the local imports of a user's file.
        validate_options(loaded.strategy_class, suite.options.get(name, {}))
    pinned_backbones = (name for pins in suite.pins.values() for name in pins.values())
    for backbone in (suite.backbone, *pinned_backbones, *suite.pretrained.keys() - {"*"}):
        check_name(backbone)
    labels = [*resolver.selected, *(label for label in suite.variants if label in suite.strategies)]
    config_count = sum(math.prod(map(len, suite.grid.get(label, {}).values())) for label in labels)
    if (run_count := config_count * len(suite.budgets) * len(suite.replicates)) > MAX_RUNS:
        raise InputError(
            f"the grids make {run_count:,} runs; the limit is {MAX_RUNS:,}, so make them smaller"
        )
    configs = (
        config
        for label in labels
        for config in _expand_grid(suite, label, resolver.resolve(label), suite.grid.get(label, {}))
    )
    return list({_compute_config_key(config): config for config in configs}.values())


def make_strategy_config(suite: Suite, label: str, *, role: str) -> StrategyConfig:
    """Return the strategy or variant `label` with its options in `suite`, and without its grid.

    It need not be one of the suite's `strategies`. `role` describes `label` in the error if it is unknown.
    """
    [config] = _expand_grid(suite, label, _NameResolver(suite).resolve(label, role), grid={})
    return config


def sample_candidates(configs: list[StrategyConfig], trial_count: int) -> list[StrategyConfig]:
    """Return `trial_count` of each strategy's `configs`, the same ones at every call."""
    by_strategy = defaultdict(list)
    for config in configs:
        by_strategy[config.strategy_class.name].append(config)
    sampled = []
    for name, candidates in by_strategy.items():
        if len(candidates) < trial_count and candidates[0].strategy_class.budgeted:
            raise InputError(
                f"trials is {trial_count}, but {name} has {len(candidates)} candidate(s), so it would be "
                f"tuned less. Lower trials, or add to grid.{name}, which may list backbones too"
            )
        sampled += random.Random(0).sample(candidates, min(trial_count, len(candidates)))
    return sampled


def _compute_config_key(config: StrategyConfig) -> str:
    storage = config.backbone, config.model_fraction, config.encodings
    return compute_digest([config.strategy_class.name, config.variant, config.options, storage])


def _load_strategies(sources: list[str | type]) -> dict[str, _LoadedStrategy]:
    loaded: dict[str, _LoadedStrategy] = {}
    for source in map(discovery.snapshot_source, sources):
        for strategy_class in discovery.resolve(source):
            first = loaded.setdefault(strategy_class.name, _LoadedStrategy(strategy_class, source))
            if first.strategy_class is not strategy_class:
                raise InputError(f"two strategies are named {strategy_class.name!r}; give each its own name")
    return loaded


class _NameResolver:
    """Resolves the names in a suite's tables, which may be strategies of its file that were not selected."""

    def __init__(self, suite: Suite) -> None:
        self.suite = suite
        self.selected = _load_strategies([entry for entry in suite.strategies if entry not in suite.variants])
        self.installed = [
            *discovery.get_builtin_strategies(),
            *extensions.get_entry_point_names("strategies"),
        ]
        for label, variant in suite.variants.items():
            discovery.check_label(label)
            if label in self.installed or label in self.selected:
                raise InputError(f"the variant {label!r} has a strategy's name; give it its own")
            if not isinstance(variant.get("strategy"), str | type):
                raise InputError(f'the variant {label!r} needs a strategy, as in strategy = "memo"')

    def resolve(
        self, name: str, role: str = "strategy in pins, options, grid, model_fraction or display_names"
    ) -> _LoadedStrategy:
        suite = self.suite
        source = suite.variants[name]["strategy"] if name in suite.variants else name
        if source in self.selected:
            return self.selected[source]
        if source in self.installed or not isinstance(source, str) or source.endswith(".py"):
            first, *others = _load_strategies([source]).values()
            if others:
                raise InputError(f"{source} has several strategies; list it in strategies, and name one here")
            return first
        listed = _load_strategies([entry for entry in suite.listed_strategies if entry not in suite.variants])
        if source not in listed:
            role = role if source == name else f"strategy of the variant {name!r},"
            raise make_unknown_name_error(role, source, [*self.installed, *self.selected, *listed])
        return listed[source]


def _expand_grid(
    suite: Suite, label: str, loaded: _LoadedStrategy, grid: dict[str, list[Any]]
) -> Iterator[StrategyConfig]:
    strategy_class = loaded.strategy_class
    discovery.resolve(loaded.source)
    variant_settings = {
        key: value for key, value in suite.variants.get(label, {}).items() if key != "strategy"
    }
    inherited_options = suite.options.get(strategy_class.name, {}) | suite.options.get(label, {})
    declared_options = get_declared_options(strategy_class)
    encoding_keys = {field.name for field in fields(Encodings)} - declared_options.keys()
    for values in product(*grid.values()):
        settings = variant_settings | dict(zip(grid, values, strict=True))
        if (backbone := settings.pop("backbone", None)) is not None:
            check_name(backbone := str(backbone))
        fraction = None if "model_fraction" in declared_options else settings.pop("model_fraction", None)
        if fraction is not None and not (type(fraction) in (int, float) and 0 < fraction <= 1):
            raise InputError(f"model_fraction of {label} is {fraction!r}; expected a number above 0, up to 1")
        encodings = {key: settings.pop(key) for key in sorted(encoding_keys & settings.keys())}
        options = validate_options(strategy_class, inherited_options | settings)
        yield StrategyConfig(
            source=loaded.source,
            strategy_class=configure_strategy_class(strategy_class, options),
            options=options,
            variant="" if label == strategy_class.name else label,
            backbone=backbone,
            encodings=encodings,
            model_fraction=fraction,
        )
