"""Models of format 4, which refer to a pretrained checkpoint. Never regenerate the committed files."""

import json
import shutil
import zlib

import numpy as np
import pytest
import safetensors.torch
import torch

import cilbench
from cilbench.errors import InputError
from tests.support.helpers import make_noise
from tests.support.paths import ROOT
from tests.support.tiny_vit import INPUT_SIZE, TINY_VIT, get_tiny_vit_settings, make_random_timm_model

FIXTURES = ROOT / "tests/formats/4"
IMAGES = make_noise(2, (8, 8, 1))


def write_checkpoint(path, offset=0):
    """Write the weights that the committed model refers to. Integer arithmetic repeats them exactly."""
    state = make_random_timm_model(TINY_VIT, img_size=INPUT_SIZE).state_dict()
    for name, tensor in state.items():
        integers = (torch.arange(tensor.numel()) + zlib.crc32(name.encode()) % 1000 + offset) ** 2 % 1009
        state[name] = (integers - 504).view(tensor.shape) / 4096 + ("norm" in name and "weight" in name)
    safetensors.torch.save_file(state, path)


@pytest.fixture
def model_path(tmp_path, monkeypatch):
    """The committed model, on a machine whose cache is empty."""
    monkeypatch.setenv("CILBENCH_CACHE", str(tmp_path / "cache"))
    return shutil.copy(FIXTURES / "simplecil.safetensors", tmp_path)


def test_a_model_of_format_4_gives_the_same_scores(model_path, tmp_path):
    write_checkpoint(tmp_path / "checkpoint.safetensors")
    with safetensors.safe_open(model_path, "pt") as file:
        assert json.loads(file.metadata()["cilbench"])["format"] == 4
    expected = json.loads((FIXTURES / "scores.json").read_text())
    np.testing.assert_allclose(
        cilbench.load_model(model_path, device="cpu").scores(IMAGES), expected, atol=1e-4
    )


def test_a_missing_or_different_checkpoint_is_refused(model_path, tmp_path):
    with pytest.raises(InputError, match=r"weights checkpoint\.safetensors, .* copy that file to"):
        cilbench.load_model(model_path, device="cpu")
    write_checkpoint(tmp_path / "checkpoint.safetensors", offset=1)
    with pytest.raises(InputError, match="needs weights with the digest"):
        cilbench.load_model(model_path, device="cpu")


@pytest.mark.parametrize(
    ("strategy", "changes"),
    [("simplecil", {"weights": "int8"}), ("finetune", {"weights": "int8", "accounting": "strict"})],
)
def test_a_model_file_holds_only_the_billed_tensors(run, tmp_path, strategy, changes):
    settings = get_tiny_vit_settings() | {"budget": "1MiB", "tasks": [2], "steps": 1, "validation": 0.1}
    result = run(strategy, **settings | changes, out=tmp_path, save_model=True).iloc[0]
    [path] = tmp_path.rglob("*.safetensors")
    stored_bytes = sum(tensor.nbytes for tensor in safetensors.torch.load_file(path).values())
    assert stored_bytes == result.tasks[-1]["bytes"]
    assert cilbench.load_model(path, device="cpu").scores(IMAGES).shape == (2, 2)
