"""Reports on long tails, domains, online streams and pretrained backbones."""

import pytest

import cilbench
from cilbench.budgets.ledger import Category, Entry
from cilbench.budgets.units import MIB
from cilbench.reporting.plots import Plots
from tests.support.records import (
    make_json_report,
    make_protocol,
    make_record,
    make_report,
    make_seed_records,
    render_report,
    write_records,
)

DOMAINS = {"scenario": "domain-incremental", "tasks": [7] * 3, "domains": ["art", "a|b", "photo"]}
CHECKPOINT = {
    "pretrained": "vit.in21k abcdef",
    "pretrained_digest": "abcdef012345",
    "input_size": 224,
    "preprocessing": {"interpolation": "bicubic", "mean": [0.5] * 3, "std": [0.2, 0.25, 0.3]},
}


def make_settings(record_changes=None, **protocol_changes):
    return CHECKPOINT | {"protocol": make_protocol(**protocol_changes)} | (record_changes or {})


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (make_settings(), make_settings(scenario="online")),
        (make_settings(), make_settings(**DOMAINS)),
        (make_settings(**DOMAINS), make_settings(**DOMAINS | {"domains": ["a", "b", "c"]})),
        (make_settings(), make_settings(imbalance_ratio=100)),
        (make_settings(imbalance_ratio=10), make_settings(imbalance_ratio=100)),
        (make_settings(imbalance_ratio=10), make_settings(imbalance_ratio=10, imbalance_order="shuffled")),
        (make_settings(), make_settings(accounting="paper")),
        (make_settings(), make_settings(accounting="exclude-pretrained")),
        (make_settings(), make_settings({"pretrained_digest": "123456012345"})),
        (make_settings(), make_settings({"pretrained": "", "pretrained_digest": ""})),
        (make_settings(), make_settings({"input_size": 112})),
        (make_settings(), make_settings({"preprocessing": {"interpolation": "bilinear"}})),
    ],
)
def test_runs_under_different_conditions_are_never_pooled_or_ranked_together(first, second, tmp_path):
    records = [make_record(**first), make_record(seed=1, **second), make_record("der", **second)]
    content, sections = make_json_report(records), make_report(records).sections
    assert [row["seeds"] for row in content["summary"]] == [1, 1, 1] and content["differences"] == []
    assert sorted(len(section.ranking.ranked) for section in sections) == [1, 2]
    assert len({section.heading for section in sections}) == len({section.slug for section in sections}) == 2
    assert cilbench.load(write_records(tmp_path, records)).protocol_id.nunique() == 2


def test_a_checkpoint_under_another_file_name_is_the_same_table():
    records = [make_record(**CHECKPOINT), make_record(seed=1, **CHECKPOINT | {"pretrained": "copy abcdef"})]
    assert [row["seeds"] for row in make_json_report(records)["summary"]] == [2]


def test_the_heading_names_the_checkpoint_and_its_preprocessing():
    [section] = make_report([make_record(**CHECKPOINT)]).sections
    preprocessing = "input size 224 (interpolation bicubic, mean 0.5, std 0.2/0.25/0.3)"
    assert f"checkpoint vit.in21k abcdef, {preprocessing}" in section.heading


@pytest.mark.parametrize(("accounting", "is_billed"), [("strict", True), ("exclude-pretrained", False)])
def test_a_checkpoint_that_is_not_billed_is_marked_in_tables_and_left_out_of_bars(accounting, is_billed):
    record = make_record(**make_settings(accounting=accounting))
    ledger = [Entry(attribute="backbone", kind=Category.PRETRAINED, bytes=20 * MIB)]
    record.tasks[-1].ledger = [*ledger, Entry(attribute="means", kind=Category.CLASS_MEANS, bytes=4096)]
    [row] = make_json_report([record])["summary"]
    assert row["model_bytes"] == 4096 + 20 * MIB * is_billed
    assert ("pretrained*" in render_report([record])) is not is_billed
    [axes] = Plots(make_report([record]).sections[0], width="page").make_figure("bytes").axes
    assert len(axes.patches) == 1 + is_billed and ("MiB" if is_billed else "KiB") in axes.get_xlabel()


def test_the_axis_from_128_kib_to_32_mib_has_sizes_with_units():
    [section] = make_report([make_record(budget_bytes=MIB // 8 * 4**step) for step in range(5)]).sections
    axes = Plots(section, width="page").make_figure("accuracy-vs-bytes").axes[0]
    labels = [label.get_text() for label in axes.get_xticklabels()]
    assert labels == ["128 KiB", "512 KiB", "2 MiB", "8 MiB", "32 MiB"]


def test_a_long_tail_has_head_and_tail_columns():
    records = [
        make_record(name, mib, protocol=make_protocol(imbalance_ratio=100))
        for name, mib in (("der", 1), ("der", 2))
    ]
    for record in records:
        record.tasks[-1].head_accuracy, record.tasks[-1].tail_accuracy = 80, 10 * record.budget_bytes / MIB
    text = render_report(records, "latex")
    assert "long tail (ratio 100, ordered)" in text and r"\cmidrule(lr){6-9} \cmidrule(lr){10-11}" in text
    assert "Method & Avg & Last & Head & Tail & Avg & Last & Head & Tail & Avg & Last" in text
    assert "DER & 70.00 & 50.00 & 80.00 & 10.00 & 70.00 & 50.00 & 80.00 & 20.00" in text
    assert "tail" not in render_report([make_record()]).lower()


def test_domains_have_their_own_table_and_axis():
    records = make_seed_records("der", 1, [50, 60], protocol=make_protocol(**DOMAINS))
    for seed, record in enumerate(records):
        record.tasks[-1].task_accuracies = [10 + 2 * seed, 20, 30]
    text = render_report(records, "markdown")
    assert r"domain-incremental, 7 classes in 3 domains (art, a\|b, photo)" in text and "Inc7" not in text
    assert r"| art | a\|b | photo |" in text and "| DER | 11.00 ±1.41 | 20.00 ±0.00 | 30.00 ±0.00 |" in text
    [axes] = Plots(make_report(records).sections[0], width="page").make_figure("accuracy-by-task").axes
    assert (axes.get_xlabel(), list(axes.lines[0].get_xdata())) == ("Number of domains", [1, 2, 3])


def test_anytime_accuracy_is_the_mean_of_all_evaluations_and_has_a_curve():
    records = make_seed_records("replay", 1, [50, 60], protocol=make_protocol(scenario="online"))
    for seed, record in enumerate(records):
        record.tasks[0].anytime_accuracies = [(100, 10 + 6 * seed), (200, 20)]
        record.tasks[2].anytime_accuracies = [(299 + 2 * seed, 60)]
    [row] = make_json_report(records)["summary"]
    assert row["anytime_accuracy"] == 31 and "31.00 ±1.41" in render_report(records)
    plots = Plots(make_report(records).sections[0], width="page")
    line = plots.make_figure(plots.main_name).axes[0].lines[-1]
    assert line.get_xydata().tolist() == [[100, 13], [200, 20], [300, 60]]
