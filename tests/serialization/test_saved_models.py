"""Saved models and pretrained weights."""

import json
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from PIL import Image
from torch import nn

import cilbench
from cilbench.data import sources
from cilbench.networks import pretrained
from cilbench.networks.backbones import make_backbone
from cilbench.registry.discovery import get_builtin_strategies
from cilbench.training.augmentation import normalize
from cilbench.training.strategy import Rehearsal
from tests.support.builtins import get_small_settings
from tests.support.helpers import get_results, sum_billed_bytes
from tests.support.runs import measure_accuracy, run_and_save


@pytest.mark.parametrize("name", get_builtin_strategies())
def test_a_saved_model_has_the_ledgers_size_and_the_recorded_accuracy(run, tmp_path, name):
    row, path = run_and_save(run, tmp_path, name, precision="fp32", **get_small_settings(name))
    header = 8 + int.from_bytes(path.read_bytes()[:8], "little")
    names_of_encodings = sum_billed_bytes(row.tasks[-1], "other", "memory")  # They are in the header.
    assert path.stat().st_size - header == row.tasks[-1]["bytes"] - names_of_encodings
    assert measure_accuracy(cilbench.load_model(path)) == pytest.approx(row.last_accuracy)


def test_files_pillow_images_and_tensors_get_one_prediction(run, tmp_path):
    model, image = (
        cilbench.load_model(run_and_save(run, tmp_path, "icarl")[1]),
        sources.load("digits").test.images[0],
    )
    Image.fromarray(image[..., 0]).convert("RGB").save(tmp_path / "digit.png")
    forms = [
        image,
        tmp_path / "digit.png",
        Image.fromarray(image[..., 0]),
        torch.tensor(image).permute(2, 0, 1) / 255,
    ]
    assert len(np.unique(model.scores(forms), axis=0)) == 1
    with pytest.raises(cilbench.InputError, match="normalization"):
        model.predict([image - 0.5])


def test_a_model_scales_inputs_like_its_training_data(run, tmp_path):
    images, labels = np.random.default_rng(0).integers(2, size=(40, 8, 8), dtype=np.uint8), np.arange(40) % 2
    np.savez(tmp_path / "binary.npz", x_train=images, y_train=labels)
    row, path = run_and_save(run, tmp_path / "out", "replay", data=tmp_path / "binary.npz", tasks=[2])
    model = cilbench.load_model(path)
    expected = normalize(torch.from_numpy(255 * images[:2, None]))
    assert row.generated_split and np.allclose(model.apply(torch.clone, images[:2]), expected)


def test_a_users_model_needs_its_file_and_keeps_all_its_state(run, strategy_file, tmp_path):
    body = """
    def after_task(self, task):
        self.teacher = copy.deepcopy(self.network)
        self.notes = {"blob": b"abc", 3: np.arange(2.0), "box": Box(torch.ones(2))}
        self.teacher.head.bias.offset = torch.zeros(1)
        SHIFT[:] = [float(task.index)]
    def predict(self, images):
        scores = self.teacher(images) + self.teacher.head.bias.offset
        return scores.roll(int(SHIFT[0] + self.notes["box"].content.sum()), 1)
    """
    top = "import copy\nSHIFT = []\nclass Box:\n    def __init__(self, x):\n        self.content = x"
    row, path = run_and_save(run, tmp_path / "out", file := strategy_file(body, top), precision="fp32")
    with pytest.raises(cilbench.InputError, match="pass its file"):
        cilbench.load_model(path)
    model = cilbench.load_model(path, strategy=file)
    assert (
        measure_accuracy(model) == pytest.approx(row.last_accuracy) and model.strategy.notes["blob"] == b"abc"
    )
    assert (
        sum(tensor.nbytes for tensor in safetensors.torch.load_file(path).values()) <= row.tasks[-1]["bytes"]
    )


def test_a_model_keeps_its_defaults_and_warns_about_edited_code(run, strategy_file, tmp_path, monkeypatch):
    path = run_and_save(run, tmp_path / "out", file := strategy_file("scale = 1"), tasks=[3])[1]
    with warnings.catch_warnings(action="error"):
        model = cilbench.load_model(path, strategy=strategy_file("scale = 1  # A comment."))
    monkeypatch.setattr(Rehearsal, "classifier", "nearest-mean")
    assert model.strategy.classifier == "linear"
    strategy_file("scale = 2")
    with pytest.warns(UserWarning, match="the code of 'mine' has changed"):
        cilbench.load_model(path, strategy=file)


def test_a_variable_that_cannot_be_saved_is_refused_only_if_the_run_changes_it(run, strategy_file, tmp_path):
    top = "import pathlib\nACTIVATIONS = {'relu': F.relu}"
    body = "def after_task(self, task, log=pathlib.Path('log')):\n    ACTIVATIONS['relu'] = F."
    row, path = run_and_save(
        run, tmp_path / "out", file := strategy_file(body + "relu", top), tasks=[3], precision="fp32"
    )
    assert measure_accuracy(cilbench.load_model(path, strategy=file)) == pytest.approx(row.last_accuracy)
    with pytest.raises(cilbench.InputError, match=r"mine:ACTIVATIONS.relu is a function"):
        run_and_save(run, tmp_path / "other", strategy_file(body + "silu", top))


def test_what_cannot_be_saved_is_refused_before_training(run, strategy_file, tmp_path):
    with pytest.raises(cilbench.InputError, match="activation is a function"):
        run_and_save(
            run, tmp_path / "out", strategy_file("def after_task(self, task):\n    self.activation = F.relu")
        )
    assert not (tmp_path / "out").exists()


def test_asking_for_the_model_later_keeps_the_record(run, tmp_path):
    run(out=tmp_path)
    [record] = tmp_path.glob("*.record.json")
    before = record.read_bytes()
    assert run_and_save(run, tmp_path, "replay")[1].exists() and record.read_bytes() == before


def test_a_damaged_model_or_one_that_names_other_classes_is_refused(run, tmp_path):
    path = run_and_save(run, tmp_path, "replay")[1]
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["cilbench"])
    header["attributes"]["network"]["class"] = "pathlib.Path"
    safetensors.torch.save_file(
        safetensors.torch.load_file(path), other := tmp_path / "other", {"cilbench": json.dumps(header)}
    )
    path.write_bytes(path.read_bytes()[:-9])
    for file, message in ((path, "expected a complete safetensors"), (other, "unknown type pathlib.Path")):
        with pytest.raises(cilbench.InputError, match=message):
            cilbench.load_model(file)


@pytest.mark.parametrize(("name", "channels"), [("resnet18", 3), ("resnet18", 1), ("resnet50", 3)])
def test_torchvisions_weights_give_torchvisions_features(tmp_path, name, channels):
    torch.manual_seed(0)
    reference = getattr(torchvision.models, name)().eval()
    torch.save(reference.state_dict(), tmp_path / "weights.pth")
    backbone = make_backbone(name, (channels, 64, 64))
    pretrained.load_pretrained_weights(
        backbone, pretrained.cache_pretrained_weights(str(tmp_path / "weights.pth"), name, (channels, 64, 64))
    )
    ported, reference.fc = nn.Sequential(*backbone.blocks).eval(), nn.Identity()
    images = torch.randint(256, (2, channels, 64, 64), dtype=torch.uint8)
    inputs = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))(
        images.expand(-1, 3, -1, -1) / 255
    )
    ported[0][0].conv.padding = reference.conv1.padding = (0, 0)  # Zeros stand for another color in each.
    torch.testing.assert_close(ported(normalize(images)), reference(inputs), rtol=1e-3, atol=1e-3)


def test_a_timm_name_is_loaded_through_timm(monkeypatch):
    timm = pytest.importorskip("timm")
    model, calls = timm.create_model("resnet18.a1_in1k"), []
    monkeypatch.setattr(
        timm, "create_model", lambda *name, pretrained: calls.append((*name, pretrained)) or model
    )
    backbone = make_backbone("resnet18", (3, 32, 32))
    pretrained.load_pretrained_weights(
        backbone, pretrained.cache_pretrained_weights("resnet18.a1_in1k", "resnet18", (3, 32, 32))
    )
    assert calls == [("resnet18.a1_in1k", True)]
    assert backbone.blocks[7].shortcut.conv.weight.equal(model.layer4[0].downsample[0].weight)


def test_pretrained_runs_start_from_the_weights_pay_for_them_and_are_labelled(run, tmp_path):
    path = run_and_save(run, tmp_path / "first", "memo", tasks=[10], steps=150)[1]
    settings = {"tasks": [5], "steps": 30, "learning_rate": 1e-6}
    scratch, warm = run("icarl", **settings).iloc[0], run("icarl", pretrained=path, **settings).iloc[0]
    assert warm.last_accuracy > scratch.last_accuracy + 10 and warm.id != scratch.id
    assert warm.pretrained.startswith(path.name) and get_results(warm)[0][2] == get_results(scratch)[0][2]
    for settings, message in (
        ({"pretrained": path, "backbone": "small3"}, "do not fit small3"),
        ({"pretrained": "resnet18.a1_in1k"}, "for resnet18, not small2"),
        ({"pretrained": tmp_path / "absent.pt"}, "absent.pt cannot be read"),
    ):
        with pytest.raises(cilbench.InputError, match=message):
            run(**settings)
