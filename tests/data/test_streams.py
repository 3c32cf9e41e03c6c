"""Long-tailed and domain-incremental streams, before any strategy sees them."""

import numpy as np
import pytest
import torch

from cilbench.data import sources
from cilbench.data.domains import transform_images
from cilbench.data.scenario import Scenario
from cilbench.data.stream import Domain, LongTail, StreamOptions
from cilbench.training.augmentation import normalize
from tests.support.helpers import make_noise

TASKS = [[7, 2, 9], [0, 4], [1]]
ROTATIONS = (Domain(name="0"), Domain(name="90", rotation=90), Domain(name="180", rotation=180))


@pytest.fixture(scope="module")
def digits():
    return sources.load("digits")


def get_image_bytes(images):
    return [image.numpy().tobytes() for image in images]


def read_test_data(scenario):
    torch.manual_seed(0)
    [chunk] = scenario.iterate_test_data(len(scenario.experiences) - 1)
    return chunk


@pytest.mark.parametrize(("ratio", "total"), [(100, 10_847), (50, 12_608), (10, 19_573)])
def test_long_tail_has_the_published_size_of_cifar100_lt(ratio, total):
    counts = LongTail(ratio=ratio).compute_counts(500, 100)
    assert (counts[0], counts[-1], sum(counts)) == (500, 500 // ratio, total)


def test_ratio_equal_to_the_class_size_leaves_one_image():
    assert all(LongTail(ratio=size).compute_counts(size, 3)[-1] == 1 for size in range(2, 500))


def test_shuffled_long_tail_has_the_same_sizes_and_its_masks_follow_them():
    long_tail = LongTail(ratio=32, order="shuffled")
    counts = np.array(long_tail.compute_counts(64, 6))
    assert sorted(counts) == [2, 4, 8, 16, 32, 64] and counts.tolist() != [64, 32, 16, 8, 4, 2]
    is_head, is_tail = long_tail.make_head_and_tail_masks(6)
    assert (sorted(counts[is_head]), sorted(counts[is_tail])) == ([32, 64], [2, 4])


@pytest.mark.parametrize("validation", [0, 0.25])
def test_long_tail_subsamples_the_training_images_only(digits, validation):
    balanced = Scenario(digits, TASKS, validation)
    scenario = Scenario(digits, TASKS, validation, StreamOptions(long_tail=LongTail(ratio=32)))
    images, labels = map(torch.cat, zip(*map(scenario.get_train_data, range(3)), strict=True))
    all_images, all_labels = map(torch.cat, zip(*map(balanced.get_train_data, range(3)), strict=True))
    smallest = all_labels.bincount().min().item()
    assert labels.bincount().tolist() == [smallest // 2**rank for rank in range(6)]
    assert set(get_image_bytes(images)) < set(get_image_bytes(all_images))
    assert read_test_data(scenario).images.equal(read_test_data(balanced).images)
    assert sum(len(experience.dataset) for experience in scenario.benchmark.train_stream) == len(labels)


def test_each_task_has_all_classes_in_its_rotation(digits):
    scenario = Scenario(digits, [[7, 2, 9]] * 3, options=StreamOptions(domains=ROTATIONS))
    plain = Scenario(digits, [[7, 2, 9]])
    (plain_images, plain_labels), test_data = plain.get_train_data(0), read_test_data(scenario)
    for index, experience in enumerate(scenario.experiences):
        images, labels = scenario.get_train_data(index)
        assert (experience.old_class_count, experience.class_count) == (0, 3)
        assert images.equal(plain_images.rot90(index, (2, 3))) and labels.equal(plain_labels)
        test_images = test_data.images[test_data.task_indices == index].rot90(-index, (2, 3))
        assert sorted(get_image_bytes(test_images)) == sorted(get_image_bytes(read_test_data(plain).images))
        avalanche_image, avalanche_label = scenario.benchmark.train_stream[index].dataset[5]
        torch.testing.assert_close(avalanche_image, normalize(images)[5])
        assert avalanche_label == labels[5]


def test_no_validation_image_is_trained_on_in_any_rotation(digits):
    scenario = Scenario(digits, [[3, 4]] * 3, 0.2, StreamOptions(domains=ROTATIONS))
    scored = set(get_image_bytes(read_test_data(scenario).images))
    assert all(scored.isdisjoint(get_image_bytes(scenario.get_train_data(index)[0])) for index in range(3))


def test_permutation_moves_whole_pixels_in_one_way_for_all_images():
    images = make_noise(3, (8, 12, 3))
    images[0, :, :, 0] = np.arange(96).reshape(8, 12)
    first, second = (transform_images(images, Domain(name="", permutation_seed=seed)) for seed in (1, 2))
    order = first[0, :, :, 0].flatten()
    assert sorted(order) == list(range(96)) and (order != second[0, :, :, 0].flatten()).mean() > 0.9
    assert np.array_equal(first.reshape(3, 96, 3), images.reshape(3, 96, 3)[:, order])


def test_rotation_of_an_image_does_not_depend_on_its_batch():
    images, domain = make_noise(5, (8, 12, 3)), Domain(name="", rotation=30)
    assert np.array_equal(transform_images(images, domain)[3:4], transform_images(images[3:4], domain))
