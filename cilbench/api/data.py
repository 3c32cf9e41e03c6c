"""Inspection of data sets."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cilbench.data.summary import DatasetSummary


def describe_data(data: Any, /, *, sheet: str | Path | None = None, **settings: Any) -> DatasetSummary:
    """Read `data` as a run would, and return what was understood. `print` formats the result.

    Args:
        data: Any value of the suite key `data`: a name, a path, torch data sets or an Avalanche benchmark.
        sheet: A .png file to which sample images of each class are written.
        settings: The suite keys that determine how data is read, such as `image_size` and `test_split`.
    """
    from cilbench.data import sources, summary
    from cilbench.data.examples import validate_dataset_options

    image_set = sources.load(data, validate_dataset_options(settings))
    if sheet is not None:
        summary.save_sample_sheet(image_set, Path(sheet))
    return summary.summarize_dataset(image_set)
