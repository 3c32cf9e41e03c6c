"""Image shapes, array layouts and pixel ranges."""

import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from cilbench import InputError
from cilbench.data import pixels
from cilbench.data.examples import Example
from tests.support.helpers import get_labeled_images, make_noise, make_sorted_pairs
from tests.support.layouts import (
    NUMBERS,
    SPLITS,
    assert_official_split,
    encode_image,
    load_data,
    write_file,
    write_tree,
)

GRAY = make_noise(12, (10, 10))


def write_arrays(root, images=np.asarray, labels=np.asarray):
    arrays = {f"x_{split}": images(np.stack([s.image for s in each])) for split, each in SPLITS.items()}
    arrays |= {f"y_{split}": labels([NUMBERS[s.label] for s in each]) for split, each in SPLITS.items()}
    np.savez_compressed(root / "data.npz", **arrays)
    return root / "data.npz"


def write_gray_tree(root, images, suffix="png"):
    for index, image in enumerate(images):
        split = "test" if index >= 10 else "train"
        write_file(root / f"{split}/{index % 2}/{index}.{suffix}", encode_image(image, suffix))
    return root


def write_gray_arrays(root, images):
    np.savez(root / "gray.npz", x_train=images[:10], y_train=[0, 1] * 5, x_test=images[10:], y_test=[0, 1])
    return root / "gray.npz"


def make_gray_datasets(root, images):
    parts = torch.from_numpy(images.astype(np.int32))[:, None].split(10)
    return [TensorDataset(part, torch.arange(len(part)) % 2) for part in parts]


@pytest.mark.parametrize(
    "conversions",
    [
        {"images": lambda images: images.transpose(0, 3, 1, 2)},
        {"images": lambda images: np.asfortranarray(images / 255)},
        {"images": lambda images: images.astype(np.float32)},
        {"images": lambda images: images.astype(np.int64), "labels": lambda y: np.array(y, float)[:, None]},
        {"labels": lambda labels: np.eye(11)[labels]},
        {"labels": lambda labels: np.array(labels).astype("S")},
    ],
)
def test_arrays_in_any_layout(tmp_path, conversions):
    assert_official_split(load_data(write_arrays(tmp_path, **conversions)), NUMBERS)


@pytest.mark.parametrize(
    ("conversions", "message"),
    [
        ({"images": lambda images: (images - 128.0) / 64}, "without normalization"),
        ({"images": lambda images: images / 250}, "from 0 to 1.02"),
        ({"images": lambda images: images[..., [0, 1, 2, 0]]}, "fourth channel"),
        ({"images": lambda images: images * np.nan}, "range from nan"),
        ({"images": lambda images: images.reshape(len(images), -1)}, r"shape \(288,\)"),
        ({"images": lambda images: images[1:]}, "29 images and 30 labels"),
        ({"labels": lambda labels: np.array(labels) + 0.5}, "image 0: the label is 0.5"),
        ({"labels": lambda labels: np.array(labels, dtype=object)}, "Python objects"),
    ],
)
def test_invalid_arrays_are_refused(tmp_path, conversions, message):
    with pytest.raises(InputError, match=f"data.npz.*{message}"):
        load_data(write_arrays(tmp_path, **conversions))


@pytest.mark.parametrize("write", [write_gray_tree, write_gray_arrays, make_gray_datasets])
@pytest.mark.parametrize("white_level", [1, 255, 1023, 4095, 65535])
def test_the_pixel_range_is_that_of_the_data_set(tmp_path, write, white_level):
    expected = (GRAY > 127) * np.uint8(255) if white_level == 1 else GRAY.copy()
    expected[0] //= 40 if white_level > 1 else 1  # One dark image.
    stored = np.round(expected * (white_level / 255)).astype(np.uint8 if white_level < 256 else np.uint16)
    data = load_data(write(tmp_path, stored))
    assert list(data.white_levels.values()) == [white_level]
    assert get_labeled_images(data) == make_sorted_pairs(expected[:10], [0, 1] * 5)
    example = Example(location="image", content=stored[0, ..., None], label=None)
    levels = {stored.dtype.name: white_level}
    assert np.array_equal(pixels.decode(example, (10, 10, 1), white_levels=levels)[..., 0], expected[0])


def test_a_dark_16_bit_image_without_a_data_set_is_refused():
    example = Example(location="scan", content=encode_image(np.full((8, 8), 900, np.uint16)), label=None)
    with pytest.raises(InputError, match=r"scan.*12 of its 16 bits"):
        pixels.decode(example, (8, 8, 1))


def test_12_bit_values_in_16_bit_color_files_are_refused(tmp_path):
    def make_chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    for index, image in enumerate(make_noise(4).astype(np.uint16) * 16):
        rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in image))
        chunks = b"IHDR" + struct.pack(">2I5B", 8, 8, 16, 2, 0, 0, 0), b"IDAT" + rows, b"IEND"
        write_file(
            tmp_path / f"{index % 2}/{index}.png", b"\x89PNG\r\n\x1a\n" + b"".join(map(make_chunk, chunks))
        )
    with pytest.raises(InputError, match="16-bit color channels"):
        load_data(tmp_path)


def test_a_grayscale_data_set_with_mixed_sizes_and_modes(tmp_path):
    uniform, mixed = (write_gray_tree(tmp_path / name, GRAY) for name in ("uniform", "mixed"))
    files = sorted(mixed.glob("*/*/*.png"))
    for file, mode in zip(files, ("RGB", "P", "LA", "RGBA"), strict=False):
        write_file(file, encode_image(Image.open(file).convert(mode)))
    write_file(files[4], encode_image(np.asarray(Image.open(files[4])).astype(np.uint16) * 257))
    write_file(uniform / "train/0/flat.png", encode_image(np.full((10, 10), 90, np.uint8)))
    write_file(mixed / "train/0/flat.png", encode_image(np.full((31, 57), 90, np.uint8)))
    assert load_data(mixed).digest == load_data(uniform).digest
    assert load_data(mixed).dataset_info.shape == (1, 10, 10)
    write_file(mixed / "train/1/color.png", encode_image(make_noise(1)[0]))
    assert load_data(mixed).dataset_info.shape == (3, 10, 10)


def test_image_size_and_test_crop(tmp_path):
    write_tree(tmp_path)
    whole, cropped = (load_data(tmp_path, image_size=[16, 10], test_crop=crop) for crop in (1, 0.5))
    assert cropped.dataset_info.shape == (3, 16, 10)
    assert np.array_equal(whole.train.images, cropped.train.images) and whole.digest != cropped.digest
    with pytest.raises(InputError, match=r"test_crop is 0.5"):
        load_data(tmp_path, test_crop=0.5, test_split="generated")
