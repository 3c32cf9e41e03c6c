"""The backbone and the encodings of a run, and the size of one of its exemplars."""

import math
from dataclasses import fields
from typing import Any

import numpy as np
import PIL
import torch
from pydantic import TypeAdapter, ValidationError

from cilbench.budgets import image_codec
from cilbench.budgets.encodings import DEFAULT_ENCODINGS, Encodings, SizedEncodings
from cilbench.budgets.rules import RULES
from cilbench.errors import InputError
from cilbench.planning.variants import StrategyConfig
from cilbench.suites.schema import Suite
from cilbench.training.context import ScenarioInfo
from cilbench.validation import format_validation_error

_ENCODINGS_ADAPTER = TypeAdapter(Encodings)


def resolve_storage(
    suite: Suite, config: StrategyConfig, budget: int | None, scenario: ScenarioInfo, class_count: int
) -> tuple[str, Encodings]:
    """Return the backbone and the encodings of `config` at `budget` bytes, for `class_count` classes.

    A variant's settings take precedence, then the caller's overrides, then the strategy's `choose_storage`,
    and last the suite file. Under a `model_fraction`, the backbone only names the family.
    """
    strategy_class = config.strategy_class
    name, lineage = config.label, config.lineage
    backbone, encodings = suite.backbone, suite.encodings
    choice = budget and strategy_class.choose_storage(
        budget, scenario.image_shape, scenario.image_count, class_count
    )
    if choice:
        chosen_backbone, chosen_encodings = choice
        if isinstance(chosen_encodings, SizedEncodings) and image_codec.is_available(
            chosen_encodings.exemplars
        ):
            chosen_encodings = image_codec.fit_quality(sample_images(suite), chosen_encodings)
        overrides = suite.overridden
        backbone, lineage = overrides.get("backbone", chosen_backbone), lineage[:2]
        changes = {
            field.name: overrides[field.name] for field in fields(Encodings) if field.name in overrides
        }
        encodings = _change_encodings(name, chosen_encodings, changes)
    encodings = _change_encodings(name, encodings, config.encodings)
    if encodings != DEFAULT_ENCODINGS and suite.accounting == "paper":
        raise InputError(
            f'{name} is stored encoded, which the paper rule cannot bill; set accounting = "strict"'
        )
    if not image_codec.is_available(encodings.exemplars):
        raise InputError(
            f"{name} needs {encodings.exemplars}, which this Pillow ({PIL.__version__}) was built without; "
            "install Pillow's own wheel, or choose other exemplars"
        )
    if budget and resolve_model_fraction(suite, config):
        return backbone, encodings
    return config.backbone or _find_pinned_backbone(suite, lineage, budget) or backbone, encodings


def resolve_model_fraction(suite: Suite, config: StrategyConfig) -> float | None:
    """Return the fraction of a budget for the model of `config`, or None if its backbone is given.

    A variant's settings take precedence. Then the nearest name in its lineage decides, and a pin wins.
    """
    if config.backbone or config.model_fraction:
        return None if config.backbone else config.model_fraction
    for name in (*config.lineage, "*"):
        if name in suite.pins or name in suite.model_fraction:
            return None if name in suite.pins else suite.model_fraction[name]
    return None


def _change_encodings(name: str, encodings: Encodings, changes: dict[str, Any]) -> Encodings:
    """Apply `changes` to `encodings`. If they select another codec, reset `quality` to its default."""
    keeps_codec = changes.get("exemplars", encodings.exemplars) == encodings.exemplars
    try:
        return _ENCODINGS_ADAPTER.validate_python(
            vars(encodings) | ({} if keeps_codec else {"quality": None}) | changes
        )
    except ValidationError as error:
        raise InputError(f"{name}: {format_validation_error(error)}") from error


def _find_pinned_backbone(suite: Suite, lineage: list[str], budget: int | None) -> str | None:
    """Return the first pinned name's backbone: its pin at or below `budget`, or else its lowest."""
    for pins in filter(None, map(suite.pins.get, lineage)):
        return pins[max((size for size in pins if budget is None or size <= budget), default=min(pins))]
    return None


def estimate_exemplar_bytes(suite: Suite, encodings: Encodings) -> int:
    """Return the billed bytes of one image and label. With a codec, this is the mean of a sample."""
    image_bytes = suite.dataset_info.image_bytes
    if encodings.exemplars != "raw":
        image_bytes = math.ceil(image_codec.measure_bytes_per_image(sample_images(suite), encodings))
    return RULES[suite.accounting].get_bytes_per_exemplar(image_bytes)


def sample_images(suite: Suite) -> torch.Tensor:
    """Return a fixed sample of the training images, as uint8 (N, channels, height, width)."""
    images = suite.image_set.train.images
    sample = np.array(images[image_codec.sample_indices(len(images), suite.dataset_info.shape)])
    return torch.from_numpy(sample).permute(0, 3, 1, 2)
