"""Built-in data sets, and their recognition by content."""

import gzip
import hashlib
import http.server
import os
import pickle
import struct
import threading
from functools import partial

import numpy as np
import pytest
import torchvision
from sklearn.datasets import load_digits

from cilbench import InputError
from cilbench.data import known, sources
from cilbench.data.splits import make_holdout_mask
from cilbench.suites.loader import load_suite
from tests.support.helpers import get_labeled_images, get_results, make_noise, make_sorted_pairs
from tests.support.layouts import load_data, write_tree

CIFAR100 = os.environ.get("CILBENCH_TEST_CIFAR100")
DIGIT_NAMES = np.array(["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"])


def write_copy(path, data, convert_labels=np.asarray):
    """Write the data set `data` to an .npz file in reverse row order."""
    splits = {"train": data.train, "test": data.test}
    arrays = {f"x_{name}": split.images[::-1] for name, split in splits.items()}
    np.savez(
        path, **arrays, **{f"y_{name}": convert_labels(split.labels[::-1]) for name, split in splits.items()}
    )
    return path


def test_the_digits_keep_their_digest():
    digits = load_data("digits")
    assert digits.digest == "3dc7beff2d0cb7f5" and not digits.generated_split
    assert known.measure_dataset("digits", digits) == known.get_known_datasets()["digits"]


def test_the_digits_from_a_file_are_the_same_run(run, tmp_path):
    named, copied = run().iloc[0], run(data=write_copy(tmp_path / "mine.npz", load_data("digits"))).iloc[0]
    assert copied.id == named.id and get_results(copied) == get_results(named)


def test_the_digits_in_their_original_range_are_recognized(tmp_path):
    original = load_digits()
    is_test = np.array(
        [(original.target[:index] == label).sum() % 4 == 0 for index, label in enumerate(original.target)]
    )
    arrays = {"x_train": original.images[~is_test], "y_train": original.target[~is_test]}
    np.savez(tmp_path / "uci.npz", **arrays, x_test=original.images[is_test], y_test=original.target[is_test])
    data = load_data(tmp_path / "uci.npz")
    assert (data.name, data.digest) == ("digits", load_data("digits").digest)


@pytest.mark.parametrize("options", [{}, {"image_size": 12}, {"test_crop": 0.75}])
def test_a_known_data_set_with_class_names_takes_its_class_numbers(tmp_path, options):
    file = write_copy(tmp_path / "named.npz", load_data("digits"), DIGIT_NAMES.take)
    suite = load_suite("quickstart", {"data": file, "tasks": [2], "class_order": ["nine", 4], **options})
    data = suite.image_set
    assert (data.name, data.digest) == ("digits", load_data("digits", **options).digest)
    assert data.class_names == DIGIT_NAMES.tolist() and suite.get_task_classes(data.dataset_info, 0) == [
        [9, 4]
    ]


def test_a_known_data_set_with_other_class_numbers_keeps_them(tmp_path):
    data = load_data(write_copy(tmp_path / "shifted.npz", load_data("digits"), lambda labels: labels + 1))
    assert data.name == "shifted" and data.classes == list(range(1, 11))


@pytest.mark.parametrize("augmentation", [None, ["flip"]])
def test_other_data_is_flipped_only_on_request(run, tmp_path, augmentation):
    row = run(data=write_tree(tmp_path / "cifar100"), tasks=[3], augmentation=augmentation).iloc[0]
    assert ("flip" in row.recipe["augmentation"]) == bool(augmentation)


def test_mnist_downloads_from_a_mirror_and_is_then_recognized(tmp_path, monkeypatch):
    images, resources = make_noise(4, (28, 28)), []
    for split in ("train", "t10k"):
        for name, content in (
            (f"{split}-images-idx3-ubyte.gz", struct.pack(">4i", 2051, 4, 28, 28) + images.tobytes()),
            (f"{split}-labels-idx1-ubyte.gz", struct.pack(">2i", 2049, 4) + bytes([0, 1, 2, 3])),
        ):
            (tmp_path / name).write_bytes(gzip.compress(content))
            resources.append((name, hashlib.md5((tmp_path / name).read_bytes()).hexdigest()))
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("CILBENCH_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(torchvision.datasets.MNIST, "resources", resources)
        address = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setattr(torchvision.datasets.MNIST, "mirrors", [f"{address}absent/"])
        with pytest.raises(InputError, match=r"mnist could not be downloaded.*--data"):
            sources.load("mnist")
        monkeypatch.setattr(torchvision.datasets.MNIST, "mirrors", [address])
        downloaded = sources.load("mnist")
        server.shutdown()
    assert get_labeled_images(downloaded) == make_sorted_pairs(images, range(4)) and not downloaded.mirrorable
    assert sources.load(str(tmp_path / "cache/downloads")).digest == downloaded.digest
    assert load_data(write_copy(tmp_path / "copy.npz", downloaded)).name == "mnist"


@pytest.mark.parametrize(("name", "key"), [("cifar10", "labels"), ("cifar100", "fine_labels")])
def test_cifar_opens_from_torchvisions_directory(tmp_path, monkeypatch, name, key):
    download, images = sources.DOWNLOADS[name], make_noise(2, (32, 32, 3))
    reader = getattr(torchvision.datasets, download.torchvision_class)
    content = {
        "data": images.transpose(0, 3, 1, 2).reshape(2, -1),
        key: [1, 0],
        reader.meta["key"]: ["a", "b"],
    }
    (tmp_path / download.subdirectory).mkdir()
    with pytest.raises(InputError, match="could not be read"):
        sources.load(str(tmp_path))
    (tmp_path / download.subdirectory / "batch").write_bytes(pickle.dumps(content))
    for files in ("train_list", "test_list"):
        monkeypatch.setattr(reader, files, [["batch", None]])
    monkeypatch.setattr(reader, "meta", reader.meta | {"filename": "batch", "md5": None})
    data = sources.load(str(tmp_path / download.subdirectory))
    assert get_labeled_images(data) == make_sorted_pairs(images, [1, 0])
    assert data.name == name and data.mirrorable


@pytest.mark.skipif(not CIFAR100, reason="set CILBENCH_TEST_CIFAR100 to a directory with CIFAR-100")
def test_real_cifar100(run):
    data = sources.load(CIFAR100)
    assert (
        data.dataset_info.counts == sources.get_known_dataset_info("cifar100").counts
        and len(data.test.labels) == 10_000
    )
    assert (data.name, data.digest, data.mirrorable) == ("cifar100", "5e4b615457e88b89", True)
    assert data.copy_groups == sources.get_known_dataset_info("cifar100").copy_groups
    moved = data.dataset_info.make_validation_mask(0.1) != make_holdout_mask(data.train.labels, 0.1)
    assert moved.sum() == 4
    assert data.train.images.mean((0, 1, 2)) / 255 == pytest.approx([0.50707516, 0.48654887, 0.44091784])
    settings = {"tasks": [5, 5], "steps": 100, "batch_size": 32, "backbone": "small8", "validation": True}
    result = run("icarl", data=CIFAR100, budget="1MiB", **settings).iloc[0]
    assert result.tasks[0]["classes"] == [68, 56, 78, 8, 23]
    assert result.last_accuracy > 35
