"""Generated test splits and validation splits, with and without copies of images."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cilbench
from cilbench import InputError
from cilbench.data.scenario import Scenario
from cilbench.data.splits import find_copy_groups, make_holdout_mask, merge_copy_groups
from tests.support.helpers import get_labeled_images
from tests.support.layouts import CLASSES, TEST, TRAIN, load_data, make_samples, write_npz_file, write_tree


def get_image_set(images):
    return {np.ascontiguousarray(image).tobytes() for image in images}


@given(st.lists(st.integers(2, 40), min_size=1, max_size=5), st.floats(0.01, 0.99))
def test_every_class_is_on_both_sides(counts, fraction):
    labels = np.repeat(np.arange(len(counts)), counts)
    for count, held_out in zip(counts, np.bincount(labels[make_holdout_mask(labels, fraction)]), strict=True):
        assert 0 < held_out < count and abs(held_out - fraction * count) <= 1


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 25)), min_size=1, max_size=60), st.floats(0.05, 0.95)
)
def test_only_copies_that_straddle_a_split_change_sides(images, fraction):
    labels, hashes = np.array(sorted(images)).T
    before = make_holdout_mask(labels, fraction)
    after = merge_copy_groups(before, labels, find_copy_groups(hashes))
    straddling = np.intersect1d(hashes[before], hashes[~before])
    assert not len(np.intersect1d(hashes[after], hashes[~after]))
    assert np.isin(hashes[before != after], straddling).all()


def test_copies_stay_on_one_side_of_a_validation_split_and_the_plan_counts_them(tmp_path):
    write_npz_file(tmp_path, {"train": make_samples(90, 5) * 3, "test": TEST})
    scenario = Scenario(load_data(tmp_path), [list(CLASSES)], validation=0.2)
    train, validation = scenario.get_train_data(0)[0], next(scenario.iterate_test_data(0)).images
    assert not get_image_set(train) & get_image_set(validation)
    assert len(train) + len(validation) == 270 and abs(len(validation) - 54) <= 9
    settings = {"data": tmp_path, "tasks": [3], "validation": 0.25, "strategy": "replay", "budget": "4MiB"}
    scenario = Scenario(load_data(tmp_path), [list(CLASSES)], validation=0.25)
    assert cilbench.plan("quickstart", **settings).exemplars[0] == scenario.count_train_images(0) != 3 * 68


def test_a_class_with_one_distinct_image_cannot_be_validated(tmp_path):
    write_npz_file(tmp_path, {"train": TRAIN + make_samples(1, 5, ["pear"]) * 9, "test": TEST})
    with pytest.raises(InputError, match=r"\['pear'\].*validation"):
        cilbench.plan("quickstart", data=tmp_path, tasks=[4], validation=True, strategy="replay")


@pytest.mark.parametrize("seed", range(4))
def test_copies_stay_on_one_side_of_a_generated_split(tmp_path, seed):
    samples = make_samples(300, 5)
    conflicts = [sample._replace(label="apple") for sample in samples[1:9:3]]
    data = load_data(
        write_npz_file(tmp_path, {"all": samples + samples[50:] + conflicts}), split_seed=seed, test_share=0.5
    )
    assert not get_image_set(data.train.images) & get_image_set(data.test.images)
    assert data.conflict_count == 6 and "(label 'café au lait') and " in data.conflict_example


def test_an_image_under_two_labels_is_named(tmp_path):
    write_tree(tmp_path, {"": TRAIN}, "{label}/{name}")
    shutil.copy(tmp_path / "apple/0x0.png", tmp_path / "train/copy.png")
    with pytest.raises(InputError, match=r"0x0.png \(label 'apple'\) and .*copy.png \(label 'train'\)"):
        load_data(tmp_path)


def test_validation_images_come_from_the_training_split():
    digits = load_data("digits")
    scenario = Scenario(digits, [[3, 4]], validation=0.2)
    train, validation = (
        get_image_set(scenario.get_train_data(0)[0]),
        get_image_set(next(scenario.iterate_test_data(0)).images),
    )
    assert not train & validation
    assert train | validation == {image for label, image in get_labeled_images(digits) if label in (3, 4)}


def test_overlap_in_an_official_split_is_reported(run, tmp_path):
    run(
        data=write_tree(tmp_path / "data", {"train": TRAIN, "test": TEST + TRAIN[:7]}),
        tasks=[3],
        out=tmp_path / "out",
    )
    assert "25% of the test images are also training images" in cilbench.report(tmp_path / "out").render()
