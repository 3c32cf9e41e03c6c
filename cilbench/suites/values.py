"""The types that several suite keys share."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field


def as_list(value: Any) -> list:
    """Return `value` if it is a list, or else a list of it."""
    return value if isinstance(value, list) else [value]


Count = Annotated[int, Field(gt=0)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
NonEmpty = Field(min_length=1)
Unique = AfterValidator(lambda values: list(dict.fromkeys(values)))
