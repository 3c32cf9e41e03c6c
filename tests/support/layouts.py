"""Writers that store one data set, with 30 training and 21 test images, in each supported layout."""

import io
import json
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from cilbench.data import sources
from cilbench.data.examples import DatasetOptions
from tests.support.helpers import get_labeled_images, make_noise, make_sorted_pairs

CLASSES = ("apple", "café au lait", "train")
NUMBERS = dict(zip(CLASSES, (0, 2, 10), strict=True))


class Sample(NamedTuple):
    name: str
    image: np.ndarray
    label: str


def make_samples(count, seed, classes=CLASSES):
    images = make_noise(count, (8, 12, 3), seed)
    return [Sample(f"{seed}x{i}.png", image, classes[i % len(classes)]) for i, image in enumerate(images)]


TRAIN, TEST, EXTRA = make_samples(30, 0), make_samples(21, 1), make_samples(6, 2)
SPLITS = {"train": TRAIN, "test": TEST}


def load_data(data, **options):
    return sources.load(data, DatasetOptions(**options))


def assert_official_split(data, labels=None):
    """Assert that `data` holds TRAIN and TEST. `labels` maps their labels to the expected ones."""
    assert not data.generated_split
    for split, samples in SPLITS.items():
        expected = [labels[sample.label] if labels else sample.label for sample in samples]
        assert get_labeled_images(data, split) == make_sorted_pairs([s.image for s in samples], expected)


def encode_image(image, image_format="png", **options):
    stream = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(
        stream, image_format, **options
    )
    return stream.getvalue()


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_lines(path, lines):
    return write_file(path, "".join(f"{line}\n" for line in lines))


def write_tree(root, splits=SPLITS, pattern="{split}/{label}/{name}"):
    for split, samples in splits.items():
        for sample in samples:
            write_file(root / pattern.format(split=split, **sample._asdict()), encode_image(sample.image))
    return root


def write_csv_files(root, splits=SPLITS):
    for split, samples in splits.items():
        write_lines(root / f"{split}.csv", ["filename,label", *(f"{s.name},{s.label}" for s in samples)])
    return write_tree(root, splits, "images/{name}")


def write_csv_column(root, splits=SPLITS, column="split"):
    rows = [f"images/{s.name},{s.label},{split}" for split, samples in splits.items() for s in samples]
    write_lines(root / "index.csv", [f"path,label,{column}", *rows])
    return write_tree(root, splits, "images/{name}")


def write_path_lists(root, splits=SPLITS):
    for split, samples in splits.items():
        write_lines(root / f"{split}.txt", (f"pictures/{s.name} {s.label}" for s in samples))
    return write_tree(root, splits, "pictures/{name}")


def write_metadata_csv(root, splits=SPLITS):
    for split, samples in splits.items():
        write_lines(
            root / split / "metadata.csv", ["file_name,label", *(f"{s.name},{s.label}" for s in samples)]
        )
    return write_tree(root, splits, "{split}/{name}")


def write_metadata_jsonl(root, splits=SPLITS):
    for split, samples in splits.items():
        rows = ({"file_name": sample.name, "label": sample.label} for sample in samples)
        write_lines(root / split / "metadata.jsonl", map(json.dumps, rows))
    return write_tree(root, splits, "{split}/{name}")


def write_table(path, samples, class_names=None, **columns):
    """Write a parquet file. With `class_names`, its labels are a Hugging Face ClassLabel column."""
    images = [{"bytes": encode_image(sample.image), "path": None} for sample in samples]
    labels = [class_names.index(s.label) if class_names else s.label for s in samples]
    features = {"label": {"_type": "ClassLabel", "names": class_names}} if class_names else {}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"image": images, "label": labels} | columns, metadata=metadata), path)
    return path


def write_parquet_files(root, splits=SPLITS):
    for split, samples in splits.items():
        write_table(root / f"{split}.parquet", samples)
    return root


def write_hub_shards(root, splits=SPLITS):
    for split, samples in splits.items():
        for shard in range(2):
            write_table(root / f"data/{split}-0000{shard}-of-00002.parquet", samples[shard::2], CLASSES[::-1])
    return root


def write_hub_directories(root, splits=SPLITS):
    for split, samples in splits.items():
        for shard in range(2):
            write_table(root / f"default/{split}/000{shard}.parquet", samples[shard::2])
    return root


def write_parquet_column(root, splits=SPLITS, column="split"):
    names = [split for split, samples in splits.items() for _ in samples]
    write_table(root / "all.parquet", [s for samples in splits.values() for s in samples], **{column: names})
    return root


def write_npz_file(root, splits=SPLITS, images="{}_images", labels="{}_labels"):
    arrays = {images.format(split): [s.image for s in samples] for split, samples in splits.items()}
    arrays |= {labels.format(split): [[s.label] for s in samples] for split, samples in splits.items()}
    root.mkdir(parents=True, exist_ok=True)
    np.savez(root / "arrays.npz", **arrays)
    return root


def write_npz_files(root, splits=SPLITS):
    root.mkdir(parents=True, exist_ok=True)
    for split, samples in splits.items():
        np.savez(root / f"{split}.npz", x=[s.image for s in samples], y=[s.label for s in samples])
    return root


def write_cub(root):
    rows = list(
        enumerate(sorted([(s.name, s.label, 1) for s in TRAIN] + [(s.name, s.label, 0) for s in TEST]), 1)
    )
    write_lines(root / "images.txt", (f"{i} {label}/{name}" for i, (name, label, _) in rows))
    write_lines(root / "image_class_labels.txt", (f"{i} {CLASSES.index(row[1]) + 1}" for i, row in rows))
    write_lines(root / "train_test_split.txt", (f"{i} {row[2]}" for i, row in reversed(rows)))
    write_lines(root / "classes.txt", (f"{i} {label}" for i, label in enumerate(CLASSES, 1)))
    return write_tree(root, pattern="images/{label}/{name}")


def write_food101(root):
    for split, samples in SPLITS.items():
        write_lines(root / f"meta/{split}.txt", (f"{s.label}/{s.name.removesuffix('.png')}" for s in samples))
        write_file(root / f"meta/{split}.json", "{}")
    write_lines(root / "meta/classes.txt", CLASSES)
    return write_tree(root, pattern="images/{label}/{name}")


WRITERS = (
    write_tree,
    write_csv_files,
    write_csv_column,
    write_path_lists,
    write_metadata_csv,
    write_metadata_jsonl,
    write_parquet_files,
    write_hub_shards,
    write_hub_directories,
    write_parquet_column,
    write_npz_file,
    write_npz_files,
)
"""The writers that take any split names."""
