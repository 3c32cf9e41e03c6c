"""The settings of `cilbench clone`."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from cilbench.data.examples import DatasetOptions, SplitName
from cilbench.errors import InputError, make_unknown_name_error
from cilbench.suites.values import Seed
from cilbench.training.options import Count, Fraction
from cilbench.validation import format_validation_error

DATASET_SETTINGS = {
    "test_share",
    "split_seed",
    "image_column",
    "label_column",
    "train_split",
    "test_split",
    "split_column",
}
"""The settings that mean what the suite keys of the same names do."""


class Settings(BaseModel, extra="forbid", strict=True):
    """How a clone is trained and evaluated."""

    share: Fraction = 0.3
    """The fraction of the cloned classes' training images that is used."""
    exemplars: Annotated[int, Field(ge=0)] = 20
    """The number of images of each of the target's classes, where the data has them."""
    size: Fraction = 0.25
    """A clone's bytes, as a fraction of its source's."""
    steps: Count = 600
    batch_size: Count = 128
    seed: Seed = 0
    validation: bool = False
    test_share: Annotated[float, Field(gt=0, lt=1)] = DatasetOptions.test_share
    split_seed: Seed = DatasetOptions.split_seed
    image_column: str | None = None
    label_column: str | None = None
    train_split: SplitName = None
    test_split: SplitName = None
    split_column: str | None = None
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"

    @classmethod
    def validate_settings(cls, values: dict[str, Any]) -> "Settings":
        """Return the settings with `values`. Raises InputError for an unknown name or an invalid value."""
        for name in values.keys() - cls.model_fields.keys():
            raise make_unknown_name_error("cloning setting", name, cls.model_fields)
        try:
            return cls(**values)
        except ValidationError as error:
            raise InputError(format_validation_error(error)) from error
