"""Reusing a dry run for the other points of a grid."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from cilbench.engine.spec import RunSpec
from cilbench.training.strategy import Strategy, has_capability, is_user_defined


class DryRunCache[Result]:
    """Calls `make_dry_run` only for a spec whose dry run could differ from every earlier one's.

    A dry run is deterministic, so it cannot depend on an option that it never reads, such as the weight of
    a loss that it skips. Only floats are treated so, since any two take the same bytes; and only in built-in
    strategies, which read their options as attributes.
    """

    def __init__(self, make_dry_run: Callable[[RunSpec], Result]) -> None:
        self._make_dry_run = make_dry_run
        self._entries: defaultdict[tuple[Any, ...], list[tuple[dict[str, float], Result]]] = defaultdict(list)

    def get_result(self, spec: RunSpec, strategy_class: type[Strategy]) -> Result:
        """Return the result of a dry run of `spec`, whose strategy is `strategy_class`."""
        is_built_in = not is_user_defined(strategy_class)
        floats = {name: value for name, value in spec.options.items() if is_built_in and type(value) is float}
        fixed_options = repr(spec.options | dict.fromkeys(floats, float))
        budget = spec.memory_budget if has_capability(strategy_class, "size_depends_on_budget") else None
        settings = spec.scenario_name, spec.backbone, spec.encodings, fixed_options, repr(budget)
        entries = self._entries[strategy_class, settings]
        for read_floats, result in entries:
            if read_floats.items() <= floats.items():
                return result
        with _track_attribute_reads(strategy_class, is_enabled=bool(floats)) as read_names:
            result = self._make_dry_run(spec)
        entries.append(({name: floats[name] for name in floats.keys() & read_names}, result))
        return result


@contextmanager
def _track_attribute_reads(strategy_class: Any, *, is_enabled: bool) -> Iterator[set[str]]:
    names: set[str] = set()

    def get_attribute(strategy: Strategy, name: str) -> Any:
        names.add(name)
        return object.__getattribute__(strategy, name)

    if is_enabled:
        strategy_class.__getattribute__ = get_attribute
    try:
        yield names
    finally:
        if is_enabled:
            del strategy_class.__getattribute__
