"""Reading and writing record files."""

import json

import pytest

import cilbench
from cilbench.data import sources
from cilbench.records import store
from tests.support.paths import FORMAT_1
from tests.support.records import make_record


def test_files_of_format_1_open_whole():
    [path] = FORMAT_1.glob("*.record.json")
    migrated_fields = {"strategy_version": "memo@1", "pretrained_digest": ""}
    assert (
        store.read(path).model_dump(mode="json", exclude_unset=True)
        == json.loads(path.read_text()) | migrated_fields
    )
    assert cilbench.plan(FORMAT_1 / "suite.toml").fits.all()
    model, digits = cilbench.load_model(*FORMAT_1.glob("*.safetensors")), sources.load("digits").train
    assert len(model.strategy.memory) == model.record.tasks[-1].exemplars
    expected = json.loads((FORMAT_1 / "scores.json").read_text())
    assert model.scores(digits.images[:1])[0].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("content", "message"),
    [("{", "damaged"), ("[]", "damaged"), ('{"format": 1}', "id"), ('{"format": 99}', "upgrade")],
)
def test_an_unreadable_record_is_named(tmp_path, content, message):
    (tmp_path / "bad.record.json").write_text(content)
    with pytest.raises(cilbench.InputError, match=f"bad.record.json.*{message}"):
        cilbench.load(tmp_path)


def test_a_failed_write_leaves_the_old_record(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("no space left")

    store.write(tmp_path, make_record())
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError):
        store.write(tmp_path, make_record(accuracies=(1, 1, 1)))
    assert [store.read(path) for path in tmp_path.iterdir()] == [make_record()]
