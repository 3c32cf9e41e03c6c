"""Accuracy against the cost of inference, at each operating point of a finished strategy."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from cilbench.engine.evaluation import Evaluator, Scores, prepare_for_inference
from cilbench.records.schema import OperatingPoint
from cilbench.runtime.device import Hardware
from cilbench.training.augmentation import normalize
from cilbench.training.strategy import Strategy, apply_options

WARM_UP_IMAGES = 3
# Where the cost depends on the image, its mean needs many images.
TIMED_IMAGES, TIMED_IMAGES_IF_DYNAMIC = 20, 300


def measure_operating_points(
    restore_strategy: Callable[[], Strategy], evaluator: Evaluator, stored_scores: Scores
) -> list[OperatingPoint]:
    """Score and time a new copy from `restore_strategy` at each of its operating points.

    The first point is the strategy as it was stored, whose `stored_scores` are already known.
    """
    hardware, other_settings = evaluator.hardware, restore_strategy().operating_points()
    images = next(evaluator.scenario.iterate_test_data(evaluator.last_task_index)).images
    inputs = normalize(
        images[: TIMED_IMAGES_IF_DYNAMIC if other_settings else TIMED_IMAGES].to(hardware.device)
    )

    def measure_point(settings: dict[str, Any]) -> OperatingPoint:
        strategy = restore_strategy()
        apply_options(strategy, settings)
        scores = evaluator.compute_scores(strategy) if settings else stored_scores
        return OperatingPoint(
            settings=settings,
            accuracy=scores.accuracy,
            task_choice_accuracy=scores.task_choice_accuracy,
            within_task_accuracy=scores.within_task_accuracy,
            macs=scores.inference_macs,
            latency_seconds=measure_latency(prepare_for_inference(strategy, hardware), inputs, hardware),
        )

    return [measure_point(settings) for settings in ({}, *other_settings)]


@torch.no_grad()
def measure_latency(strategy: Strategy, inputs: Tensor, hardware: Hardware) -> float | None:
    """Return the mean seconds from one of the normalized `inputs` to its label.

    Returns None if `predict` fails on a batch of one image, which must not cost a finished run.
    """

    def time_predictions(images: Tensor) -> float:
        start = time.perf_counter()
        for image in images.split(1):
            strategy.predict(image).argmax().item()
        return (time.perf_counter() - start) / len(images)

    with hardware.autocast(), suppress(IndexError, RuntimeError, ValueError):
        time_predictions(inputs[:WARM_UP_IMAGES])
        return time_predictions(inputs)
    return None
