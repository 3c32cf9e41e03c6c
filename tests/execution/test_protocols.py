"""Runs under exemplar budgets, at equivalent budgets, and over several class orders."""

import pytest

from cilbench.execution.equivalent_runs import EquivalentRuns
from cilbench.planning.jobs import make_jobs
from cilbench.planning.planner import make_plan
from cilbench.records import store
from cilbench.runtime.device import Hardware
from cilbench.suites.loader import load_suite


def get_results(row):
    return [(task["accuracy"], task["task_accuracies"], task["ledger"], task["logs"]) for task in row.tasks]


def get_copied(rows):
    return [tasks[-1]["trained_by_another_run"] for tasks in rows.tasks]


def test_an_exemplar_budget_limits_the_buffer_and_identifies_the_run(run, tmp_path):
    rows = run("icarl", tasks=[4, 3, 3], budget=["3/class", "30 exemplars"], out=tmp_path)
    assert [[task["exemplars"] for task in tasks] for tasks in rows.tasks] == [[30, 30, 30], [12, 21, 30]]
    assert sorted(record.budget_label for record in store.find(tmp_path)) == ["3/class", "30 exemplars"]
    assert run("icarl", tasks=[4, 3, 3], budget="3 per class", out=tmp_path).id[0] == rows.id[1]


@pytest.mark.parametrize(
    ("strategy", "settings", "expected"),
    [
        ("finetune", {"budget": ["5/class", "1MiB", "2MiB"]}, [False, True, True]),
        ("replay", {"budget": ["20 exemplars", "21 exemplars", "1MiB", "2MiB"]}, [False, False, False, True]),
        ("der", {"budget": ["40 exemplars", "match:der:40"], "accounting": "paper"}, [False, True]),
        # Strict accounting lets the early tasks fill the bytes that later networks need.
        ("der", {"budget": ["40 exemplars", "match:der:40"]}, [False, False]),
    ],
)
def test_a_run_that_is_identical_at_several_budgets_is_trained_once(run, strategy, settings, expected):
    rows = run(strategy, **settings)
    assert get_copied(rows) == expected and rows.id.is_unique
    if expected[-1]:
        alone = run(strategy, **settings | {"budget": settings["budget"][-1]})
        assert get_results(alone.iloc[0]) == get_results(rows.iloc[-1])


def test_a_later_command_copies_a_run_only_to_budgets_that_keep_the_same_exemplars(run, tmp_path):
    [first] = run(budget="1MiB", out=tmp_path).itertuples()
    size = first.tasks[-1]["bytes"]
    assert get_copied(run(budget=[size - 1, size], out=tmp_path)) == [False, True]


@pytest.mark.parametrize(("expression", "is_copied"), [("task.index", True), ("task.budget", False)])
def test_a_strategy_that_reads_its_budget_is_trained_at_each(run, strategy_file, expression, is_copied):
    path = strategy_file(f"def after_task(self, task):\n    task.decisions['value'] = {expression}")
    assert get_copied(run(path, budget="1MiB..2MiB")) == [False, is_copied]


def test_only_the_first_of_the_jobs_that_may_be_identical_excludes_the_others():
    suite = load_suite("quickstart", {"strategy": "finetune", "seeds": [0, 1]})
    first, second, third, other_seed, *_ = make_jobs(suite, make_plan(suite), Hardware.choose("cpu"))
    runs = EquivalentRuns([])
    with (
        runs.reserve(first) as may_first,
        runs.reserve(second) as may_second,
        runs.reserve(other_seed) as may_other,
    ):
        assert (may_first, may_second, may_other) == (True, False, True)
    with runs.reserve(second) as may_second, runs.reserve(third) as may_third:
        assert may_second and may_third


def test_each_class_order_gives_the_results_of_that_order_alone(run, tmp_path):
    orders = [0, [9, 8, 7, 6, 5, 4, 3, 2, 1, 0]]
    rows = run(class_orders=orders, out=tmp_path)
    assert rows.protocol_id.nunique() == 1
    for order, row in zip(orders, rows.itertuples(), strict=True):
        alone = run(class_order=order).iloc[0]
        assert (row.class_order, get_results(row)) == (alone.class_order, get_results(alone))
    assert run(class_orders=[*orders, 1], out=tmp_path).id[:2].tolist() == rows.id.tolist()


def test_trials_choose_a_model_fraction_on_the_first_class_order(run, tmp_path):
    grid = {"replay": {"model_fraction": [0.2, 0.6]}}
    rows = run(budget="64KiB", grid=grid, trials=2, class_orders=[3, 4], out=tmp_path)
    trials = store.find(tmp_path / "trials")
    assert sorted((trial.model_fraction, trial.pooled_order) for trial in trials) == [(0.2, 3), (0.6, 3)]
    best = max(trials, key=lambda trial: sum(task.accuracy for task in trial.tasks))
    assert rows.backbone.tolist() == [best.backbone] * 2


def test_the_command_line_takes_the_forms(cli):
    code, output, _ = cli(
        "plan quickstart --strategy replay --budget 5/class,match:der:500,1MiB --set tasks=B4-Inc3"
    )
    assert code == 0 and all(label in output for label in ("5/class", "match:der:500", "1MiB"))
    code, _, errors = cli("plan quickstart --budget match:der:1,500")
    assert code == 2 and "ambiguous" in errors
