"""Parquet files of encoded images or image paths, as on the Hugging Face Hub."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from cilbench.data.examples import DatasetOptions, Example, RawSplit
from cilbench.data.readers import columns
from cilbench.data.readers.image_lists import check_labels, resolve_paths
from cilbench.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Shard:
    """One parquet file, with everything but its encoded images in memory.

    Attributes:
        file: Its path.
        image_column: The column of encoded images or of paths.
        labels: The label of each row.
        domains: The domain of each row, by row index. It is empty without a domain column.
        splits: The split name of each row, which is "" without a split column.
        paths: The image file of each row that has no encoded image, by row index.
    """

    file: Path
    image_column: str
    labels: list
    domains: dict[int, str]
    splits: list[str]
    paths: dict[int, Path]


def read_splits(files: Sequence[Path], options: DatasetOptions) -> dict[str, RawSplit]:
    """Return the splits of the shards `files`, by split column value, or under "" without a column."""
    shards = [_read_shard(file, options) for file in files]
    dependencies = [*files, *(path for shard in shards for path in shard.paths.values())]
    names = sorted({name for shard in shards for name in shard.splits}) or [""]
    return {
        name: RawSplit(examples=partial(_iterate_examples, shards, name), files=dependencies)
        for name in names
    }


@contextmanager
def _open_file(file: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as table:
            yield table
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{file} is not a readable parquet file ({error})") from error


def _read_shard(file: Path, options: DatasetOptions) -> Shard:
    with _open_file(file) as table:
        schema = table.schema_arrow
        binary = [field.name for field in schema if "binary" in str(field.type)]
        defaults = ["img", "image", *(binary if len(binary) == 1 else []), *columns.PATH_COLUMNS]
        image = columns.select_column(file, schema.names, "image_column", options.image_column, defaults)
        others = [name for name in schema.names if name != image]
        requested = [options.label_column] if options.label_column else columns.LABEL_COLUMNS
        label = columns.find_column(file, others, requested)
        domain = columns.select_domain_column(file, schema.names, options, (image, label))
        others = [name for name in others if name != domain]
        scalars = [
            n for n in others if n not in (label, *binary) and not pa.types.is_nested(schema.field(n).type)
        ]
        values = {
            name: set(map(columns.normalize_split_value, table.read([name])[0].unique().to_pylist()))
            for name in scalars
        }
        split = columns.select_split_column(file, values, options)
        others = [name for name in others if name != split]
        label = label or columns.select_column(
            file, schema.names, "label_column", options.label_column, others if len(others) == 1 else []
        )
        labels = table.read([label])[0].to_pylist()
        splits = table.read([split])[0].to_pylist() if split else [None] * len(labels)
        domains = table.read([domain])[0].to_pylist() if domain else []
        paths = _read_paths(table, image)
    if domain and (domain_names := _get_class_names(schema, domain)):
        domains = [domain_names.get(value) for value in domains]
    if class_names := _get_class_names(schema, label):
        labels = [class_names.get(value, value) for value in labels]
    else:
        rows = {value: row for row, value in enumerate(labels) if isinstance(value, str)}
        check_labels({value: Example(f"{file}, row {row}", None, value) for value, row in rows.items()})
    return Shard(
        file=file,
        image_column=image,
        labels=labels,
        domains=columns.read_domains(file, dict(enumerate(domains)), "row"),
        splits=list(map(columns.normalize_split_value, splits)),
        paths=dict(resolve_paths(file, paths, unit="row")) if paths else {},
    )


def _read_paths(table: pq.ParquetFile, image_column: str) -> dict[int, str]:
    """Return the path of each row that has no encoded image. The file's statistics usually show none."""
    metadata = table.metadata
    statistics = [
        chunk.statistics
        for group in map(metadata.row_group, range(metadata.num_row_groups))
        for chunk in map(group.column, range(group.num_columns))
        if chunk.path_in_schema in (image_column, f"{image_column}.bytes")
    ]
    has_bytes = "binary" in str(table.schema_arrow.field(image_column).type)
    if has_bytes and statistics and all(each and each.null_count == 0 for each in statistics):
        return {}
    cells = enumerate(_iterate_image_cells(table, image_column))
    return {row: cell.replace("\\", "/") for row, cell in cells if isinstance(cell, str)}


def _iterate_image_cells(table: pq.ParquetFile, image_column: str) -> Iterator[bytes | str | None]:
    for batch in table.iter_batches(128, columns=[image_column]):
        for cell in batch[0].to_pylist():
            yield cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell


def _get_class_names(schema: pa.Schema, label_column: str) -> dict[int, str]:
    """Return the names of a Hugging Face ClassLabel column, by class number."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    names = metadata.get("info", {}).get("features", {}).get(label_column, {})
    names = names.get("names", []) if isinstance(names, dict) and names.get("_type") == "ClassLabel" else []
    # ImageNet has two classes named "crane", which must stay two classes.
    counts = Counter(name.casefold() for name in names)
    return {i: name if counts[name.casefold()] == 1 else f"{name} ({i})" for i, name in enumerate(names)}


def _iterate_examples(shards: Sequence[Shard], split: str) -> Iterator[Example]:
    for shard in shards:
        with _open_file(shard.file) as table:
            for row, cell in enumerate(_iterate_image_cells(table, shard.image_column)):
                if shard.splits[row] == split:
                    content = shard.paths.get(row, cell)
                    yield Example(
                        location=f"{shard.file}, row {row}",
                        content=content,
                        label=shard.labels[row],
                        domain=shard.domains.get(row, ""),
                    )
