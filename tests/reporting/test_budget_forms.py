"""Reports on exemplar budgets, matched budgets, typed labels and pooled class orders."""

import re

import pytest
import scipy.stats

import cilbench
from cilbench.budgets.forms import ExemplarBudget
from cilbench.budgets.units import MIB
from cilbench.reporting.plots import Plots
from cilbench.reporting.report import OUTPUT_FORMATS
from cilbench.reporting.run_listing import get_code_states, make_run_table
from cilbench.reporting.run_summary import render_run_summary
from tests.support.records import make_json_report, make_protocol, make_record, make_report, render_report

TOTAL, PER_CLASS = ExemplarBudget(count=2000), ExemplarBudget(count=20, per_class=True)


def make_counted_record(strategy, budget, accuracy, stored_mib):
    record = make_record(strategy, None, [accuracy] * 3, exemplar_budget=budget, budget_label=str(budget))
    record.tasks[-1].bytes = stored_mib * MIB
    return record


@pytest.fixture
def records():
    return [
        make_counted_record("replay", TOTAL, 50, 7),
        make_counted_record("der", TOTAL, 70, 24),
        make_counted_record("replay", PER_CLASS, 45, 6),
        make_counted_record("der", PER_CLASS, 65, 23),
        make_record("replay", 24, [72] * 3, budget_label="match:der"),
        make_record("der", 24, [70] * 3, budget_label="match:der"),
        make_record("joint", None, [90] * 3),
    ]


def test_exemplar_budgets_get_their_own_table_with_real_bytes(records):
    _, usual, aligned = re.split("^## ", render_report(records, "markdown"), flags=re.MULTILINE)
    assert "not equal in storage" in usual and "not equal" not in aligned and ", equal bytes" in aligned
    assert "| 2000 exemplars Stored | 20/class Avg |" in usual and "AUC" not in usual
    assert "| DER | **70.00** | **70.00** | 24.00 MiB | **65.00** | **65.00** | 23.00 MiB |" in usual
    assert "| match:der (24.00 MiB) Avg |" in aligned and "| Replay | **72.00** |" in aligned
    assert "Joint, unbudgeted" in usual and "Joint, unbudgeted" in aligned


def test_exports_tell_an_exemplar_budget_from_no_budget(records):
    content = make_json_report(records)
    assert len(content["runs"]) == len(content["summary"]) == len(records)
    assert content["auc"] == content["crossovers"] == []
    assert {(row["budget"], row["budget_bytes"], row["ranked"]) for row in content["summary"]} == {
        ("2000 exemplars", None, True),
        ("20/class", None, True),
        ("match:der (24.00 MiB)", 24 * MIB, True),
        ("unbudgeted", None, False),
    }
    assert {row["budget"]: row["difference"] for row in content["differences"]} == {
        "2000 exemplars": 20,
        "20/class": 20,
        "match:der (24.00 MiB)": 2,
    }


@pytest.mark.parametrize("output_format", OUTPUT_FORMATS)
def test_every_format_names_both_kinds_of_budget(records, output_format):
    text = render_report(records, output_format, verbose=True)
    assert "20/class" in text and "match:der" in text
    assert ('"equal_storage":false' if output_format == "json" else "not equal in storage") in text


def test_the_summary_of_a_run_has_both_tables_in_full(records):
    for name in ("icarl", "memo"):
        records += [make_counted_record(name, TOTAL, 60, 9), make_record(name, 24, budget_label="match:der")]
    text = render_run_summary(make_report(records).sections, ["Plot", "Plot", "Next"], width=100)
    assert "2000 exemplars" in text and "match:der" in text and "the report has" not in text


def test_the_plot_of_exemplar_budgets_is_against_stored_bytes(records, tmp_path):
    report = make_report(records)
    axes = Plots(report.sections[0], width="page").make_figure("accuracy-vs-bytes").axes[0]
    assert list(axes.lines[0].get_xdata()) == [24 * MIB, 23 * MIB] and "not equal" in axes.get_xlabel()
    assert len(set(report.save_plots(tmp_path, "svg", budget="20/class", only_main=True).paths)) == 2


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2000 exemplars", {"2000 exemplars"}),
        ("20 per class", {"20/class"}),
        ("match:der:2000", {"match:der (24.00 MiB)"}),
        ("6MiB..48MiB", {"match:der (24.00 MiB)"}),
    ],
)
def test_filtering_by_each_form(records, text, expected):
    summary = make_json_report(records, budgets=[text])["summary"]
    assert {row["budget"] for row in summary} == expected | {"unbudgeted"}


@pytest.mark.parametrize("text", ["500 exemplars", "match:memo", "1MiB..4MiB"])
def test_a_form_that_matches_no_run_lists_the_recorded_budgets(records, text):
    with pytest.raises(cilbench.InputError, match=r"2000 exemplars, 20/class, 25165824 \(match:der"):
        make_report(records, budgets=[text])


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["1MiB", "1048577"], ["1MiB", "1048577 (1.00 MiB)"]),
        (["", ""], ["1,048,576 B", "1,048,577 B"]),
        (["match:der", "match:der"], ["match:der (1,048,576 B)", "match:der (1,048,577 B)"]),
    ],
)
def test_a_budget_is_shown_as_typed_and_two_never_share_a_label(labels, expected):
    records = [make_record(budget_bytes=MIB + index, budget_label=text) for index, text in enumerate(labels)]
    assert [row["budget"] for row in make_json_report(records)["summary"]] == expected
    assert [row[-4] for row in make_run_table(records, get_code_states(records)).rows] == expected
    _, accuracy_table = render_report(records).split("Accuracy (%)")
    assert all(label in accuracy_table for label in expected)


def test_a_document_shows_a_byte_count_as_a_size():
    records = [make_record(budget_bytes=7998016, budget_label="7998016")]
    assert "| 7.63 MiB Avg |" in render_report(records, "markdown")
    assert "7998016 (7.63 MiB)" in render_report(records)


def test_one_budget_in_two_spellings_is_one_column_with_the_latest():
    records = [make_record("der", day=2, budget_label="1024KiB"), make_record(day=1, budget_label="1MiB")]
    assert {row["budget"] for row in make_json_report(records)["summary"]} == {"1024KiB"}


def test_a_run_that_was_trained_once_is_shown_at_each_budget():
    original, copy = make_record("lwf", 1), make_record("lwf", 2)
    for task in copy.tasks:
        task.trained_by_another_run = True
    text = render_report([original, copy], "markdown")
    assert "| LwF | 70.00 | 50.00 | 70.00 | 50.00 |" in text and "was trained once" in text


def test_a_model_fraction_is_one_curve_over_its_backbones():
    records = [
        make_record(mib=mib, model_fraction=fraction, backbone=f"small{int(mib * fraction * 64)}")
        for mib in (1, 4)
        for fraction in (0.25, 0.5)
    ]
    assert {row["strategy"] for row in make_json_report(records)["auc"]} == {
        "replay (model fraction 0.25)",
        "replay (model fraction 0.5)",
    }


def make_pooled_records(strategy, accuracies_by_order):
    protocol = make_protocol(class_order="pooled")
    return [
        make_record(strategy, 1, [accuracy] * 3, protocol=protocol, pooled_order=order, seed=seed)
        for order, accuracies in accuracies_by_order.items()
        for seed, accuracy in enumerate(accuracies)
    ]


def test_class_orders_make_one_interval_over_their_means_and_stay_paired():
    der = make_pooled_records("der", {1: [41, 43], 2: [61, 63.2], 3: [81, 82.6]})
    replay = make_pooled_records("replay", {3: [80, 82], 2: [60, 62], 1: [40, 42]})
    content = make_json_report([*der, *replay])
    der_means, replay_means = [42, 62.1, 81.8], [41, 61, 81]
    row, gap = content["summary"][0], content["differences"][0]
    assert (row["strategy"], row["seeds"], row["class_orders"]) == ("der", 6, 3)
    interval = scipy.stats.ttest_1samp(der_means, 0).confidence_interval()
    assert row["average_accuracy"] + row["average_accuracy_margin"] == pytest.approx(interval.high)
    interval = scipy.stats.ttest_rel(der_means, replay_means).confidence_interval()
    assert (gap["difference"] - gap["margin"], gap["verdict"]) == (
        pytest.approx(interval.low),
        "der is ahead",
    )
    text = render_report([*der, *replay])
    assert "pooled class orders (1, 2, 3)" in text and "3 class orders, each averaged over 2 seeds" in text


def test_a_row_without_the_tables_class_orders_is_not_ranked():
    records = [
        *make_pooled_records("der", {1: [40], 2: [80]}),
        *make_pooled_records("replay", {1: [38], 2: [78]}),
        *make_pooled_records("wa", {2: [70]}),
    ]
    text = render_report(records)
    assert "der leads replay" in text and re.search(r"wa, not ranked +70\.00 ", text)
    assert "it has the class orders 2, and the others have 1, 2" in text
    assert [row["ranked"] for row in make_json_report(records)["summary"]] == [True, True, False]
