"""Reading and writing records of each format."""

import json
import math

import numpy as np
import pytest
import torch

import cilbench
from cilbench.records import store
from cilbench.records.schema import convert_decisions
from tests.support.paths import FORMAT_1, REFERENCE

[FORMAT_1_PATH] = FORMAT_1.glob("*.record.json")


def write_changed(directory, **task_fields):
    content = json.loads(FORMAT_1_PATH.read_text())
    content["tasks"][0] |= task_fields
    (path := directory / FORMAT_1_PATH.name).write_text(json.dumps(content))
    return path


def test_every_reference_record_opens_with_its_figures_and_a_declared_version():
    paths = sorted(REFERENCE.rglob("*.record.json"))
    for path in paths:
        content, record = json.loads(path.read_text()), store.read(path)
        is_readme_example = (path.parent.name, record.strategy) == ("quickstart", "mine")
        assert record.strategy_version.startswith("source:") == is_readme_example
        assert json.loads(record.model_dump_json(exclude_unset=True)).items() >= content.items()
    assert len(store.find(REFERENCE)) == len({json.loads(path.read_text())["id"] for path in paths}) > 50


def test_format_1_gets_a_version_from_its_digest_and_is_not_rewritten(tmp_path):
    content = json.loads(FORMAT_1_PATH.read_text())
    assert store.read(FORMAT_1_PATH).strategy_version == "memo@1"
    text = json.dumps(content | {"strategy_digest": "0123456789ab", "pretrained": "my weights.pt abcdef"})
    (path := tmp_path / FORMAT_1_PATH.name).write_text(text)
    record = store.read(path)
    assert (record.strategy_version, record.pretrained_digest) == ("source:0123456789ab", "abcdef")
    assert path.read_text() == text


@pytest.mark.parametrize(
    "fields",
    [
        {"accuracy": math.nan},
        {"accuracy": None},
        {"top5_accuracy": math.inf},
        {"task_accuracies": [math.nan]},
    ],
)
def test_a_record_with_a_nan_accuracy_is_damaged(tmp_path, fields):
    with pytest.raises(cilbench.InputError, match=rf"damaged record \(tasks.0.{next(iter(fields))}"):
        store.read(write_changed(tmp_path, **fields))


def test_a_logged_nan_does_not_damage_the_record(tmp_path):
    record = store.read(write_changed(tmp_path, logs={"ratio": [[1, math.nan], [2, 0.5]]}))
    store.write(tmp_path, record)
    (_, first), second = store.find(tmp_path)[0].tasks[0].logs["ratio"]
    assert math.isnan(first) and second == (2, 0.5)


def test_decisions_become_json_values():
    decisions = {"kept": (1, 2), "gain": torch.tensor(0.5), 3: {"mask": np.array([True]), "n": [np.int64(2)]}}
    assert convert_decisions(decisions) == {"kept": [1, 2], "gain": 0.5, "3": {"mask": [True], "n": [2]}}


def test_a_run_records_a_list_in_decisions_and_refuses_other_objects_before_training(run, strategy_file):
    body = "def after_task(self, task):\n    task.decisions['layers'] = {}"
    row = run(strategy_file(body.format("[torch.arange(2), 'head']")), tasks=[3]).iloc[0]
    assert row.tasks[0]["decisions"] == {"layers": [[0, 1], "head"]}
    with pytest.raises(cilbench.InputError, match=r"decisions\['layers'\] cannot be recorded \(found a ReLU"):
        run(strategy_file(body.format("[torch.nn.ReLU()]")))
