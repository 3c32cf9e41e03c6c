"""Cloning between the saved models of a zoo."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
from sklearn.datasets import load_digits

import cilbench
from cilbench import InputError

SHORT_TRAINING = {"steps": 100, "batch_size": 32, "device": "cpu"}
IMAGES = np.round(load_digits().images[:50] * 255 / 16).astype(np.uint8)


def train_zoo_model(directory, classes, strategy="finetune", **settings):
    settings = {
        "tasks": [len(classes)],
        "class_order": classes,
        "backbone": "small6",
        "budget": "1MB",
        "precision": "fp32",
    } | settings
    cilbench.run(
        "quickstart",
        strategy=strategy,
        out=directory,
        save_model=True,
        progress=False,
        **SHORT_TRAINING | settings,
    )


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    directory = tmp_path_factory.mktemp("zoo")
    train_zoo_model(directory, [0, 1, 2, 3])
    train_zoo_model(directory, [4, 5, 6])
    train_zoo_model(directory, [7, 8, 9], backbone="small8")
    return directory


@pytest.fixture(scope="module")
def package(zoo, tmp_path_factory):
    before = {path: path.read_bytes() for path in zoo.glob("*.safetensors")}
    model = cilbench.clone(zoo, [9, 0, 4, 1, 5, 2], "digits", size=0.6, **SHORT_TRAINING | {"steps": 200})
    assert before == {path: path.read_bytes() for path in before}
    assert model.classes == [0, 1, 2, 3, 4, 5, 9] and min(model.accuracy("digits").values()) > 80
    np.save((directory := tmp_path_factory.mktemp("package")) / "scores.npy", model.scores(IMAGES))
    return model.save(directory)


def test_a_new_process_rebuilds_the_same_logits_from_a_package_with_no_source_weights(zoo, package, tmp_path):
    np.save(tmp_path / "images.npy", IMAGES)
    script = (
        "import sys, cilbench, numpy as np; model = cilbench.load_clone(*sys.argv[1:], device='cpu'); "
        "np.save('scores.npy', model.scores(np.load('images.npy')))"
    )
    subprocess.run([sys.executable, "-c", script, package, zoo], cwd=tmp_path, check=True)
    assert np.array_equal(np.load(tmp_path / "scores.npy"), np.load(package.parent / "scores.npy"))
    names = [name for name in safetensors.torch.load_file(package) if ".module." in name]
    assert names and not any(name.endswith(("weight", "bias")) for name in names)


def test_refit_restores_the_adapter_and_head_from_few_images(zoo, package):
    model = cilbench.load_clone(package, zoo, **SHORT_TRAINING | {"steps": 400})
    module_state = [tensor.clone() for tensor in model.network.branches[0].module.state_dict().values()]
    for clone in model.network.branches:
        for parameter in (*clone.head.parameters(), *clone.adapter.parameters()):
            parameter.data.normal_(0, 0.1)
    assert model.accuracy("digits")["cloned"] < 50
    model.refit("digits", images=15)
    assert model.accuracy("digits")["cloned"] > 75
    assert all(
        a.equal(b)
        for a, b in zip(module_state, model.network.branches[0].module.state_dict().values(), strict=True)
    )


def test_locality_is_highest_on_the_cloned_class(zoo, package):
    matrix = cilbench.load_clone(package, zoo, **SHORT_TRAINING).locality("digits")
    assert list(matrix.columns) == [4, 5, 9]
    assert np.mean([matrix[label][label] for label in matrix]) > max(
        matrix.loc[[0, 1, 2, 3]].mean().mean(), 0.3
    )


def test_the_command_compares_revokes_and_keeps_the_earlier_package(cli, zoo, tmp_path):
    common = f"clone {zoo} --data digits --set steps=20 --set batch_size=16 --out out"
    code, output, notes = cli(f"{common} --classes 0,1,4 --compare --format json")
    rows = json.loads(output)
    assert code == 0 and len(rows) == 4 and rows[0]["bytes"] < rows[1]["bytes"] and "at position" in notes
    [first], [_] = (list((tmp_path / "out").glob(pattern)) for pattern in ("*.safetensors", "*.png"))
    [revoked] = json.loads(cli(f"{common} --package {first} --revoke 4 --format json")[1])
    target = next(run for run in cilbench.load(zoo).itertuples() if run.class_order == [0, 1, 2, 3])
    assert revoked["cloned"] is None and revoked["original"] == pytest.approx(target.last_accuracy)
    assert first.exists() and cli(common)[0] == 2


def test_a_damaged_or_foreign_package_is_refused(zoo, package, tmp_path):
    content = package.read_bytes()
    for damaged in (
        content[:-9],
        content[:-1] + bytes([content[-1] ^ 1]),
        content.replace(b"[4, 5]", b"[5, 4]"),
        b"",
    ):
        (tmp_path / "bad").write_bytes(damaged)
        with pytest.raises(InputError, match="is damaged"):
            cilbench.load_clone(tmp_path / "bad", zoo)
    other = shutil.copytree(zoo, tmp_path / "other")
    next(path for path in other.glob("*.safetensors") if 9 in cilbench.load_model(path).classes).unlink()
    train_zoo_model(other, [7, 8, 9], backbone="small8", steps=2)
    with pytest.raises(InputError, match="made for other models: the zoo lacks its source"):
        cilbench.load_clone(package, other)
    with pytest.raises(InputError, match="classes of whole clones"):
        cilbench.load_clone(package, zoo).revoke([4])


@pytest.mark.parametrize(
    ("classes", "settings", "extra", "message"),
    [
        ([0, 11], {}, None, r"no model in the zoo has the classes \[11\]"),
        ([0, 1], {}, None, "nothing to clone"),
        ([0, 4], {"shar": 0.1}, None, "Did you mean 'share'"),
        ([0, 4], {"validation": True}, None, "trained on the validation images"),
        ([0, 4], {"size": 2}, None, "size has 2"),
        ([0, 4], {}, {"strategy": "icarl"}, "one backbone under a linear head"),
        ([0, 1, 2, 4, 7], {}, {"backbone": "parnet2"}, "cannot be a source: a Downsample layer"),
        ([0, 4], {}, {"image_size": 12}, "different shapes"),
    ],
)
def test_bad_input_is_refused(zoo, tmp_path, classes, settings, extra, message):
    if extra:
        train_zoo_model(tmp_path, [4, 7], steps=1, **extra)
    with pytest.raises(InputError, match=message):
        cilbench.clone([tmp_path, zoo], classes, "digits", **settings)


def test_a_package_of_format_1_opens_whole():
    directory = Path(__file__).parents[1] / "formats/1/zoo"
    model = cilbench.load_clone(*directory.glob("*.clone.safetensors"), directory, device="cpu")
    expected = json.loads((directory / "scores.json").read_text())
    assert model.classes == [0, 1, 2] and model.scores(IMAGES[:1])[0].tolist() == pytest.approx(
        expected, abs=1e-4
    )
