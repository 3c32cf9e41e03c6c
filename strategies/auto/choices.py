"""Choosing a backbone and encodings from the budget and the size of the stream alone."""

import math

import numpy as np
import torch

from cilbench.budgets.encodings import Encodings, SizedEncodings
from cilbench.networks.backbones import Shape, make_backbone

MAX_MODEL_FRACTION = 0.35
# The second byte of an fp16 weight displaces exemplars, so only a model below this fraction gets it.
MAX_FP16_FRACTION = 0.2
MIN_LOSSY_PIXELS = 256  # Smaller images lose too much detail in a lossy codec.
WIDTHS = (64, 48, 40, 32, 24, 16, 12, 8, 6, 4, 3, 2)  # A step's time grows with the square of the width.


def select_storage(
    budget_bytes: int, shape: Shape, image_count: int, class_count: int
) -> tuple[str, Encodings]:
    """Return a backbone's name and the encodings for a stream of `image_count` images of `shape`."""
    backbone, weight_count = _find_widest_backbone(MAX_MODEL_FRACTION * budget_bytes, shape, class_count)
    lossless = Encodings(exemplars="png", weights="fp16")
    if weight_count * lossless.weight_bytes > MAX_FP16_FRACTION * budget_bytes:
        lossless = Encodings(exemplars="png", weights="int8")
    stored_fraction = (budget_bytes - weight_count * lossless.weight_bytes) / (image_count * math.prod(shape))
    if stored_fraction >= 1 or shape[1] * shape[2] < MIN_LOSSY_PIXELS:
        return backbone, lossless
    # New data passes through the codec too, so a smaller size costs more accuracy than extra exemplars gain.
    size_fraction = np.interp(stored_fraction, (0.004, 0.015, 0.045, 0.08), (0.07, 0.1, 0.1, 0.175))
    return backbone, SizedEncodings("avif", lossless.weights, size_fraction=float(size_fraction))


def _find_widest_backbone(max_weight_count: float, shape: Shape, class_count: int) -> tuple[str, int]:
    """Return its name and its weight count, the head included. If none fits, return the narrowest."""
    for width in WIDTHS:
        with torch.device("meta"):
            backbone = make_backbone(f"small{width}", shape)
        weight_count = backbone.parameter_count + backbone.feature_size * class_count
        if weight_count <= max_weight_count:
            break
    return f"small{width}", weight_count
