"""The leaderboard, and published results, beside a user's runs."""

import json

import pytest

import cilbench
from cilbench.budgets.ladders import LADDERS
from cilbench.reporting import leaderboard
from cilbench.reporting.published import CIFAR100, PUBLISHED_SUITES
from cilbench.suites.loader import load_suite
from tests.support.records import (
    make_json_report,
    make_protocol,
    make_record,
    make_seed_records,
    render_report,
    write_records,
)


@pytest.fixture
def baselines(tmp_path, monkeypatch):
    """A leaderboard in bf16, with iCaRL in the tests' protocol and DER in another."""
    records = make_seed_records("icarl", 1, [50, 52], protocol=make_protocol(precision="bf16"))
    other = make_record("der", protocol=make_protocol(data_digest="other", accounting="paper"))
    write_records(tmp_path / "leaderboard/cifar100-cpu", [*records, other])
    monkeypatch.setattr(leaderboard, "RECORD_DIRECTORY", tmp_path / "leaderboard")


def test_reference_adds_the_matching_runs_of_any_precision(baselines):
    records = [make_record("mine", protocol=make_protocol(precision="fp32"))]
    summary = make_json_report(records, reference=True)["summary"]
    assert [(row["strategy"], row["reference"]) for row in summary] == [("icarl", True), ("mine", False)]
    text = render_report(records, reference=True)
    assert "icarl†" in text and "mine leads icarl" in text and "No leaderboard run" not in text
    assert "icarl" not in render_report(records)


def test_a_local_run_replaces_the_same_run_of_the_leaderboard(baselines):
    runs = make_json_report(make_seed_records("icarl", 1, [40]), reference=True)["runs"]
    assert [(run["seed"], run["average_accuracy"], run["reference"]) for run in runs] == [
        (0, 40, False),
        (1, 52, True),
    ]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"class_order": 8}, "class_order is 8 here and 7 there."),
        ({"trainer_version": 0}, "recipe_version is 0 here and"),
        ({"weights": "int8"}, "track is open here and raw there."),
        (
            {"overrides": make_protocol().overrides | {"learning_rate": 1}},
            "learning_rate is 1 here and unset",
        ),
        ({"data": "photos", "data_digest": "abcdef12"}, "data is photos (digest abcdef) here and digits"),
    ],
)
def test_a_mismatch_names_the_setting(baselines, changes, expected):
    text = render_report([make_record("mine", protocol=make_protocol(**changes))], reference=True)
    assert f"In the nearest, {expected}" in text and "icarl" not in text


def test_a_budget_that_the_leaderboard_lacks_is_named(baselines):
    text = render_report([make_record("mine", 3)], reference=True)
    assert "no runs at budget 3145728 (3.00 MiB); its budgets in bytes are 1048576." in text


def make_paper_record(protocol_changes=None, **changes):
    tasks = [make_record().tasks[0].model_copy(update={"task_accuracies": [50] * n}) for n in range(1, 11)]
    protocol = CIFAR100.protocol.model_copy(update=protocol_changes)
    settings = {"budget_bytes": LADDERS["cifar100"][-1], "backbone": "resnet32"}
    return make_record("memo", protocol=protocol, tasks=tasks, **settings | changes)


def test_published_results_stand_beside_the_published_protocol():
    text = render_report([make_paper_record()])
    assert all(part in text for part in ("published average", "72.37", "Zhou et al."))
    assert "FOSTER, published" in render_report([make_paper_record()], "latex", reference=True)


@pytest.mark.parametrize(
    "changes",
    [
        {"overrides": {"epochs": 2}},
        {"recipe": "fast"},
        {"accounting": "strict"},
        {"class_order": 7},
        {"validation": 0.1},
        {"data_digest": "other"},
    ],
)
def test_other_protocols_get_no_published_results(changes):
    text = render_report([make_paper_record(changes)], reference=True)
    assert "published" not in text and "72.37" not in text


@pytest.mark.parametrize(
    "changes",
    [
        {"backbone": "resnet20"},
        {"options": {"split": 1}},
        {"pretrained": "weights 1", "pretrained_digest": "1"},
    ],
)
def test_other_configurations_get_no_published_value(changes):
    [row] = make_json_report([make_paper_record(**changes)])["summary"]
    assert row["published_average_accuracy"] is None


@pytest.mark.parametrize("name", PUBLISHED_SUITES)
def test_the_paper_suites_have_the_published_settings(name):
    suite, published = load_suite(name), PUBLISHED_SUITES[name]
    assert (suite.tasks, tuple(suite.budgets)) == (published.protocol.tasks, published.budgets)
    assert (suite.backbone, suite.options) == (published.backbone, published.options)
    assert tuple(suite.pins["der"].values()) == published.expanding_backbones
    assert suite.augmentation == published.protocol.overrides.get("augmentation")


def test_the_command_prints_the_shipped_records_and_the_published_results(cli):
    code, output, _ = cli("leaderboard")
    assert code == 0 and all(part in output for part in ("B0-Inc10", "icarl", "memo, published", "77.4"))
    content = json.loads(cli("leaderboard cifar100-cpu --strategy der --budget 7.63MiB --format json")[1])
    assert {(run["strategy"], run["budget_bytes"]) for run in content["runs"]} == {("der", 7_998_016)}
    assert cli("leaderboard cifar100")[0] == 2


@pytest.mark.parametrize("output_format", ["csv", "latex", "html"])
def test_a_suite_with_published_results_only(output_format):
    assert "79.3" in cilbench.leaderboard("imagenet100-paper").render(output_format, verbose=True)
