"""The forms in which exemplars and weights can be stored."""

from dataclasses import dataclass
from typing import Literal

Codec = Literal["raw", "png", "jpeg", "webp", "avif"]
WeightType = Literal["fp32", "fp16", "int8", "int6", "int4"]

DEFAULT_QUALITIES = {"jpeg": 75, "webp": 75, "avif": 50}
"""The default quality of each lossy codec."""
WEIGHT_BITS = {"fp32": 32, "fp16": 16, "int8": 8, "int6": 6, "int4": 4}


@dataclass(frozen=True)
class Encodings:
    """How exemplars and weights are stored between tasks, and therefore billed."""

    exemplars: Codec = "raw"
    weights: WeightType = "fp32"
    quality: int | None = None
    """The quality of a lossy codec, from 1 to 100. None selects the codec's default."""

    def __post_init__(self) -> None:
        if self.quality is None:
            object.__setattr__(self, "quality", DEFAULT_QUALITIES.get(self.exemplars))
        elif not self.is_lossy:
            raise ValueError(
                f"{self.exemplars} exemplars have no quality; set exemplars to jpeg, webp or avif"
            )
        elif not 1 <= self.quality <= 100:
            raise ValueError(f"quality is {self.quality}; it must be from 1 to 100")

    @property
    def is_lossy(self) -> bool:
        """Whether the exemplars' codec changes pixels."""
        return self.exemplars in DEFAULT_QUALITIES

    @property
    def codec(self) -> str:
        """The exemplars' codec with its quality, such as webp-75."""
        return f"{self.exemplars}-{self.quality}" if self.is_lossy else self.exemplars

    @property
    def weight_bytes(self) -> float:
        """The bytes per encoded weight, without the scales of the integer types."""
        return WEIGHT_BITS[self.weights] / 8


@dataclass(frozen=True, kw_only=True)
class SizedEncodings(Encodings):
    """Encodings whose lossy codec is given a size. The planner finds the quality by encoding a sample."""

    size_fraction: float
    """The intended bytes of an encoded image, as a fraction of its raw bytes."""


DEFAULT_ENCODINGS = Encodings()
"""Raw pixels and fp32 weights, as in the papers."""
