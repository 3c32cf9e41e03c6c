"""The update script changes a case's results only if a version was raised."""

import pytest

from tests.golden import update
from tests.golden.measurement import TOLERANCE, read_values, write_values

STORED = {"version": "replay@2+exits@2", "recipe_version": 2, "exemplars": [9, 8], "losses": [1.0, 0.5]}


def run_update(monkeypatch, tmp_path, *, stored, measured):
    """Update the case "replay" from `stored` to `measured`. Return the refusals and the file's values."""
    path = tmp_path / "values.json"
    write_values(stored, path)
    monkeypatch.setattr(update, "measure_case", lambda case, output_directory: measured)
    return update.update_values(["replay"], path), read_values(path)


@pytest.mark.parametrize("change", [{"exemplars": [9, 7]}, {"losses": [1.0, 0.51]}, {"losses": [1.0]}])
@pytest.mark.parametrize("versions", [{}, {"recipe_version": 1}, {"version": "replay@1+exits@3"}])
def test_changed_results_are_refused_without_a_higher_version(monkeypatch, tmp_path, change, versions):
    measured = STORED | change | versions
    (refusal,), values = run_update(monkeypatch, tmp_path, stored={"replay": STORED}, measured=measured)
    assert refusal.startswith(f"replay: {next(iter(change))} changed")
    assert values == {"replay": STORED}


@pytest.mark.parametrize(
    "versions", [{"version": "replay@10+exits@2"}, {"version": "replay@2+exits@3"}, {"recipe_version": 3}]
)
def test_changed_results_are_stored_with_a_higher_version(monkeypatch, tmp_path, versions):
    measured = STORED | {"losses": [1.0, 0.51]} | versions
    refusals, values = run_update(monkeypatch, tmp_path, stored={"replay": STORED}, measured=measured)
    assert not refusals
    assert values == {"replay": measured}


def test_differences_within_tolerance_leave_the_file_unchanged(monkeypatch, tmp_path):
    measured = STORED | {"losses": [1.0, 0.5 + TOLERANCE / 2]}
    refusals, values = run_update(monkeypatch, tmp_path, stored={"replay": STORED}, measured=measured)
    assert not refusals
    assert values == {"replay": STORED}


def test_new_case_is_added_and_deleted_case_is_dropped(monkeypatch, tmp_path):
    stored = {"der": STORED, "deleted-case": STORED}
    refusals, values = run_update(monkeypatch, tmp_path, stored=stored, measured=STORED)
    assert not refusals
    assert values == {"der": STORED, "replay": STORED}
