"""A run's time and peak memory on this machine, estimated from a few timed steps on noise."""

import math
import time
from collections import deque
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate, pairwise
from statistics import median
from typing import Any

import numpy as np
import torch

from cilbench.budgets import image_codec
from cilbench.budgets.encodings import Encodings
from cilbench.engine.exemplars import add_exemplars
from cilbench.engine.learner import train_strategy
from cilbench.engine.spec import RunSpec
from cilbench.memory.buffer import ReplayBuffer
from cilbench.networks.frozen_backbone import FrozenBackbone
from cilbench.networks.network import ExpandableNetwork
from cilbench.networks.timm_layers import skip_forward_passes
from cilbench.networks.timm_models import is_timm_name
from cilbench.planning.dry_run import iterate_boundaries, make_noise_images
from cilbench.planning.online_timing import time_online_run
from cilbench.planning.planner import RunPlan, make_plan
from cilbench.planning.storage import sample_images
from cilbench.records.schema import compute_digest
from cilbench.runtime.device import Hardware
from cilbench.suites.schema import Suite
from cilbench.training.fit_spec import TrainerCallback
from cilbench.training.inference import infer
from cilbench.training.sampler import plan_epoch
from cilbench.training.strategy import Strategy, has_capability
from cilbench.training.task import Task
from cilbench.training.trainer import Trainer

TIMED_STEPS = 6
TIMED_CPU_IMAGES = 2  # For a frozen timm backbone, which a CPU runs on one image at a time.
TEST_IMAGES_PER_TRAINING_IMAGE = 0.2  # A plan does not open the test set.
STATE_COPIES = 4  # Live, stored, restored and in the checkpoint's buffer.


@dataclass(frozen=True, kw_only=True)
class _TaskTiming:
    task_index: int
    step_seconds: float
    """For one step of the recipe's length, summed over the task's phases."""
    inference_seconds: float
    """For one image."""
    feature_seconds: float
    """For one image that is not in the feature cache."""
    frozen_view_count: int
    peak_memory_bytes: int


class _StepClock(TrainerCallback):
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.timestamps: list[float] = []

    def on_step_end(self) -> None:
        self.timestamps.append(_read_clock(self.device))


def _read_clock(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def make_plan_rows(suite: Suite, estimate: bool) -> list[dict[str, Any]]:
    """Return the plan of `suite` as rows. With `estimate`, add each run's `seconds` and `memory_bytes`."""
    plans = make_plan(suite)
    if not estimate:
        return [plan.to_row() for plan in plans]
    hardware = Hardware.choose(suite.device, suite.precision, suite.cuda_graphs)
    timings: dict[str, list[_TaskTiming]] = {}
    get_codec_seconds = cache(partial(_time_codec, suite))
    rows = []
    for plan in plans:
        spec = plan.spec
        cost: dict[str, Any] = {"seconds": None, "memory_bytes": None}
        if not plan.infeasible_reason and spec.scenario_name == "online":
            timing = time_online_run(plan, hardware, partial(_read_clock, hardware.device))
            state_bytes = STATE_COPIES * (plan.model_bytes + plan.exemplars * math.prod(spec.image_shape))
            cost = {
                "seconds": round(timing.estimate_seconds(plan, TEST_IMAGES_PER_TRAINING_IMAGE), 1),
                "memory_bytes": timing.peak_memory_bytes + state_bytes,
            }
        elif not plan.infeasible_reason:
            key = compute_digest([spec.strategy_name, spec.options, spec.backbone, spec.encodings])
            if key not in timings:
                timings[key] = _time_tasks(spec, hardware)
            cost = _extrapolate_cost(plan, timings[key], get_codec_seconds(spec.encodings))
        rows.append(plan.to_row() | cost | {"seeds": len(suite.replicates)})
    return rows


def _time_tasks(spec: RunSpec, hardware: Hardware) -> list[_TaskTiming]:
    """Time the first task, the second, in which distillation starts, and the last."""
    hardware.prepare()
    timings = []

    def train(strategy: Strategy, task: Task) -> None:
        if task.index in (0, 1, task.total_tasks - 1):
            timings.append(_time_task(spec, strategy, task))
        # A strategy on cached features may keep those of its task's images for the boundary.
        is_trained = timings[-1].task_index == task.index and not _uses_feature_cache(strategy, task)
        if has_capability(type(strategy), "sized_by_training") and not is_trained:
            with skip_forward_passes():  # Only its size matters.
                train_strategy(strategy, task)

    deque(iterate_boundaries(spec, hardware, train=train, runs_backbone=True), maxlen=0)
    return timings


def _uses_feature_cache(strategy: Strategy, task: Task) -> bool:
    is_frozen = isinstance(getattr(strategy, "network", None), FrozenBackbone)
    return is_frozen and is_timm_name(task.context.backbone)


def _time_task(spec: RunSpec, strategy: Strategy, task: Task) -> _TaskTiming:
    """Train `strategy` for a few full-size steps on noise, in place of the dry run's `task`."""
    phase = spec.recipe.incremental_phase.with_length(TIMED_STEPS, "steps")
    context, clock = (
        replace(task.context, recipe=spec.recipe.map_phases(lambda _: phase)),
        _StepClock(task.device),
    )
    trainer = Trainer(
        context=context,
        task_index=task.index,
        callbacks=[*task.trainer.callbacks, clock],
        supports_cuda_graph=task.trainer.supports_cuda_graph,
    )
    images = make_noise_images(spec.recipe.batch_size, spec.image_shape, task.device)
    labels = task.labels[torch.arange(len(images)) % len(task.labels)]
    strategy.task = timed_task = replace(task, images=images, labels=labels, trainer=trainer)
    network = getattr(strategy, "network", None)
    uses_feature_cache = _uses_feature_cache(strategy, task)
    with skip_forward_passes() if uses_feature_cache else nullcontext():
        train_strategy(strategy, timed_task)
        if strategy.rehearses and not trainer.metrics.steps:  # It learns from its filled replay buffer alone.
            memory, strategy.memory = strategy.memory, ReplayBuffer(spec.image_shape, task.device)
            add_exemplars(strategy, timed_task, [len(images)] * (task.classes - task.old_classes), images)
            strategy.refresh(timed_task)
            strategy.memory = memory
    strategy.task, task.trainer.phase_count = task, trainer.phase_count
    durations = [after - before for before, after in pairwise(clock.timestamps)] or [0.0]
    view_features = trainer.frozen_branches.view_features
    return _TaskTiming(
        task_index=task.index,
        step_seconds=median(durations) * trainer.metrics.steps / TIMED_STEPS,
        inference_seconds=_time_inference(network, timed_task),
        feature_seconds=_time_features(network, timed_task) if uses_feature_cache else 0.0,
        frozen_view_count=0 if view_features is None else len(view_features),
        peak_memory_bytes=trainer.metrics.peak_memory_bytes,
    )


def _time_inference(network: object, task: Task) -> float:
    """Return the seconds that a frozen copy of `network` takes for one image of `task`."""
    if not isinstance(network, ExpandableNetwork):
        return 0.0
    return _time_module(task.frozen_copy(network), task.images, task)


def _time_features(backbone: Any, task: Task) -> float:
    """Return the seconds that the `FrozenBackbone` `backbone` takes for one image, without the cache."""
    return _time_module(
        backbone.blocks, task.images[:TIMED_CPU_IMAGES] if task.images.is_cpu else task.images, task
    )


def _time_module(module: torch.nn.Module, images: torch.Tensor, task: Task) -> float:
    run_inference = partial(infer, module, images, task.context.hardware)
    run_inference()
    start = _read_clock(task.device)
    run_inference()
    return (_read_clock(task.device) - start) / len(images)


def _time_codec(suite: Suite, encodings: Encodings) -> float:
    """Return the seconds to encode one image. It uses real images, since the work depends on their detail."""
    if encodings.exemplars == "raw":
        return 0
    images, start = sample_images(suite), time.perf_counter()
    image_codec.measure_bytes_per_image(images, encodings)
    return (time.perf_counter() - start) / len(images) / torch.get_num_threads()


def _extrapolate_cost(plan: RunPlan, timings: list[_TaskTiming], codec_seconds: float) -> dict[str, Any]:
    spec, rehearses = plan.spec, plan.spec.load_strategy_class().rehearses
    task_sizes = [sum(counts) for counts in spec.image_counts]
    buffer_sizes = [0, *plan.exemplars_by_task]
    timed_indices = [timing.task_index for timing in timings]
    seconds = timings[-1].feature_seconds * (1 + TEST_IMAGES_PER_TRAINING_IMAGE) * sum(task_sizes)
    for index, (new_count, seen_count) in enumerate(zip(task_sizes, accumulate(task_sizes), strict=True)):
        train_count = new_count + buffer_sizes[index]
        layout = plan_epoch(
            spec.recipe, new_count=new_count, replay_count=buffer_sizes[index], old_class_fraction=0
        )
        step_count = layout.count_steps(spec.recipe.get_phase(index))
        seconds += step_count * np.interp(index, timed_indices, [timing.step_seconds for timing in timings])
        inferred_count = new_count * rehearses + TEST_IMAGES_PER_TRAINING_IMAGE * seen_count
        inferred_count += timings[-1].frozen_view_count * train_count * bool(index)
        seconds += inferred_count * np.interp(
            index, timed_indices, [timing.inference_seconds for timing in timings]
        )
        encoded_count = buffer_sizes[index + 1] * new_count / seen_count
        encoded_count += new_count * (spec.encodings.is_lossy and index > 0)
        seconds += codec_seconds * encoded_count * rehearses
    image_bytes = math.prod(spec.image_shape)
    state_bytes = STATE_COPIES * (plan.model_bytes + max(buffer_sizes) * image_bytes)
    data_bytes = image_bytes * max(size * (2 if index else 1) for index, size in enumerate(task_sizes))
    return {
        "seconds": round(seconds, 1),
        "memory_bytes": max(timing.peak_memory_bytes for timing in timings) + state_bytes + data_bytes,
    }
