"""Conversion of images of any size, mode and bit depth to uint8 arrays of one shape."""

import io
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from statistics import median_low

import numpy as np
from PIL import Image, ImageOps

from cilbench.data.examples import MIN_SIDE, Example, Examples
from cilbench.errors import InputError

MAX_SOURCE_PIXELS = 80_000_000
MAX_NATIVE_SIDE, MAX_RESIZED_SIDE = 256, 224
WHITE_LEVELS = (1, 16, 255, 1023, 4095, 16383, 65535)
"""The values that may denote white: binary or unit range, 4 bits (or the UCI digits), and 8 to 16 bits."""

_NOMINAL_WHITE_LEVELS = {"uint8": 255, "uint16": 65535, "int": 255, "float": 1}
_HIGH_DEPTH_MODES = ("I", "F", "I;16", "I;16B", "I;16L")
_GRAYSCALE_MODES = ("1", "L", "LA", *_HIGH_DEPTH_MODES)
_MAX_TRUNCATED_VALUE = 16383 >> 8
_EXIF_ORIENTATION = 0x0112

ArrayShape = tuple[int, int, int]
"""(height, width, channels)."""
WhiteLevels = Mapping[str, int]
"""The stored value that denotes white, by storage type: "uint8", "uint16", "int" or "float"."""


def choose_shape(train: Examples, size: tuple[int, int] | None) -> ArrayShape:
    """Return the shape that a data set is stored at, from its training images `train` alone.

    `size` is the requested (height, width). With None, the most common size is kept if at least half of
    the images have it and it is small. Otherwise the size is a square of the median shorter side.
    """
    sizes: Counter[tuple[int, int]] = Counter()
    grayscale_count = 0
    for example in train():
        height, width, is_grayscale = _read_header(example)
        sizes[height, width] += 1
        grayscale_count += is_grayscale
    if not sizes:
        raise InputError("the data has no training images")
    if size is None:
        size = max(sizes, key=lambda size: (sizes[size], size))
        if 2 * sizes[size] < sizes.total() or max(size) > MAX_NATIVE_SIDE:
            size = (min(median_low(map(min, sizes.elements())), MAX_RESIZED_SIDE),) * 2
    if min(size) < MIN_SIDE:
        raise InputError(f"the images are {size[0]}x{size[1]}; set image_size to {MIN_SIDE} or more")
    # A grayscale data set stays grayscale even if some of its files were saved in a color mode.
    is_grayscale = grayscale_count == sizes.total() or (
        grayscale_count > 0 and not any(map(_has_color, train()))
    )
    return (*size, 1 if is_grayscale else 3)


def measure_white_levels(*splits: Examples) -> dict[str, int]:
    """Return, for each storage type in `splits`, the smallest of WHITE_LEVELS that no pixel exceeds."""
    maxima: dict[str, float] = {}
    fractional_location = truncated_location = ""
    for example in (example for split in splits for example in split()):
        content = example.content
        with _open_content(example) as image:
            if isinstance(image, Image.Image) and image.mode not in _HIGH_DEPTH_MODES:
                # One bright image determines the level, so the other 8-bit files are not decoded.
                if maxima.get("uint8", 0) > _MAX_TRUNCATED_VALUE:
                    continue
                if ";16" in str(getattr(image, "tile", "")):
                    truncated_location = example.location
                content = _remove_transparency(image).convert("RGB")
            elif isinstance(image, Image.Image):
                content = image
            values = np.asarray(content)
            storage_type = _get_storage_type(values)
            maximum = _get_checked_maximum(values, WHITE_LEVELS[-1])
        if storage_type == "float" and maximum <= 16 and not fractional_location and (values % 1).any():
            fractional_location = example.location
        maxima[storage_type] = max(maxima.get(storage_type, 0), maximum)
    if truncated_location and maxima["uint8"] <= _MAX_TRUNCATED_VALUE:
        raise InputError(
            f"{truncated_location} stores 14 bits or fewer in 16-bit color channels, of which Pillow reads "
            "only the upper 8; convert the images to 8 bits, or to uint16 arrays in an .npz file"
        )
    if fractional_location and 1 < maxima["float"] <= 16:
        raise InputError(f"{fractional_location}: {_format_range_error(0, maxima['float'], 255)}")
    return {
        storage_type: next(level for level in WHITE_LEVELS if level >= maximum)
        for storage_type, maximum in sorted(maxima.items())
    }


def decode(
    example: Example, shape: ArrayShape, crop: float = 1.0, white_levels: WhiteLevels | None = None
) -> np.ndarray:
    """Return `example` as a uint8 array of `shape`, (height, width, channels).

    The image is rotated by its EXIF orientation, composited on white, scaled to cover `shape` and cropped
    at the center.

    Args:
        example: The image.
        shape: The result's shape, with 1 or 3 channels.
        crop: The central fraction of the image's sides that is kept.
        white_levels: The data set's result of `measure_white_levels`. A storage type that it lacks has
            its nominal range: 0 to 1 for floats, 0 to 65535 for uint16, and otherwise 0 to 255.
    """
    white_levels = white_levels or {}
    mode = "L" if shape[2] == 1 else "RGB"
    with _open_content(example) as image:
        if isinstance(image, np.ndarray):
            values = _scale_to_uint8(image, white_levels)
            if values.shape == shape and crop == 1:
                return values
            if (values[..., 3:] < 255).any():
                raise ValueError("its fourth channel may be transparency or another band; keep 3 channels")
            image = Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
        else:
            image = ImageOps.exif_transpose(image)
            if image.mode in _HIGH_DEPTH_MODES:
                image = Image.fromarray(_scale_to_uint8(np.asarray(image), white_levels))
            else:
                image = _remove_transparency(image)
                if white_levels.get("uint8", 255) != 255:
                    image = Image.fromarray(_scale_to_uint8(np.asarray(image.convert("RGB")), white_levels))
        image, size = image.convert(mode), (shape[1], shape[0])
        if image.size != size or crop < 1:
            image = ImageOps.fit(image, size, Image.Resampling.BICUBIC, bleed=(1 - crop) / 2)
        return np.asarray(image).reshape(shape)


@contextmanager
def _open_content(example: Example) -> Iterator[Image.Image | np.ndarray]:
    """Yield the content of `example`, and convert the errors of the enclosed code to InputError."""
    content = example.content
    try:
        if isinstance(content, np.ndarray | Image.Image):
            yield content
        else:
            with Image.open(content if isinstance(content, Path) else io.BytesIO(content)) as image:
                if image.width * image.height > MAX_SOURCE_PIXELS:
                    raise ValueError(f"it has over {MAX_SOURCE_PIXELS:,} pixels, the limit")
                yield image
    except (OSError, ValueError, TypeError, SyntaxError, Image.DecompressionBombError) as error:
        cause = "it is not an image, or is damaged" if type(error) is Image.UnidentifiedImageError else error
        raise InputError(f"{example.location} cannot be read: {cause}") from error


def _read_header(example: Example) -> tuple[int, int, bool]:
    """Return the height, the width, and whether the image is stored as grayscale."""
    with _open_content(example) as image:
        if isinstance(image, np.ndarray):
            height, width, channels = image.shape
            return height, width, channels == 1
        # getexif() decodes a PNG, so it is called only if the header has EXIF data.
        is_transposed = "exif" in image.info and image.getexif().get(_EXIF_ORIENTATION, 1) > 4
        width, height = image.size[::-1] if is_transposed else image.size
        return height, width, image.mode in _GRAYSCALE_MODES


def _has_color(example: Example) -> bool:
    with _open_content(example) as image:
        if isinstance(image, Image.Image):
            if image.mode in _GRAYSCALE_MODES:
                return False
            image = np.asarray(_remove_transparency(image).convert("RGB"))
        return bool((image[..., :3] != image[..., :1]).any())


def _remove_transparency(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _get_storage_type(values: np.ndarray) -> str:
    if values.dtype.kind == "u" and values.itemsize <= 2:
        return f"uint{8 * values.itemsize}"
    if values.dtype.kind not in "iufb":
        raise ValueError(f"its dtype is {values.dtype}; expected integers or floats")
    return "float" if values.dtype.kind in "fb" else "int"


def _get_checked_maximum(values: np.ndarray, white_level: int) -> float:
    minimum, maximum = float(values.min()), float(values.max())
    if not 0 <= minimum <= maximum <= white_level:
        raise ValueError(_format_range_error(minimum, maximum, white_level))
    return maximum


def _format_range_error(minimum: float, maximum: float, white_level: int) -> str:
    expected = f"0 to {white_level}" + ", or floats from 0 to 1" * (white_level > 1)
    return (
        f"pixel values range from {minimum:.3g} to {maximum:.3g}; expected {expected}, without normalization"
    )


def _scale_to_uint8(values: np.ndarray, white_levels: WhiteLevels) -> np.ndarray:
    storage_type = _get_storage_type(values)
    white_level = white_levels.get(storage_type, _NOMINAL_WHITE_LEVELS[storage_type])
    if storage_type == "uint8" and white_level == 255:
        return values
    maximum = _get_checked_maximum(values, white_level)
    if storage_type == "uint16" and storage_type not in white_levels and 0 < maximum < 2**12:
        raise ValueError("it uses at most 12 of its 16 bits, so its range is unknown; convert it to uint8")
    return np.round(values.astype(np.float32) * (255 / white_level)).astype(np.uint8)
