"""Grids repeat a dry run only for options that it reads."""

import pytest

import cilbench
from cilbench.planning import planner
from tests.support.settings import TINY


@pytest.fixture
def dry_runs(monkeypatch):
    specs, make_dry_run = [], planner.make_dry_run
    monkeypatch.setattr(
        planner,
        "make_dry_run",
        lambda spec, check_state: specs.append(spec) or make_dry_run(spec, check_state),
    )
    return specs


def get_sizes(strategy, **settings):
    plan = cilbench.plan("quickstart", strategy=strategy, **TINY | settings)
    return list(zip(plan.model_bytes, plan.exemplars, strict=True))


def test_a_grid_of_1000_loss_weights_needs_one_dry_run(dry_runs):
    grid = {
        "strength": [10.0 + index for index in range(40)],
        "temperature": [3.0 + index for index in range(25)],
    }
    assert len(get_sizes("lwf", grid={"lwf": grid})) == 1000 and len(dry_runs) == 1


@pytest.mark.parametrize(
    ("strategy", "option", "values"),
    [("der-pruned", "keep", [0.3, 0.9]), ("memo", "split", [1, 2])],
)
def test_a_grid_has_the_sizes_of_its_points_planned_alone(strategy, option, values):
    expected = [
        get_sizes(strategy, options={strategy: {option: value}}, budget="1MiB")[0] for value in values
    ]
    assert get_sizes(strategy, grid={strategy: {option: values}}, budget="1MiB") == expected
    assert len(set(expected)) > 1
