"""Image codecs. Images are stacked vertically into sheets, so that many share one file header.

Images are uint8 tensors, (N, channels, height, width), and `shape` is (channels, height, width).
"""

import io
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from PIL import Image, features
from torch import Tensor

from .encodings import Encodings, SizedEncodings

# A buffer shrinks by whole sheets, so a sheet holds only this fraction of the images before it.
SHEET_GROWTH_FRACTION = 1 / 8
MIN_IMAGES, MIN_PIXELS = 16, 2048
MAX_IMAGES, MAX_PIXELS, MAX_HEIGHT = 128, 2**17, 16_383
SEARCHED_QUALITIES = range(10, 100, 5)

_FEATURES = {"png": "zlib", "jpeg": "jpg", "webp": "webp", "avif": "avif"}
_SETTINGS: dict[str, dict[str, Any]] = {
    "jpeg": {"optimize": True},
    # At equal bytes, small images have less error without chroma subsampling.
    # One thread gives the same bytes everywhere.
    "avif": {"subsampling": "4:4:4", "speed": 8, "max_threads": 1},
}


def is_available(codec: str) -> bool:
    """Return whether the installed Pillow supports `codec`."""
    return codec == "raw" or bool(features.check(_FEATURES[codec]))


def get_max_sheet_size(shape: Sequence[int]) -> int:
    """Return the largest number of images of `shape` in one sheet."""
    _, height, width = shape
    return max(min(MAX_IMAGES, MAX_PIXELS // (height * width), MAX_HEIGHT // height), 1)


def get_sheet_sizes(image_count: int, shape: Sequence[int]) -> list[int]:
    """Return the number of images in each sheet, for `image_count` images of `shape`."""
    min_size, sizes, assigned = max(MIN_IMAGES, MIN_PIXELS // (shape[1] * shape[2])), [], 0
    while assigned < image_count:
        sizes.append(
            min(
                max(int(SHEET_GROWTH_FRACTION * assigned), min_size),
                get_max_sheet_size(shape),
                image_count - assigned,
            )
        )
        assigned += sizes[-1]
    return sizes


def count_min_images(counts: Sequence[int], shape: Sequence[int]) -> int:
    """Return the images in the fewest sheets that hold one of each class, given the `counts` per class."""
    return next(images for images in accumulate(get_sheet_sizes(sum(counts), shape)) if images >= len(counts))


def encode(images: Tensor, encodings: Encodings) -> bytes:
    """Return `images` as one sheet: a file in the codec of `encodings`."""
    pixels = images.permute(0, 2, 3, 1).flatten(0, 1).cpu().numpy()
    quality = {"quality": encodings.quality} if encodings.is_lossy else {}
    sheet_image = Image.fromarray(pixels[..., 0] if images.shape[1] == 1 else pixels)
    sheet_image.save(
        file := io.BytesIO(), encodings.exemplars, **_SETTINGS.get(encodings.exemplars, {}), **quality
    )
    return file.getvalue()


def decode(sheet: bytes, shape: Sequence[int]) -> Tensor:
    """Return the images of `shape` in the file content `sheet`, on the CPU."""
    channels, height, width = shape
    sheet_image = Image.open(io.BytesIO(sheet), formats=list(_FEATURES)).convert(
        "L" if channels == 1 else "RGB"
    )
    return torch.from_numpy(np.array(sheet_image)).view(-1, height, width, channels).permute(0, 3, 1, 2)


def map_in_threads(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """Apply `function` to `items` on torch's number of threads. Pillow's codecs release the GIL."""
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        return list(threads.map(function, items))


def apply_codec(images: Tensor, encodings: Encodings) -> Tensor:
    """Return `images` encoded and decoded with `encodings`, so that they have the exemplars' artifacts."""
    result, shape = torch.empty_like(images), images.shape[1:]

    def convert(indices: Tensor) -> None:
        result[indices] = decode(encode(images[indices], encodings), shape).to(images.device)

    # Classes are mixed as in the buffer, since a codec's bit allocation depends on the whole sheet.
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    map_in_threads(convert, order.to(images.device).split(get_max_sheet_size(shape)))
    return result


def sample_indices(image_count: int, shape: Sequence[int]) -> np.ndarray:
    """Return evenly spaced indices below `image_count`: a sample for sizing images of `shape`."""
    return np.linspace(
        0, image_count - 1, min(max(get_max_sheet_size(shape), MIN_IMAGES), image_count)
    ).astype(int)


def estimate_bytes_per_image(images: Tensor, encodings: Encodings) -> float:
    """Return the mean stored bytes of a sample of `images` under `encodings`."""
    return measure_bytes_per_image(images[sample_indices(len(images), images.shape[1:])], encodings)


def measure_bytes_per_image(images: Tensor, encodings: Encodings) -> float:
    """Return the mean stored bytes of all `images` under `encodings`."""
    if encodings.exemplars == "raw":
        return images[0].nbytes
    sheets = images.split(get_max_sheet_size(images.shape[1:]))
    return sum(len(encode(sheet, encodings)) for sheet in sheets) / len(images)


def fit_quality(images: Tensor, target: SizedEncodings) -> Encodings:
    """Return `target` with the quality at which `images` are nearest to its `size_fraction`."""

    def make_encodings(quality: int) -> Encodings:
        return Encodings(target.exemplars, target.weights, quality)

    @cache
    def measure_error(quality: int) -> float:
        size_fraction = measure_bytes_per_image(images, make_encodings(quality)) / images[0].nbytes
        return size_fraction - target.size_fraction

    index = bisect_left(SEARCHED_QUALITIES, True, key=lambda quality: measure_error(quality) >= 0)
    neighbors = SEARCHED_QUALITIES[max(index - 1, 0) : index + 1]
    return make_encodings(min(neighbors, key=lambda quality: abs(measure_error(quality))))
