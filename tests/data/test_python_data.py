"""Data from Python objects, and runs on data other than the digits."""

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset
from torchvision import datasets, transforms

import cilbench
from cilbench import InputError
from cilbench.data import sources
from cilbench.data.scenario import Scenario
from cilbench.quiet import suppress_avalanche_warnings
from cilbench.training.augmentation import normalize
from tests.support.helpers import get_results, make_noise, write_parquet
from tests.support.layouts import (
    CLASSES,
    NUMBERS,
    SPLITS,
    assert_official_split,
    encode_image,
    load_data,
    write_file,
    write_tree,
)


def test_a_pair_of_tensor_data_sets():
    pair = [
        TensorDataset(
            torch.from_numpy(np.stack([sample.image for sample in samples])).permute(0, 3, 1, 2) / 255,
            torch.tensor([NUMBERS[sample.label] for sample in samples]),
        )
        for samples in SPLITS.values()
    ]
    assert_official_split(load_data(pair), NUMBERS)


def test_a_torchvision_data_set_must_not_augment_or_normalize(tmp_path):
    directory = write_tree(tmp_path) / "train"
    assert len(load_data(datasets.ImageFolder(directory)).train.labels) == 24
    normalization = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])
    for transform, message in (
        (normalization, "normalization"),
        (transforms.RandomCrop(8), "random transforms"),
    ):
        with pytest.raises(InputError, match=message):
            load_data(datasets.ImageFolder(directory, transform))


def test_an_avalanche_benchmark_defines_the_tasks(run, tmp_path):
    with suppress_avalanche_warnings():
        from avalanche.benchmarks import nc_benchmark

    root = write_tree(tmp_path)
    to_tensor = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])
    benchmark = nc_benchmark(
        *(datasets.ImageFolder(root / split) for split in SPLITS),
        n_experiences=2,
        task_labels=False,
        fixed_class_order=[2, 0, 1],
        per_exp_classes={0: 1, 1: 2},
        train_transform=transforms.Compose([transforms.RandomHorizontalFlip(), to_tensor]),
        eval_transform=to_tensor,
    )
    row = run(data=benchmark, tasks=None).iloc[0]
    assert [task["classes"] for task in row.tasks] == [[2], [0, 1]]
    assert get_results(row) == get_results(
        run(data=root, tasks=[1, 2], class_order=[CLASSES[2], *CLASSES[:2]]).iloc[0]
    )
    assert benchmark.train_stream[0].dataset[0][0].min() < 0  # The caller's benchmark is unchanged.


def test_a_scenario_is_an_avalanche_benchmark():
    digits = sources.load("digits")
    scenario = Scenario(digits, [[7, 2, 9, 0, 4], [1], [8, 3, 5]])
    stream = scenario.benchmark.train_stream
    assert [sorted(experience.classes_in_this_experience) for experience in stream] == [
        [0, 1, 2, 3, 4],
        [5],
        [6, 7, 8],
    ]
    images, labels = scenario.get_train_data(1)
    assert np.array_equal(images.permute(0, 2, 3, 1), digits.train.images[digits.train.labels == 1])
    image, label, _ = stream[1].dataset[0]
    assert image.allclose(normalize(images)[0], atol=1e-6) and label == labels[0] == 5
    assert next(scenario.iterate_test_data(1)).labels.unique().tolist() == list(range(6))


def test_class_names_give_the_same_results_as_numbers_and_are_recorded(run, tmp_path):
    settings = {"tasks": [2, 1], "steps": 2}
    splits = {
        split: [s._replace(label=NUMBERS[s.label]) for s in samples] for split, samples in SPLITS.items()
    }
    numbered = run(data=write_tree(tmp_path / "a", splits), class_order=[10, 0, 2], **settings).iloc[0]
    named = run(data=write_tree(tmp_path / "b"), class_order=[CLASSES[2], *CLASSES[:2]], **settings).iloc[0]
    assert get_results(named) == get_results(numbered) and named.tasks[1]["classes"] == ["café au lait"]


def test_photos_are_stored_and_billed_at_224_pixels(tmp_path):
    for number in range(8):
        size = 230 + 20 * number, 400 - 15 * number
        path = tmp_path / f"{('train', 'val')[number > 5]}/{number % 2}/{number}.JPEG"
        write_file(path, encode_image(make_noise(1, (*size, 3), number)[0], "jpeg"))
    settings = {"tasks": [1, 1], "epochs": 1, "backbone": "convnet4", "budget": 4 * 1_497_600 + 4 * 150_528}
    [row] = cilbench.run(
        "imagenet100-paper", data=tmp_path, strategy="memo", out=tmp_path / ".out", progress=False, **settings
    ).itertuples()
    assert load_data(tmp_path).dataset_info.shape == (3, 224, 224) and row.status == "done"
    assert {"attribute": "memory", "kind": "exemplars", "bytes": 4 * 150_528} in row.tasks[-1]["ledger"]


def test_grayscale_non_square_images_with_gaps_in_their_labels(run, tmp_path):
    labels = [2] * 3 + [5] * 30 + [11] * 30
    write_parquet(tmp_path / "data/train.parquet", make_noise(63, (10, 14)), labels, ("image", "label"))
    write_parquet(tmp_path / "data/test.parquet", make_noise(3, (10, 14), 1), [2, 5, 11], ("image", "label"))
    result = run("icarl", data=tmp_path, tasks=[1, 2], class_order=[2, 11, 5], budget=12_000).iloc[0]
    first, last = result.tasks
    assert (first["classes"], first["exemplars"], last["classes"]) == ([2], 3, [11, 5])
    assert last["top5_accuracy"] is None and last["bytes"] > 12_000 - 142
    assert {"attribute": "memory", "kind": "exemplars", "bytes": 140 * last["exemplars"]} in last["ledger"]
