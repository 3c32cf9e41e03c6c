"""The `data` command and the two-line summary."""

import json

import numpy as np
import pytest
from PIL import Image

import cilbench
from cilbench.suites.loader import load_suite
from tests.support.layouts import TEST, TRAIN, load_data, write_file, write_tree


@pytest.fixture
def photos(tmp_path):
    copies = [sample._replace(name=f"copy-{sample.name}") for sample in TRAIN[:15:3]]
    write_file(tmp_path / "photos/notes\x1b.txt", "")
    return write_tree(tmp_path / "photos", {"train": TRAIN + copies, "eval": TEST})


def test_the_command_prints_what_was_understood(cli, photos):
    code, output, _ = cli("data photos")
    assert code == 0
    assert output.splitlines() == [
        f"data           photos, digest {load_data(photos).digest}",
        "layout         image directories (CLASS/image)",
        "classes        3: 'apple', 'café au lait', 'train'",
        "images         35 training, 21 test",
        "split          trains on 'train', tests on 'eval'",
        "shape          8x12 RGB, not flipped by default",
        "pixel range    0 to 255 (uint8)",
        "imbalance      10 to 15 training images per class (ratio 1.50)",
        "duplicates     5 in the training split; 0.0% of the test images are also training images",
        "skipped files  1: 'notes\\x1b.txt'",
    ]


def test_the_command_takes_suite_keys_and_prints_json(cli, photos):
    summary = json.loads(cli("data photos --set test_split=generated --set image_size=16 --format json")[1])
    assert summary["generated_split"] and summary["shape"] == [3, 16, 16]
    assert summary["train_images"] + summary["test_images"] == 35


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--set test_splt=eval", "Did you mean 'test_split'"),
        ("--set image_size=2", "image_size has 2"),
        ("--sheet samples.gif", "ends in .png"),
    ],
)
def test_invalid_arguments_are_refused(cli, photos, arguments, message):
    code, _, errors = cli(f"data photos {arguments}")
    assert code == 2 and message in errors


def test_the_sample_sheet_has_a_row_of_images_for_each_class(tmp_path):
    cilbench.describe_data("digits", sheet=tmp_path / "new/samples.png")
    sheet, digits = np.asarray(Image.open(tmp_path / "new/samples.png")), load_data("digits").train
    assert sheet.shape == (10 * 68, 190 + 8 * 68, 3)
    for label in (0, 9):
        cell = sheet[68 * label :, 190 + 68 :][:64:8, :64:8, :1]
        assert np.array_equal(cell, digits.images[digits.labels == label][1])


def test_the_two_line_summary(photos):
    assert load_suite("quickstart", {"data": photos, "test_split": "eval"}).format_data_summary() == [
        "Data: photos: image directories (CLASS/image), 3 classes ('apple', 'café au lait', 'train'), "
        "8x12 RGB, not flipped by default",
        "Split: 35 training images, 21 test images; trains on 'train', tests on 'eval'; skipped files: 1",
    ]
    assert load_suite("cifar100-cpu").format_data_summary() == [
        "Data: cifar100: 100 classes (0, 1, 2, ...), 32x32 RGB, flipped by default",
        "Split: 50,000 training images; official test split",
    ]


def test_a_run_prints_the_summary_and_reports_a_generated_split(cli, photos, tmp_path):
    settings = "--set test_split=generated --set tasks=[3] --set steps=2 --set backbone=small2 --out out"
    code, output, errors = cli(
        f"run quickstart --data photos --strategy finetune --budget 1MiB --seed 0 {settings}"
    )
    assert code == 0 and "generated with test_share=0.2, split_seed=0; 'eval' unused" in errors
    assert "generated split" in output and "test set" not in output
    assert cilbench.load(tmp_path / "out").generated_split.all()
