"""The layouts of public data sets, as they unpack."""

import shutil
import unicodedata

import pytest
from PIL import Image

from cilbench import InputError
from cilbench.suites.loader import load_suite
from tests.support import layouts
from tests.support.helpers import get_labeled_images, make_noise, write_parquet
from tests.support.layouts import (
    CLASSES,
    EXTRA,
    NUMBERS,
    SPLITS,
    TEST,
    TRAIN,
    assert_official_split,
    encode_image,
    load_data,
    make_samples,
    write_file,
    write_lines,
    write_table,
    write_tree,
)


@pytest.mark.parametrize("entry", ["", "unpacked", "unpacked/images"])
@pytest.mark.parametrize("write", [layouts.write_cub, layouts.write_food101, layouts.write_csv_files])
def test_cub200_food101_and_mini_imagenet_have_their_official_splits(tmp_path, write, entry):
    write(tmp_path / "unpacked")
    write_file(tmp_path / "attributes.txt", "1 has_bill_shape::curved")
    assert_official_split(load_data(tmp_path / entry))


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("train_test_split.txt", lambda lines: lines[1:], "image id 51 is in only one of"),
        ("train_test_split.txt", lambda lines: ["51 2", *lines[1:]], "line 1, has '2'; expected 1"),
        ("image_class_labels.txt", lambda lines: ["1 9", *lines[1:]], "line 1, has '9'; expected a class id"),
        ("images.txt", lambda lines: lines + lines[:1], "line 52.*expected a unique id"),
    ],
)
def test_inconsistent_cub200_lists_are_refused(tmp_path, name, edit, message):
    file = layouts.write_cub(tmp_path) / name
    write_lines(file, edit(file.read_text().splitlines()))
    with pytest.raises(InputError, match=message):
        load_data(tmp_path)


def test_few_shot_lists_with_disjoint_classes_are_pooled(tmp_path):
    names = "train", "val", "test"
    layouts.write_csv_files(tmp_path, {name: make_samples(10, i, [f"n0{i}"]) for i, name in enumerate(names)})
    data = load_data(tmp_path)
    assert data.dataset_info.counts == {"n00": 8, "n01": 8, "n02": 8}
    assert data.generated_split and "no class in common" in data.split_description
    (tmp_path / "val.csv").unlink()
    with pytest.raises(InputError, match="'n02', which no training image has"):
        load_data(tmp_path)


def test_imagenet100_lists_select_from_the_full_tree(tmp_path):
    write_tree(tmp_path, {"train": TRAIN + make_samples(2, 3, ["other"]), "val": TEST})
    for split, samples in (("train", TRAIN), ("val", TEST)):
        lines = (f"{split}/{s.label}/{s.name} {NUMBERS[s.label]}" for s in samples)
        write_lines(tmp_path / f"{split}_100.txt", lines)
    assert_official_split(data := load_data(tmp_path), NUMBERS)
    assert data.skipped_files == ["train/other/3x0.png", "train/other/3x1.png"]


def test_label_files_beside_flat_split_directories(tmp_path):
    for split, samples in SPLITS.items():
        renamed = [sample._replace(name=f"{index}.png") for index, sample in enumerate(samples)]
        write_tree(tmp_path, {split: renamed}, "{split}/{name}")
        write_lines(
            tmp_path / f"{split}_labels.csv", ["file,class", *(f"{s.name},{s.label}" for s in renamed)]
        )
    assert_official_split(load_data(tmp_path))
    assert_official_split(load_data(tmp_path / "train_labels.csv"))


def test_medmnist(tmp_path):
    layouts.write_npz_file(tmp_path, SPLITS | {"val": EXTRA})
    assert_official_split(load_data(tmp_path / "arrays.npz"))


def test_imagenet_r_gets_a_generated_split(tmp_path):
    write_tree(tmp_path, pattern="imagenet-r/{label}/{name}")
    write_file(tmp_path / "imagenet-r/README.txt", "ImageNet-R\nn01443537 goldfish\n")
    data = load_data(tmp_path)
    assert data.generated_split and data.split_description == "generated with test_share=0.2, split_seed=0"
    assert (len(data.train.labels), len(data.test.labels), data.classes) == (42, 9, list(CLASSES))
    assert load_data(tmp_path, split_seed=1).digest != data.digest


def test_tiny_imagenet(tmp_path):
    labels = {label: f"n0{number}" for label, number in NUMBERS.items()}
    write_tree(
        tmp_path, {"train": [s._replace(label=labels[s.label]) for s in TRAIN]}, "train/{label}/images/{name}"
    )
    write_tree(tmp_path, {"val": TEST, "test": EXTRA}, "{split}/images/{name}")
    write_lines(tmp_path / "train/n00/n00_boxes.txt", ["0x0.png\t0\t0\t1\t1"])
    lines = [f"{sample.name}\t{labels[sample.label]}\t0\t0\t1\t1" for sample in TEST]
    write_lines(tmp_path / "val/val_annotations.txt", lines)
    assert_official_split(before := load_data(tmp_path), labels)
    write_lines(tmp_path / "val/val_annotations.txt", [lines[0].replace("n00", "n02"), *lines[1:]])
    assert load_data(tmp_path).digest != before.digest


@pytest.mark.parametrize(
    "pattern",
    [
        "{split}/{split}/{label}/{name}",
        "images/{split}/{label}/{name}",
        "{split}/images/{label}/{name}",
        "{split}/{label}/video-{name}/0.png",
        "{label}/{split}/{name}",
        "{label}/{split}_{name}",
    ],
)
def test_splits_at_any_level_of_a_tree(tmp_path, pattern):
    assert_official_split(load_data(write_tree(tmp_path, pattern=pattern)))


def test_a_list_without_a_split_column_takes_the_splits_of_its_paths(tmp_path):
    write_tree(tmp_path, pattern="{split}/{name}")
    rows = [f"{split}/{s.name},{s.label}" for split, samples in SPLITS.items() for s in samples]
    write_lines(tmp_path / "labels.csv", ["path,label", *rows])
    assert_official_split(load_data(tmp_path))


@pytest.mark.parametrize("name", ["test.zip", "splits.json", "meta/val.mat", "test/README.md"])
def test_an_unreadable_sign_of_a_split_is_refused(tmp_path, name):
    write_file(write_tree(tmp_path, {"train": TRAIN}) / name, "content")
    with pytest.raises(InputError, match="may define a test split"):
        load_data(tmp_path)
    assert load_data(tmp_path, test_split="generated").generated_split


def test_a_training_list_beside_a_test_directory_does_not_replace_it(tmp_path):
    write_lines(write_tree(tmp_path) / "train.txt", (f"train/{s.label}/{s.name} {s.label}" for s in TRAIN))
    assert_official_split(load_data(tmp_path))
    with pytest.raises(InputError, match="'test', which may define a test split"):
        load_data(tmp_path / "train.txt")


def test_a_partial_list_beside_class_directories_is_refused(tmp_path):
    write_tree(tmp_path, pattern="{label}/{name}")
    write_lines(tmp_path / "errors.csv", ["path,label", *(f"{s.label}/{s.name},{s.label}" for s in TEST)])
    with pytest.raises(InputError, match=r"both class directories and the lists 'errors.csv'"):
        load_data(tmp_path)
    assert len(load_data(tmp_path, label_column="level1").train.labels) == 42


def get_domains(data):
    return {
        image.tobytes(): data.domain_names[domain]
        for split in (data.train, data.test)
        for image, domain in zip(split.images, split.domains, strict=True)
    }


DOMAINS = {sample.name: ("photo", "sketch")[index % 2] for index, sample in enumerate(TRAIN + TEST)}
EXPECTED_DOMAINS = {sample.image.tobytes(): DOMAINS[sample.name] for sample in TRAIN + TEST}


def write_domains(root, pattern):
    for domain in set(DOMAINS.values()):
        splits = {
            split: [s for s in samples if DOMAINS[s.name] == domain] for split, samples in SPLITS.items()
        }
        write_tree(root, splits, pattern.replace("DOMAIN", domain))
    return root


@pytest.mark.parametrize("pattern", ["DOMAIN/{label}/{name}", "DOMAIN/images/{label}/{name}"])
def test_a_domain_tree_keeps_its_domains(tmp_path, pattern):
    data = load_data(write_domains(tmp_path, pattern))
    assert data.classes == list(CLASSES) and get_domains(data) == EXPECTED_DOMAINS
    assert len(set(zip(data.test.labels, data.test.domains, strict=True))) == 6


@pytest.mark.parametrize("pattern", ["{split}/DOMAIN/{label}/{name}", "DOMAIN/{split}/{label}/{name}"])
def test_a_domain_tree_keeps_its_splits(tmp_path, pattern):
    assert_official_split(data := load_data(write_domains(tmp_path, pattern)))
    assert get_domains(data) == EXPECTED_DOMAINS


def test_domainnet_lists(tmp_path):
    write_domains(tmp_path, "DOMAIN/{label}/{name}")
    for split, samples in SPLITS.items():
        for domain in ("photo", "sketch"):
            lines = [
                f"{domain}/{s.label}/{s.name} {NUMBERS[s.label]}"
                for s in samples
                if DOMAINS[s.name] == domain
            ]
            write_lines(tmp_path / f"{domain}_{split}.txt", lines)
    assert_official_split(data := load_data(tmp_path), NUMBERS)
    assert get_domains(data) == EXPECTED_DOMAINS
    photos = load_data(tmp_path / "photo_train.txt")
    assert (len(photos.train.labels), len(photos.test.labels), photos.domain_names) == (15, 11, [])
    with pytest.raises(InputError, match=r"has 'photo_test.txt', which may define a test split"):
        load_data(tmp_path / "photo")


def test_an_ambiguous_two_level_tree_is_refused_and_label_column_settles_it(tmp_path):
    write_domains(tmp_path, "{split}/{label}/DOMAIN/{name}")
    with pytest.raises(InputError, match=r"label_column to level1 \('apple'.*level2 \('photo'"):
        load_data(tmp_path)
    assert_official_split(load_data(tmp_path, label_column="level1"))
    assert load_data(tmp_path, label_column="level2").domain_names == list(CLASSES)
    assert load_data(tmp_path, label_column="level1/level2").classes[:2] == ["apple/photo", "apple/sketch"]


def test_stray_files_and_other_encodings_do_not_change_a_tree(tmp_path):
    root = write_tree(tmp_path / "My data")
    files = sorted(root.glob("train/apple/*.png"))
    write_file(files[0], encode_image(Image.open(files[0]).convert("RGBA")))
    exif = Image.Exif()
    exif[0x0112] = 6
    write_file(files[1], encode_image(Image.open(files[1]).transpose(Image.Transpose.ROTATE_90), exif=exif))
    for file, (name, image_format) in zip(
        files[2:], {"über.BMP": "bmp", "a.tga": "tga", "b": "png"}.items(), strict=False
    ):
        write_file(file.with_name(name), encode_image(Image.open(file), image_format))
        file.unlink()
    for name in (".DS_Store", "train/apple/Thumbs.db", "train/apple/._0.png", "notes.txt"):
        write_file(root / name, "stray")
    for name in ("train/apple/.ipynb_checkpoints/0.png", "../__MACOSX/x/0.png", "preview.png"):
        write_file(root / name, encode_image(make_noise(1)[0]))
    (root / "train/apple/cycle").symlink_to(root / "train/apple")
    (root / "test" / CLASSES[1]).rename(root / "test" / unicodedata.normalize("NFD", CLASSES[1]))
    assert_official_split(data := load_data(tmp_path))
    assert data.skipped_files == [
        f"My data/{name}" for name in ("notes.txt", "preview.png", "train/apple/Thumbs.db")
    ]


def test_a_jpeg_without_a_suffix_is_read(tmp_path):
    write_file(write_tree(tmp_path) / "train/apple/download", encode_image(EXTRA[0].image, "jpeg"))
    assert load_data(tmp_path).dataset_info.counts["apple"] == 11


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: write_file(root / "train/apple/0x0.png", "<html>"), "0x0.png cannot be read"),
        (
            lambda root: write_file(root / "test/apple/x.png", encode_image(EXTRA[0].image)[:90]),
            "x.png cannot be",
        ),
        (lambda root: write_file(root / "train/apple/x.HEIC", ""), "x.HEIC is in a format"),
        (lambda root: (root / "train/apple/x.png").symlink_to("absent"), "x.png is a broken symbolic link"),
        (lambda root: (root / "train/pear").symlink_to("absent"), "pear is a broken symbolic link"),
        (lambda root: (root / "train/pear").mkdir(), "pear has no images"),
        (
            lambda root: (root / "test/apple").rename(root / "test/pear"),
            "'pear', which no training image has",
        ),
        (
            lambda root: write_file(root / "train/apple/x.png", encode_image(Image.new("1", (9000, 9000)))),
            "the limit",
        ),
    ],
)
def test_a_damaged_tree_is_refused(tmp_path, damage, message):
    damage(write_tree(tmp_path))
    with pytest.raises(InputError, match=message):
        load_data(tmp_path)


def test_an_unlabeled_test_split_yields_to_the_validation_split(tmp_path):
    tree = write_tree(
        write_tree(tmp_path / "tree", {"train": TRAIN, "val": TEST}), {"test": EXTRA}, "test/{name}"
    )
    parquet = layouts.write_parquet_files(tmp_path / "parquet", {"train": TRAIN, "val": TEST})
    write_table(parquet / "test.parquet", [sample._replace(label=-1) for sample in EXTRA])
    lists = layouts.write_csv_files(tmp_path / "lists", {"train": TRAIN, "val": TEST, "test": EXTRA})
    write_lines(lists / "test.csv", ["filename", *(sample.name for sample in EXTRA)])
    for root in (tree, parquet, lists):
        assert_official_split(load_data(root))
    shutil.rmtree(tree / "val")
    with pytest.raises(InputError, match=r"the split 'test' of .* has no labels"):
        load_data(tree)


@pytest.mark.parametrize("make_cell", [str, lambda path: {"bytes": None, "path": path}])
def test_parquet_with_image_paths(tmp_path, make_cell):
    write_tree(tmp_path, pattern="files/{name}")
    for split, samples in SPLITS.items():
        write_table(
            tmp_path / f"{split}.parquet", samples, image=[make_cell(f"files/{s.name}") for s in samples]
        )
    assert_official_split(before := load_data(tmp_path))
    write_file(tmp_path / "files" / TRAIN[0].name, encode_image(EXTRA[0].image))
    assert load_data(tmp_path).digest != before.digest


def test_classes_with_one_classlabel_name_stay_separate(tmp_path):
    file = write_table(tmp_path / "all.parquet", TRAIN, ["crane", "Crane", *CLASSES], label=[0, 1, 2] * 10)
    assert load_data(file).classes == ["Crane (1)", "apple", "crane (0)"]


def test_a_relative_path_is_not_a_builtin_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tree(tmp_path / "digits")
    write_file(
        tmp_path / "suite.toml", 'data = "./digits"\ntasks = [3]\nstrategies = "replay"\nbudgets = "1MiB"'
    )
    assert_official_split(load_suite("suite.toml").image_set)
    for data in ("./digits", (tmp_path / "digits").relative_to(tmp_path)):
        assert_official_split(load_suite("quickstart", {"data": data}).image_set)
    assert len(get_labeled_images(load_suite("quickstart").image_set)) == 1343


def test_parquet_columns_can_be_named(tmp_path):
    for split, samples in SPLITS.items():
        write_parquet(
            tmp_path / f"{split}.parquet",
            [s.image for s in samples],
            [s.label for s in samples],
            ("pic", "y"),
        )
    assert_official_split(load_data(tmp_path))
    assert_official_split(load_data(tmp_path, image_column="pic", label_column="y"))
    with pytest.raises(InputError, match=r"no column 'z'; set label_column to one of its columns: pic, y"):
        load_data(tmp_path, label_column="z")


def test_a_linked_training_directory_finds_the_test_directory_beside_the_link(tmp_path):
    (tmp_path / "links").mkdir()
    for index, (split, samples) in enumerate(SPLITS.items()):
        (tmp_path / "links" / split).symlink_to(
            write_tree(tmp_path / f"disk{index}", {"": samples}, "{label}/{name}")
        )
    assert_official_split(load_data(tmp_path / "links/train"))


def test_a_table_of_classes_is_not_an_image_list(tmp_path):
    write_lines(write_tree(tmp_path, pattern="{label}/{name}") / "classes.csv", ["id,label", "0,apple"])
    assert load_data(tmp_path).skipped_files == ["classes.csv"]


@pytest.mark.parametrize(
    ("name", "other"),
    [("train.parquet", "test.npz"), ("train.parquet", "test/0.parquet"), ("all.parquet", "test.parquet")],
)
def test_an_unread_split_beside_a_file_is_refused(tmp_path, name, other):
    write_table(tmp_path / other, TEST)
    with pytest.raises(InputError, match="may define a test split"):
        load_data(write_table(tmp_path / name, TRAIN))
