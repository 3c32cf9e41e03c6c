"""Loading of a data set from a name, a path or a Python object."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from cilbench import extensions
from cilbench.data import known
from cilbench.data.decoding import load_cached_dataset
from cilbench.data.examples import DatasetOptions
from cilbench.data.images import DatasetInfo, ImageSet
from cilbench.data.readers import builtin, layouts
from cilbench.data.readers.builtin import DOWNLOADS, IMAGENET100, NAMED_DATASETS
from cilbench.data.readers.layouts import ResolvedData
from cilbench.errors import InputError

DEFAULT_OPTIONS = DatasetOptions()


def get_dataset_names() -> list[str]:
    """Return the names that `load` accepts, including those of installed packages."""
    return ["digits", *NAMED_DATASETS, *extensions.get_entry_point_names("datasets")]


def get_known_dataset_info(
    data: Any, dataset_options: DatasetOptions = DEFAULT_OPTIONS, validation: float = 0.0
) -> DatasetInfo | None:
    """Return the properties of `data` if planning needs no download to know them, else None.

    `dataset_options` and the `validation` fraction are those of the suite.
    """
    if not isinstance(data, str) or data not in NAMED_DATASETS:
        return None
    is_local = data == IMAGENET100.name and Path(data).is_dir()
    if is_local or dataset_options.train_split or dataset_options.test_split or dataset_options.domain_column:
        return None
    info, fingerprint = NAMED_DATASETS[data], known.get_known_datasets().get(data)
    height, width = dataset_options.image_size or info.shape[1:]
    shape, copy_groups = (info.shape[0], height, width), fingerprint.copy_groups if fingerprint else ()
    if validation and copy_groups and shape != info.shape:
        return None  # Resizing changes the row order, and with it the copies that the validation split moves.
    return replace(info, shape=shape, copy_groups=copy_groups)


def load(data: Any, dataset_options: DatasetOptions = DEFAULT_OPTIONS) -> ImageSet:
    """Decode `data` into the cache if necessary, and return it.

    Args:
        data: A data set name, a path, a torch data set of (image, label) pairs, a (train, test) pair of
            them, or an Avalanche benchmark. A str that is a name is never a path; a Path always is.
        dataset_options: The suite keys that determine how it is read.
    """
    try:
        resolved = _resolve(data, dataset_options)
        image_set = load_cached_dataset(resolved.name, resolved.source, dataset_options)
        if isinstance(data, str) and data in DOWNLOADS and dataset_options == DEFAULT_OPTIONS:
            known.register_dataset(data, image_set)
    except OSError as error:
        raise InputError(f"the data cannot be read into the cache: {error}") from error
    source = resolved.source
    # A directory's name says nothing about its content, so only a verified name enables flipping.
    is_verified = resolved.is_named or image_set.is_recognized
    generation = (
        f"generated with test_share={dataset_options.test_share}, split_seed={dataset_options.split_seed}"
    )
    descriptions = ["" if source.test else generation, source.split_description]
    return replace(
        image_set,
        mirrorable=is_verified
        and image_set.name in NAMED_DATASETS
        and NAMED_DATASETS[image_set.name].mirrorable,
        generated_split=source.test is None,
        split_description="; ".join(filter(None, descriptions)),
        layout=source.layout,
        skipped_files=resolved.skipped_files,
    )


def _resolve(data: Any, options: DatasetOptions) -> ResolvedData:
    if not isinstance(data, str | Path):
        from cilbench.data.readers import torch_dataset

        return ResolvedData(name="data from Python", source=torch_dataset.read(data, options))
    if data == "digits":
        return ResolvedData(name="digits", source=builtin.read_digits(options), is_named=True)
    if isinstance(data, str) and data in DOWNLOADS:
        return ResolvedData(name=data, source=DOWNLOADS[data].read(None, options), is_named=True)
    if isinstance(data, str) and data in extensions.get_entry_point_names("datasets"):
        provided = extensions.load("datasets", data)()
        return replace(
            _resolve(Path(provided) if isinstance(provided, str) else provided, options), name=data
        )
    if (path := Path(data).expanduser()).exists():
        resolved = layouts.read_path(path, options)
        return replace(resolved, name=data, is_named=True) if data == IMAGENET100.name else resolved
    if data == IMAGENET100.name:
        raise InputError("ImageNet cannot be downloaded; set --data to a directory with train/ and val/")
    raise InputError(
        f"no data at {str(data)!r}; expected a directory, a file, or one of: {', '.join(get_dataset_names())}"
    )
