"""What cilbench understood of a data set: a full summary, a two-line form, and a sheet of sample images."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from cilbench.data.images import DatasetInfo, ImageSet, Label
from cilbench.errors import InputError, format_names
from cilbench.files import ensure_writable_directory, open_atomic

SHEET_ROWS, SHEET_COLUMNS = 20, 8
_CELL_SIDE, _CELL_GAP, _CAPTION_WIDTH, _CAPTION_LENGTH = 64, 4, 190, 26


@dataclass(frozen=True, kw_only=True)
class DatasetSummary:
    """The result of `cilbench data`.

    Attributes:
        name: The name in records and headings.
        digest: The hash of the pixels, labels and split.
        layout: The storage layout.
        classes: The sorted labels.
        class_names: The names of numbered classes, where the source of a known data set has them.
        domains: The sorted domain names, or none.
        train_images: The number of training images.
        test_images: The number of test images.
        generated_split: Whether cilbench drew the test split.
        split: The origin of the split.
        shape: (channels, height, width) of the stored images.
        white_levels: The source's pixel value for white, by storage type.
        flipped: Whether recipes flip the images by default.
        smallest_class: The smallest number of training images in a class.
        largest_class: The largest number.
        duplicate_images: The number of training images that repeat an earlier one.
        test_overlap: The fraction of test images that are also training images.
        conflicting_images: The number of images that also occur with another label.
        conflict_example: The locations and labels of one such image.
        skipped_files: The files below the data's directory that were not read.
    """

    name: str
    digest: str
    layout: str
    classes: Sequence[Label]
    class_names: Sequence[Label]
    domains: Sequence[str]
    train_images: int
    test_images: int
    generated_split: bool
    split: str
    shape: tuple[int, int, int]
    white_levels: dict[str, int]
    flipped: bool
    smallest_class: int
    largest_class: int
    duplicate_images: int
    test_overlap: float
    conflicting_images: int
    conflict_example: str
    skipped_files: Sequence[str]

    def format_fields(self) -> dict[str, str]:
        """Return the text of each line of `cilbench data`, by heading."""
        ranges = [f"0 to {level:,} ({storage_type})" for storage_type, level in self.white_levels.items()]
        fields = {
            "data": f"{self.name}, digest {self.digest}",
            "layout": self.layout,
            "classes": _format_count(self.class_names or self.classes),
            "domains": _format_count(self.domains) if self.domains else "",
            "images": f"{self.train_images:,} training, {self.test_images:,} test",
            "split": self.split,
            "shape": f"{_format_shape(self.shape)}, {_format_flipping(self.flipped)}",
            "pixel range": ", ".join(ranges),
            "imbalance": f"{self.smallest_class:,} to {self.largest_class:,} training images per class "
            f"(ratio {self.largest_class / self.smallest_class:.2f})",
            "duplicates": f"{self.duplicate_images:,} in the training split; {self.test_overlap:.1%} of the "
            "test images are also training images",
            "conflicts": f"{self.conflicting_images:,} images have a copy with another label, such as "
            f"{self.conflict_example}" * bool(self.conflicting_images),
            "skipped files": _format_count(self.skipped_files),
        }
        return {heading: _escape(text) for heading, text in fields.items() if text}

    def __str__(self) -> str:
        return "\n".join(f"{heading:<15}{text}" for heading, text in self.format_fields().items())


def summarize_dataset(image_set: ImageSet) -> DatasetSummary:
    """Return the summary of `image_set`, a result of `sources.load`."""
    info = image_set.dataset_info
    return DatasetSummary(
        name=image_set.name,
        digest=image_set.digest,
        layout=image_set.layout,
        classes=image_set.classes,
        class_names=image_set.class_names,
        domains=image_set.domain_names,
        train_images=len(image_set.train.labels),
        test_images=len(image_set.test.labels),
        generated_split=image_set.generated_split,
        split=image_set.split_description,
        shape=info.shape,
        white_levels=dict(image_set.white_levels),
        flipped=image_set.mirrorable,
        smallest_class=min(info.counts.values()),
        largest_class=max(info.counts.values()),
        duplicate_images=sum(len(group) - 1 for group in image_set.copy_groups),
        test_overlap=image_set.overlap,
        conflicting_images=image_set.conflict_count,
        conflict_example=image_set.conflict_example,
        skipped_files=image_set.skipped_files,
    )


def format_summary_lines(data: ImageSet | DatasetInfo) -> list[str]:
    """Return two lines that describe `data`, which is a DatasetInfo if its files have not been read."""
    info = data.dataset_info if isinstance(data, ImageSet) else data
    classes = f"{len(info.counts):,} classes ({format_names(list(info.class_names or info.counts), 3)})"
    properties = [classes, _format_shape(info.shape), _format_flipping(info.mirrorable)]
    images = [f"{sum(info.counts.values()):,} training images"]
    if isinstance(data, ImageSet):
        properties = [
            data.layout,
            *[f"{len(data.domain_names)} domains"] * bool(data.domain_names),
            *properties,
        ]
        images = [f"{images[0]}, {len(data.test.labels):,} test images", data.split_description]
        if data.skipped_files:
            images.append(f"skipped files: {len(data.skipped_files):,}")
        if data.conflict_count:
            images.append(f"{data.conflict_count:,} images have a copy with another label")
    else:
        images.append("official test split")
    return [_escape(f"Data: {info.name}: {', '.join(properties)}"), _escape(f"Split: {'; '.join(images)}")]


def save_sample_sheet(image_set: ImageSet, path: Path) -> None:
    """Write a PNG file with SHEET_COLUMNS training images of each of the first SHEET_ROWS classes."""
    if path.suffix.lower() != ".png":
        raise InputError(f"the sample sheet is {str(path)!r}; expected a path that ends in .png")
    captions, pitch = (image_set.class_names or image_set.classes)[:SHEET_ROWS], _CELL_SIDE + _CELL_GAP
    sheet = Image.new("RGB", (_CAPTION_WIDTH + SHEET_COLUMNS * pitch, len(captions) * pitch), "white")
    draw, font, images = ImageDraw.Draw(sheet), ImageFont.load_default(13), image_set.train.images
    for row, caption in enumerate(captions):
        position = _CELL_GAP, row * pitch + _CELL_SIDE // 2
        draw.text(position, str(caption)[:_CAPTION_LENGTH], "black", font, anchor="lm")
        for column, index in enumerate(np.flatnonzero(image_set.train.labels == row)[:SHEET_COLUMNS]):
            image = Image.fromarray(images[index] if images.shape[3] == 3 else images[index, ..., 0])
            is_enlarged = max(image.size) <= _CELL_SIDE
            resampling = Image.Resampling.NEAREST if is_enlarged else Image.Resampling.BICUBIC
            cell = ImageOps.contain(image, (_CELL_SIDE, _CELL_SIDE), resampling)
            sheet.paste(cell, (_CAPTION_WIDTH + column * pitch, row * pitch))
    with open_atomic(ensure_writable_directory(path.parent) / path.name) as stream:
        sheet.save(stream, "png")


def _format_count(names: Sequence[Any]) -> str:
    return f"{len(names):,}: {format_names(names, 5)}" if names else "0"


def _format_shape(shape: tuple[int, int, int]) -> str:
    channels, height, width = shape
    return f"{height}x{width} {'RGB' if channels == 3 else 'grayscale'}"


def _format_flipping(is_flipped: bool) -> str:
    return "flipped by default" if is_flipped else "not flipped by default"


def _escape(text: str) -> str:
    """Replace the control characters of file names, which a terminal would interpret."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
