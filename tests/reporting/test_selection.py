"""Filters, and the versions of a strategy's code."""

import pytest

import cilbench
from cilbench.budgets.units import MIB
from cilbench.records.versions import STRATEGY_VERSIONS
from cilbench.reporting.code_versions import CodeVersions
from tests.support.records import get_labels, make_json_report, make_record, render_report, write_records


@pytest.fixture
def records():
    budgeted = [
        make_record(strategy, budget_bytes=budget, variant=variant)
        for strategy, variant in (("icarl", ""), ("memo", ""), ("memo", "frozen"))
        for budget in (MIB, 7_998_016)
    ]
    return [*budgeted, make_record("joint", None)]


@pytest.mark.parametrize(
    ("strategies", "expected"),
    [(["icarl", "frozen"], ["frozen", "icarl"]), (["memo"], ["frozen", "memo"])],
)
def test_filtering_by_strategy_or_variant(records, strategies, expected):
    assert get_labels(records, strategies=strategies) == expected


@pytest.mark.parametrize("budget", [7_998_016, "7.63MiB", "7.6MiB", "cifar100"])
def test_filtering_by_an_exact_or_rounded_budget(records, budget):
    runs = make_json_report(records, budgets=[budget])["runs"]
    assert [run["budget_bytes"] for run in runs] == [7_998_016] * 3 + [None]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategies": ["icar"]}, "unknown strategy 'icar'. Did you mean 'icarl'"),
        ({"budgets": ["3MiB"]}, r"budget is 3MiB; expected a recorded one: 1048576 \(1.00 MiB\), 7998016"),
        ({"budgets": ["3Mo"]}, "unknown unit"),
        ({"spread": "sem"}, "unknown spread 'sem'"),
    ],
)
def test_a_filter_that_matches_nothing_is_an_error(records, options, message):
    with pytest.raises(cilbench.InputError, match=message):
        render_report(records, **options)


def test_several_directories_make_one_table_and_a_copy_counts_once(tmp_path):
    first = write_records(tmp_path / "first", [make_record(), make_record("icarl")])
    second = write_records(tmp_path / "second", [make_record(), make_record(seed=1)])
    [section] = cilbench.report(first, second).sections
    assert {group.label: len(group.records) for group in section.comparison.groups} == {
        "icarl": 1,
        "replay": 2,
    }


@pytest.fixture
def edited_records():
    """A strategy and its ablation, after which the file was edited and the strategy alone was rerun."""
    ablation = {"variant": "ablated", "options": {"distill": False}}
    return [
        make_record("mine", 1, [50] * 3, code="aaaaaa", day=1),
        make_record("mine", 1, [40] * 3, code="aaaaaa", day=1, **ablation),
        make_record("mine", 1, [60] * 3, code="bbbbbb", day=2),
    ]


def test_the_latest_code_is_shown_and_the_older_is_mentioned(edited_records):
    summary = make_json_report(edited_records)["summary"]
    assert [row["average_accuracy"] for row in summary if row["strategy"] == "mine"] == [60]
    assert "mine also has 1 run(s) of 1 older version(s)" in render_report(edited_records)
    assert get_labels(edited_records, all_versions=True) == ["ablated (outdated)", "mine", "mine (outdated)"]


def test_an_ablation_of_older_code_is_marked_as_outdated(edited_records, tmp_path):
    summary = make_json_report(edited_records)["summary"]
    assert [(row["strategy"], row["outdated"]) for row in summary] == [
        ("ablated (outdated)", True),
        ("mine", False),
    ]
    _, ablation_table = render_report(edited_records, "latex").split("Ablation of")
    assert "ablated (outdated)" in ablation_table
    frame = cilbench.load(write_records(tmp_path, edited_records))
    assert frame.sort_values("average_accuracy").outdated.tolist() == [True, True, False]


def test_a_filter_does_not_make_old_code_the_latest(edited_records):
    assert get_labels(edited_records, strategies=["ablated"]) == ["ablated (outdated)"]


def test_code_that_has_just_run_is_the_latest(edited_records):
    versions = CodeVersions(edited_records, current_records=edited_records[:1])
    assert list(map(versions.is_outdated, edited_records)) == [False, False, True]


def test_versions_without_start_times_are_all_shown():
    records = [make_record("mine", code=code) for code in ("aaaaaa", "bbbbbb")]
    assert get_labels(records) == ["mine (code aaaaaa)", "mine (code bbbbbb)"]


def test_the_installed_version_of_a_builtin_is_the_latest_whenever_it_ran():
    old, current = make_record("der", day=2, strategy_version="der@0"), make_record("der", day=1)
    assert [run["id"] for run in make_json_report([old, current])["runs"]] == [current.id]
    assert "The code has changed since these ran: der." in render_report([old])


def test_a_mixin_does_not_outdate_the_plain_strategy():
    plain = make_record("der", day=1)
    version = f"{plain.strategy_version}+exits@{STRATEGY_VERSIONS['exits']}"
    with_exits = make_record("der", day=2, options={"exits": "plain"}, strategy_version=version)
    assert get_labels([plain, with_exits]) == ["der", 'der (exits="plain")']
