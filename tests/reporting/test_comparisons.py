"""Metrics, and which runs are compared or averaged."""

import re

import pytest
import scipy.stats

import cilbench
from cilbench.budgets.ladders import LADDERS
from cilbench.budgets.units import MIB
from cilbench.reporting import metrics
from cilbench.reporting.grouping import compare
from cilbench.reporting.protocols import format_tasks
from tests.support.records import (
    get_labels,
    make_json_report,
    make_protocol,
    make_record,
    make_report,
    make_seed_records,
    render_report,
)

# Zhou et al. (2023), CIFAR-100 B0-Inc10: curves read off their plots, and the areas from their tables.
PUBLISHED = {
    "replay": ([58.5, 64.7, 67.1, 68.9, 69.9], 10.49, [41.3, 48.9, 51.5, 54.4, 55.7], 8.02),
    "icarl": ([63.5, 67.3, 68.5, 69.9, 70.7], 10.81, [48.5, 53.1, 54.8, 57.3, 58.6], 8.64),
    "wa": ([65.4, 67.6, 68.0, 69.3, 69.5], 10.80, [51.8, 55.2, 56.6, 58.1, 59.3], 8.92),
    "bic": ([62.4, 65.9, 68.3, 69.9, 70.7], 10.73, [40.6, 50.3, 52.7, 57.9, 59.6], 8.30),
    "podnet": ([55.2, 58.4, 60.2, 61.0, 60.8], 9.42, [36.9, 41.7, 44.1, 45.4, 45.5], 6.80),
    "foster": ([66.5, 68.8, 70.3, 71.9, 72.3], 11.12, [53.3, 56.2, 56.8, 59.0, 59.5], 9.03),
    "der": ([53.8, 68.5, 70.5, 71.0, 70.0], 10.74, [40.7, 57.2, 59.7, 60.3, 59.9], 8.95),
    "memo": ([54.8, 69.1, 70.3, 71.6, 72.2], 10.85, [40.9, 56.9, 59.5, 61.8, 62.1], 9.03),
}


@pytest.mark.parametrize("method", PUBLISHED)
def test_published_areas_follow_from_published_curves(method):
    averages, auc_a, lasts, auc_l = PUBLISHED[method]
    printed_axis = [mib * MIB for mib in (7.6, 12.4, 16.0, 19.8, 23.5)]
    for curve, published in ((averages, auc_a), (lasts, auc_l)):
        area = metrics.compute_auc(printed_axis, curve)
        assert area == pytest.approx(published, abs=0.03)
        assert metrics.compute_auc(LADDERS["cifar100"], curve) == pytest.approx(area, abs=0.01)


def test_metrics_match_manual_calculation():
    assert metrics.compute_accuracy_per_mib(54.8, 7_998_016) == pytest.approx(7.18, abs=0.005)
    assert metrics.compute_forgetting([[80], [90, 50], [60, 60, 99]]) == (30 - 10) / 2
    assert metrics.compute_forgetting([[80]]) is None
    assert metrics.compute_backward_transfer([[80], [90, 50], [60, 60, 99]]) == (-20 + 10) / 2
    assert metrics.compute_backward_transfer([[80]]) is None


def test_forgetting_and_backward_transfer_are_both_reported_by_name():
    matrix = [[60], [90, 50], [80, 55, 99]]
    tasks = [
        task.model_copy(update={"task_accuracies": row})
        for task, row in zip(make_record().tasks, matrix, strict=True)
    ]
    records = [make_record(tasks=tasks)]
    content = make_json_report(records)
    for row in (*content["runs"], *content["summary"]):
        assert (row["forgetting"], row["backward_transfer"]) == (2.5, 12.5)
    text = render_report(records)
    assert re.search(r"forgetting +backward transfer", text) and re.search(r" 2\.50 +12\.50 ", text)


def test_average_and_last_are_labeled():
    [row] = make_json_report([make_record()])["runs"]
    assert (row["average_accuracy"], row["last_accuracy"]) == (70, 50)


def test_a_curve_gains_no_area_from_a_budget_that_another_lacks():
    accuracies = {1: 20, 2: 60, 8: 70}
    records = [
        make_record(name, mib, [accuracies[mib]] * 3)
        for name, budgets in (("dense", (1, 2, 8)), ("sparse", (1, 8)))
        for mib in budgets
    ]
    assert [area["auc_a_normalised"] for area in make_json_report(records)["auc"]] == pytest.approx([45, 45])
    assert "only the budgets that all curves have" in render_report(records, "markdown")


def test_areas_cover_the_shared_range_only():
    wide = [make_record("wide", mib, [accuracy] * 3) for mib, accuracy in ((1, 20), (3, 60), (5, 80))]
    narrow = [make_record("narrow", mib, [50] * 3) for mib in (2, 5)]
    areas = {row["strategy"]: row for row in make_json_report([*wide, *narrow, make_record("lone")])["auc"]}
    assert set(areas) == {"wide", "narrow"}
    assert areas["wide"]["auc_a"] == pytest.approx(0.5 + 2 * 0.7)
    assert areas["narrow"]["auc_l_normalised"] == pytest.approx(50)


def test_intervals_and_paired_differences_agree_with_scipy():
    values = {"steady": [51, 61.2, 70.9], "base": [50, 60, 70], "noisy": [58, 52, 69]}
    content = make_json_report([run for name in values for run in make_seed_records(name, 1, values[name])])
    for row in content["summary"]:
        interval = scipy.stats.ttest_1samp(values[row["strategy"]], 0).confidence_interval()
        assert row["average_accuracy"] + row["average_accuracy_margin"] == pytest.approx(interval.high)
    for row in content["differences"]:
        interval = scipy.stats.ttest_rel(
            values[row["strategy"]], values[row["against"]]
        ).confidence_interval()
        assert (row["difference"] - row["margin"], row["seeds"]) == (pytest.approx(interval.low), 3)
    assert {(row["strategy"], row["against"]): row["verdict"] for row in content["differences"]} == {
        ("steady", "base"): "steady is ahead",
        ("steady", "noisy"): "not distinguishable",
        ("base", "noisy"): "not distinguishable",
    }


def test_differences_use_common_seeds_and_one_seed_decides_nothing():
    [row, _] = make_json_report(
        [*make_seed_records("one", 1, [90]), *make_seed_records("three", 1, [10, 20, 30])]
    )["differences"]
    assert (row["difference"], row["seeds"], row["verdict"]) == (80, 1, "not distinguishable")


@pytest.mark.parametrize(("spread", "distinguishable"), [(0.1, True), (9, False)])
def test_the_budget_at_which_two_curves_cross(spread, distinguishable):
    flat = [run for mib in (1, 5) for run in make_seed_records("flat", mib, [50, 50, 50])]
    rising = [
        run
        for mib, at in ((1, 40), (5, 80))
        for run in make_seed_records("rising", mib, [at - spread, at, at + spread])
    ]
    [row, _] = make_json_report(flat + rising)["crossovers"]
    assert (row["budget_bytes"], row["ahead_below"], row["ahead_above"]) == (2 * MIB, "flat", "rising")
    assert row["distinguishable"] is distinguishable


@pytest.mark.parametrize(
    "change",
    [
        {"data_digest": "x"},
        {"validation": 0},
        {"recipe": "paper"},
        {"accounting": "paper"},
        {"weights": "int8"},
        {"trainer_version": 0},
    ],
)
def test_different_protocols_are_never_ranked_together(change):
    other = make_record("icarl", protocol=make_protocol(**change))
    content = make_json_report([make_record(), other])
    assert len({row["protocol_id"] for row in content["summary"]}) == 2 and not content["differences"]


def test_equal_results_are_a_tie():
    assert "der and replay tie in average accuracy" in render_report([make_record(), make_record("der")])


def test_a_failed_seed_is_excluded_from_the_mean():
    failed = make_record(seed=2, accuracies=(0, 0, 0), status="failed", message="[bold]diverged")
    records = [make_record(seed=0), make_record(seed=1, accuracies=(92, 72, 52)), failed]
    output = render_report(records, spread="ci")
    assert "71.00 ±12.71" in output and "seed 2: failed; [bold]diverged" in output


@pytest.mark.parametrize(
    "change",
    [
        {"strategy_version": "source:edited"},
        {"backbone": "other"},
        {"options": {"a": 1}},
        {"recipe": {}},
    ],
)
def test_different_configurations_are_never_averaged(change):
    [comparison] = compare([make_record(), make_record(seed=1, **change)])
    assert len({group.label for group in comparison.groups}) == 2


def test_a_buffer_that_holds_all_data_is_noted(run, tmp_path):
    run(budget=["24KiB", "1MiB"], out=tmp_path)
    lines = cilbench.report(tmp_path).render().splitlines()
    assert [line.partition(":")[0] for line in lines if "holds all" in line] == ["replay, 1MiB"]


def test_environments_share_one_table_with_a_note():
    environment = make_record().environment
    gpu = {"environment": environment | {"device_name": "H100", "threads": 16}}
    records = [
        make_record(protocol=make_protocol(precision="fp32"), environment=environment | {"threads": 2}),
        make_record(seed=1, protocol=make_protocol(precision="bf16"), **gpu),
    ]
    [row] = make_json_report(records)["summary"]
    [note] = [line for line in render_report(records).splitlines() if line.startswith("The runs differ")]
    assert (row["strategy"], row["seeds"]) == ("replay", 2)
    assert all(part in note for part in ("precision (bf16, fp32)", "H100", "threads (16, 2)"))
    assert "The runs differ" not in render_report(make_seed_records("replay", 1, [50, 60]))


def test_one_seed_in_two_precisions_is_not_averaged():
    records = [make_record(protocol=make_protocol(precision=name)) for name in ("bf16", "fp32")]
    assert get_labels(records) == ["replay (bf16)", "replay (fp32)"]


def test_different_codec_builds_are_not_averaged():
    protocol = make_protocol(exemplars="avif-70")
    records = [make_record(seed=seed, protocol=protocol, codec_digest=f"{seed}" * 12) for seed in (0, 1)]
    assert get_labels(records) == ["replay (codec build 000000)", "replay (codec build 111111)"]


def test_different_encodings_at_different_budgets_are_separate_curves():
    records = [
        make_record(mib=1, protocol=make_protocol(exemplars="png")),
        make_record(mib=2, protocol=make_protocol(weights="int8")),
    ]
    assert get_labels(records) == ["replay (png, fp32)", "replay (raw, int8)"]
    assert not make_json_report(records)["auc"]


def test_the_quality_of_one_codec_may_follow_the_budget():
    records = [make_record("auto", mib, protocol=make_protocol(exemplars=f"avif-{mib}0")) for mib in (6, 7)]
    assert [area["strategy"] for area in make_json_report(records)["auc"]] == ["auto"]


@pytest.mark.parametrize(
    ("generated_split", "validation", "expected"),
    [(True, 0, "generated split"), (False, 0, "test set"), (True, 0.2, "20% validation split")],
)
def test_the_heading_names_the_scored_split(generated_split, validation, expected):
    record = make_record(generated_split=generated_split, protocol=make_protocol(validation=validation))
    assert f", {expected}, " in render_report([record]).splitlines()[0]


@pytest.mark.parametrize(
    ("task_sizes", "expected"),
    [
        ([4, 3, 3], "B4-Inc3 (3 tasks)"),
        ([10] * 10, "B0-Inc10 (10 tasks)"),
        ([4, 4, 2], "2 x 4 + 2 classes"),
        ([5], "5 classes"),
    ],
)
def test_tasks_use_the_notation_of_the_literature(task_sizes, expected):
    assert format_tasks(task_sizes) == expected


def test_different_data_under_one_name_gets_different_headings():
    records = [make_record(protocol=make_protocol(data_digest=digest)) for digest in "ab"]
    first, second = make_report(records).sections
    assert first.heading != second.heading and first.slug != second.slug
