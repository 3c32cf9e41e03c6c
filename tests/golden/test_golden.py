"""The results of built-in strategies and recipes change only together with their declared versions."""

import pkgutil
from importlib import import_module

import pytest

import cilbench.strategies
from cilbench.training.strategy import Strategy
from tests.golden.cases import CASES
from tests.golden.measurement import VERSION_FIELDS, find_changed_fields, measure_case, read_values

GOLDEN_VALUES = read_values()


@pytest.mark.parametrize("name", CASES)
def test_case_matches_golden_values(name, tmp_path):
    expected, actual = GOLDEN_VALUES[name], measure_case(CASES[name], tmp_path)
    command = f"`python -m tests.golden.update {name}`"

    changed = {
        field: (expected.get(field), actual.get(field)) for field in find_changed_fields(expected, actual)
    }
    assert not changed, (
        f"results changed; if intended, raise the strategy's or the recipe's version and run {command}"
    )
    for field in VERSION_FIELDS:
        assert actual[field] == expected[field], f"{field} changed; run {command}"


def test_golden_values_have_exactly_the_declared_cases():
    assert GOLDEN_VALUES.keys() == CASES.keys()


def test_every_built_in_strategy_has_a_case():
    module_infos = pkgutil.walk_packages(cilbench.strategies.__path__, "cilbench.strategies.")
    members = [member for info in module_infos for member in vars(import_module(info.name)).values()]
    classes = [member for member in members if isinstance(member, type) and Strategy in member.__mro__]
    names = {vars(strategy)["name"] for strategy in classes if "name" in vars(strategy)}
    assert names == {case.strategy for case in CASES.values()}


def test_growth_case_trains_a_grown_network():
    assert any(GOLDEN_VALUES["auto-growth"]["grew"][:-1])
