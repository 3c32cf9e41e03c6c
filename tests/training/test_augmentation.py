"""Normalization and augmentation of whole batches."""

import pytest
import torch
import torch.nn.functional as F

from cilbench.training.augmentation import augment, normalize
from tests.support.helpers import make_noise

IMAGES = torch.from_numpy(make_noise(1, (16, 24, 3))).permute(0, 3, 1, 2)


def test_normalization_uses_the_cifar_statistics():
    mean, deviation = torch.tensor([[0.5071, 0.4867, 0.4408], [0.2675, 0.2565, 0.2761]])[..., None, None]
    torch.testing.assert_close(normalize(IMAGES), (IMAGES / 255 - mean) / deviation)


@pytest.mark.parametrize(("name", "mode"), [("crop", "constant"), ("mirrored-crop", "reflect")])
def test_crops_and_flips_are_all_the_windows_of_the_padded_image(name, mode):
    torch.manual_seed(0)
    padded = F.pad(IMAGES, (3, 3, 2, 2), mode)[0]
    windows = [padded[:, top : top + 16, left : left + 24] for top in range(5) for left in range(7)]
    expected = {view.numpy().tobytes() for window in windows for view in (window, window.flip(2))}
    assert {
        image.numpy().tobytes() for image in augment(IMAGES.repeat(1000, 1, 1, 1), [name, "flip"])
    } == expected


def test_resized_crops_cover_the_published_range_of_areas():
    torch.manual_seed(0)
    ramp = torch.arange(64, dtype=torch.uint8).expand(64, 64) * 4
    crops = augment(torch.stack([ramp, ramp.T, ramp]).expand(500, -1, -1, -1), ["resized-crop"])
    widths, heights = ((crops[:, axis].amax((1, 2)) - crops[:, axis].amin((1, 2))) / 252 for axis in (0, 1))
    assert 0.07 < (widths * heights).min() < 0.1 and (widths * heights).max() > 0.9
    assert 0.72 < (widths / heights).min() < 0.8 and 1.25 < (widths / heights).max() < 1.39


def test_brightness_scales_each_image_by_its_own_factor():
    torch.manual_seed(0)
    images = augment(torch.full((500, 3, 8, 8), 100, dtype=torch.uint8), ["brightness"]).flatten(1)
    assert (images == images[:, :1]).all()
    assert 100 * 192 / 255 <= images.min() < 77 and 123 < images.max() <= 100 * 318 / 255


def test_color_jitter_keeps_gray_images_gray_and_cutout_covers_a_square():
    torch.manual_seed(0)
    gray = IMAGES[:, :1].repeat(50, 3, 1, 1)
    jittered = augment(gray, ["colour"])
    torch.testing.assert_close(jittered[:, 0], jittered[:, 2], atol=1e-3, rtol=0)
    assert len(jittered.mean((1, 2, 3)).unique()) == 50 and 0 <= jittered.min() <= jittered.max() <= 255
    holes = (augment(torch.zeros(200, 1, 32, 32, dtype=torch.uint8), ["cutout"]) > 0).sum((1, 2, 3))
    assert holes.max() == 11 * 11 and holes.min() >= 6 * 6


@pytest.mark.parametrize("names", [["mixup"], ["cutmix"], ["mixup", "cutmix"]])
def test_an_image_keeps_its_label_with_the_probability_of_its_weight(names):
    # Half of the images are white, so an image that got the other color shows its own weight.
    is_white = torch.arange(20_000) % 2 == 1
    images = (255 * is_white).byte().view(-1, 1, 1, 1).repeat(1, 1, 8, 8)
    mixed = augment(images, names) / 255
    white_weights = mixed.mean((1, 2, 3))
    for low, high in [(0.1, 0.3), (0.4, 0.6), (0.7, 0.9)]:
        in_range = (low < white_weights) & (white_weights < high)
        assert abs(is_white[in_range].float().mean() - white_weights[in_range].mean()) < 0.04
    is_blend = ((mixed > 0.01) & (mixed < 0.99)).any()
    has_edges = (mixed.amax((1, 2, 3)) > mixed.amin((1, 2, 3))).any()
    assert (is_blend, has_edges) == ("mixup" in names, "cutmix" in names)


@pytest.mark.parametrize("channels", [1, 3])
def test_autoaugment_draws_a_policy_for_each_image(channels):
    images = augment(IMAGES[:, :channels].repeat(40, 1, 1, 1), ["autoaugment"])
    assert images.shape == (40, channels, 16, 24) and len(images.flatten(1).unique(dim=0)) > 10
