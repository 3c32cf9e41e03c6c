"""Whole runs reuse the stored records that they should, and no others."""

import shutil

import pytest

from cilbench.budgets import image_codec
from cilbench.budgets.encodings import Encodings
from cilbench.planning.digests import compute_codec_digest
from cilbench.records import store
from cilbench.records.identity import compute_record_id, compute_run_key
from cilbench.records.versions import is_current
from tests.support.helpers import write_npz
from tests.support.paths import REFERENCE, ROOT
from tests.support.replanning import plan_record
from tests.support.user_code import format_strategy, write_files

PAPER_RECIPE = ROOT / "tests/formats/paper_recipe"


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("*.record.json")}


def test_a_record_of_format_1_is_a_finished_run_unless_another_precision_is_required(run, tmp_path):
    shutil.copytree(PAPER_RECIPE, tmp_path, dirs_exist_ok=True)
    [stored] = store.find(tmp_path)
    assert (stored.format, stored.protocol.precision) == (1, "fp32")
    for precision in ("auto", "fp32"):
        assert run(recipe="paper", precision=precision, out=tmp_path).id[0] == stored.id
    assert read_files(tmp_path) == read_files(PAPER_RECIPE)

    assert run(recipe="paper", precision="bf16", out=tmp_path).id[0] != stored.id
    first, second = store.find(tmp_path)
    assert first.protocol.id == second.protocol.id and first.protocol.precision != second.protocol.precision


def test_a_new_plan_has_the_key_of_each_current_reference_record_of_the_paper_recipe(tmp_path):
    records = [
        record for record in store.find(REFERENCE) if record.protocol.recipe == "paper" and is_current(record)
    ]
    assert records
    data = write_npz(tmp_path, [2] * 100)
    for record in records:
        # Noise stands in for the real images, and is flipped only on request.
        planned = plan_record(record, data, tmp_path, augmentation=record.recipe["augmentation"])
        fields = record.protocol.model_dump(include={"data_digest", "image_shape", "overrides"})
        planned.protocol = planned.protocol.model_copy(update=fields)
        assert compute_run_key(planned) == compute_run_key(record)


def test_a_codec_with_another_output_makes_a_new_run(run, tmp_path, monkeypatch):
    settings = {"exemplars": "jpeg", "tasks": [3], "out": tmp_path}
    first, again = (run(**settings).iloc[0] for _ in range(2))
    assert first.tasks == again.tasks and first.codec_digest

    encode = image_codec.encode
    monkeypatch.setattr(
        image_codec, "encode", lambda images, _: encode(images, Encodings(exemplars="jpeg", quality=20))
    )
    monkeypatch.setattr("cilbench.planning.jobs.compute_codec_digest", compute_codec_digest.__wrapped__)
    assert run(**settings).id[0] != first.id and len(store.find(tmp_path)) == 2


@pytest.mark.parametrize("limit", [float("inf"), (1, 2)])
def test_options_without_an_exact_json_form_match_their_record(run, strategy_file, tmp_path, limit):
    path = strategy_file("limit: float | tuple[int, int] | None = 0.0")
    settings = {"options": {"mine": {"limit": limit}}, "tasks": [3], "out": tmp_path / "out"}
    row = run(path, **settings).iloc[0]
    [record] = store.find(tmp_path / "out")
    assert compute_record_id(record) == row.id and record.option_defaults["limit"] == 0


def test_a_users_record_is_current_while_its_files_are_unchanged(run, tmp_path):
    files = {"mine.py": format_strategy("", "import helper"), "helper.py": "X = 1"}
    run(write_files(tmp_path / "code", files), tasks=[3], out=tmp_path / "out")
    [record] = store.find(tmp_path / "out")
    for text, expected in {"X = 1  # A comment.": True, "X = 2": False, "X =": False, "X = 1": True}.items():
        write_files(tmp_path / "code", {"helper.py": text})
        assert is_current(record) is expected
    shutil.rmtree(tmp_path / "code")
    assert is_current(record) is None


def test_a_record_names_the_components_that_a_strategy_replaced(run, strategy_file):
    body = "def predict(self, images):\n    return self.network.features(images)[:, :3]"
    assert list(run([strategy_file(body), "replay"], tasks=[3]).own_components) == [["classifier"], []]
