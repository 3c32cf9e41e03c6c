"""Models of format 3 and records of format 2 keep opening. Never regenerate these files."""

import json

import numpy as np
import pytest
import safetensors

import cilbench
from cilbench.records import store
from cilbench.records.identity import compute_record_id
from tests.golden.measurement import load_images
from tests.support.paths import ROOT

FIXTURES = ROOT / "tests/formats/3"
EXPECTED_SCORES = json.loads((FIXTURES / "scores.json").read_text())


@pytest.mark.filterwarnings("error:the code of")
@pytest.mark.parametrize("name", EXPECTED_SCORES)
def test_a_model_of_format_3_gives_the_same_scores(name):
    path = FIXTURES / f"{name}.safetensors"
    with safetensors.safe_open(path, "pt") as file:
        assert json.loads(file.metadata()["cilbench"])["format"] == 3
    source = FIXTURES / "user_strategy.py" if name == "user-strategy" else None
    model = cilbench.load_model(path, source, device="cpu")
    np.testing.assert_allclose(model.scores(load_images()[:2]), EXPECTED_SCORES[name], rtol=1e-4, atol=1e-4)
    assert len(model.strategy.memory) == model.record.tasks[-1].exemplars


@pytest.mark.parametrize("name", EXPECTED_SCORES)
def test_a_record_of_format_2_keeps_its_content_and_its_id(name):
    path = FIXTURES / f"{name}.record.json"
    record = store.read(path)
    assert record.format == 2 and compute_record_id(record) == record.id
    assert record.model_dump(mode="json", exclude_unset=True) == json.loads(path.read_text())
