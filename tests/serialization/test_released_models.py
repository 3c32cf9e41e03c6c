"""Models and records that release 0.5.0 wrote (model format 2, record format 1) open unchanged.

The files cover every built-in strategy and every class that the release could store. Never regenerate them.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits

import cilbench

FIXTURES = Path(__file__).parents[1] / "formats" / "2" / "strategies"
EXPECTED_OUTPUTS = json.loads((FIXTURES / "outputs.json").read_text())
STRATEGY_FILES = {
    "user-strategy": FIXTURES / "user_strategy.py",
    "truncated-resnet": FIXTURES / "truncated_resnet.py",
}
IMAGES = (load_digits().images[:4] * 15).astype(np.uint8)


def read_record(name):
    return json.loads((FIXTURES / f"{name}.record.json").read_text())


def assert_contains(actual, expected):
    """Assert that `actual` equals `expected`, except that its dictionaries may have more keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


def test_every_model_has_expected_outputs():
    assert {path.stem for path in FIXTURES.glob("*.safetensors")} == EXPECTED_OUTPUTS.keys()


@pytest.mark.parametrize("name", EXPECTED_OUTPUTS)
def test_released_model_gives_the_same_scores(name):
    record, expected = read_record(name), EXPECTED_OUTPUTS[name]
    model = cilbench.load_model(FIXTURES / f"{name}.safetensors", STRATEGY_FILES.get(name), device="cpu")

    np.testing.assert_allclose(
        model.scores(IMAGES), np.array(expected["scores"], float), rtol=1e-4, atol=1e-4
    )
    assert model.classes == record["class_order"]
    if exemplar_count := record["tasks"][-1]["exemplars"]:
        assert len(model.strategy.memory.images) == exemplar_count
    if "pixel_sum" in expected:  # Lossy exemplars have none, since their pixels depend on Pillow's version.
        assert model.strategy.memory.images.sum().item() == expected["pixel_sum"]


def test_released_records_have_the_same_results():
    rows = {row["id"]: row for row in cilbench.load(FIXTURES).to_dict("records")}
    assert len(rows) == len(EXPECTED_OUTPUTS)
    for record in map(read_record, EXPECTED_OUTPUTS):
        fields = ("strategy", "strategy_digest", "options", "backbone", "status", "tasks")
        assert_contains(rows[record["id"]], {field: record[field] for field in fields})
