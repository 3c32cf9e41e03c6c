"""Which records describe one run, and which of them is kept."""

from datetime import UTC, datetime
from importlib.metadata import version
from types import NoneType

import pytest

from cilbench.records import store
from cilbench.records.identity import KEY_FIELDS, RecordIndex, compute_record_id, compute_run_key
from cilbench.records.schema import Record
from cilbench.records.versions import RECIPE_VERSIONS, STRATEGY_VERSIONS, is_current
from tests.support.paths import FORMAT_1

[RECORD] = store.find(FORMAT_1)
OTHER_VALUES = {str: "other", int: 77, dict: {"key": 1}, NoneType: 77}
OUTSIDE_KEY = {
    *("format", "id", "suite", "display_name", "strategy_digest", "strategy_source", "pretrained"),
    *("own_components", "classifier", "class_order", "test_overlap", "generated_split", "codec_digest"),
    *("environment", "status", "message", "error_type", "traceback", "started_at", "tasks"),
    *("strategy_directory", "option_defaults", "white_levels", "budget_label"),
    # The backbone's name decides its preprocessing, and the fraction only chooses that name.
    *("preprocessing", "model_fraction"),
}


def change(protocol=None, **fields):
    return RECORD.model_copy(update={"protocol": RECORD.protocol.model_copy(update=protocol)} | fields)


def test_every_field_is_declared_inside_or_outside_the_key():
    assert (
        Record.model_fields.keys() == {*KEY_FIELDS, "protocol", "recipe", "pretrained_digest"} | OUTSIDE_KEY
    )


@pytest.mark.parametrize("name", [*KEY_FIELDS, "recipe", "pretrained_digest"])
def test_each_setting_changes_the_key(name):
    assert compute_run_key(change(**{name: OTHER_VALUES[type(getattr(RECORD, name))]})) != compute_run_key(
        RECORD
    )


def test_the_protocol_changes_the_key_except_for_its_precision_and_data_name():
    assert change({"data": "other", "precision": "other"}).protocol.id == RECORD.protocol.id
    for changes in ({"trainer_version": 9}, {"data_digest": "other"}, {"overrides": {}}, {"weights": "int8"}):
        assert compute_run_key(change(changes)) != compute_run_key(RECORD)


def test_an_absent_prior_offset_is_false():
    without = {name: value for name, value in RECORD.recipe.items() if name != "prior_offset"}
    absent, false, true = (
        compute_run_key(change(recipe=without | extra))
        for extra in ({}, {"prior_offset": False}, {"prior_offset": True})
    )
    assert absent == false != true


def test_another_precision_is_reused_only_if_the_suite_allows_any():
    bf16, fp32 = (change({"precision": precision}) for precision in ("bf16", "fp32"))
    assert compute_record_id(bf16) != compute_record_id(fp32)
    assert RecordIndex([bf16]).find_reusable(fp32, any_precision=True) is bf16
    assert RecordIndex([bf16]).find_reusable(fp32, any_precision=False) is None
    assert RecordIndex([bf16, fp32]).find_reusable(fp32, any_precision=True) is fp32


@pytest.mark.parametrize(
    ("stored", "is_reused"),
    [
        ({}, True),
        ({"status": "failed"}, False),
        ({"codec_digest": "b"}, False),
        ({"codec_digest": "", "environment": {"versions": {"pillow": version("pillow")}}}, True),
        ({"codec_digest": "", "environment": {"versions": {"pillow": "11.2"}}}, False),
        ({"pretrained_digest": "abcdef"}, True),
        ({"pretrained_digest": "abcdef999999"}, False),
        ({"pretrained_digest": ""}, False),
    ],
)
def test_reuse_needs_the_same_codec_output_and_weights(stored, is_reused):
    planned = change(codec_digest="a", pretrained_digest="abcdef123456")
    found = RecordIndex([planned.model_copy(update=stored)]).find_reusable(planned, any_precision=True)
    assert (found is not None) == is_reused


def test_of_duplicates_the_first_finished_run_is_kept():
    early, late = (datetime(2026, month, 1, tzinfo=UTC) for month in (1, 2))
    by_precedence = [
        change(),
        change(started_at=early, id="another id"),
        change(started_at=late),
        change(started_at=late, status="failed"),
        change(started_at=early, status="failed"),
    ]
    for index, expected in enumerate(by_precedence):
        assert (
            store.deduplicate(by_precedence[index:])
            == store.deduplicate(by_precedence[index:][::-1])
            == [expected]
        )


def test_a_record_is_current_if_all_its_versions_are():
    der, exits = (f"{name}@{STRATEGY_VERSIONS[name]}" for name in ("der", "exits"))
    protocol = {"trainer_version": RECIPE_VERSIONS[RECORD.protocol.recipe]}
    for strategy, strategy_version, expected in [
        ("der", der, True),
        ("der", f"{der}+{exits}", True),
        ("der", f"{der}+exits@0", False),
        ("der", "source:abc", False),
        ("mine", f"source:abc+{der}", None),
        ("mine", "source:abc+der@0", False),
    ]:
        assert is_current(change(protocol, strategy=strategy, strategy_version=strategy_version)) is expected
    assert is_current(change({"trainer_version": 0}, strategy="der", strategy_version=der)) is False
