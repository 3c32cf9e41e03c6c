"""Timing an online run on two short tasks of noise, for the estimate of its cost."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from cilbench.budgets.memory_budget import UNLIMITED_BUDGET
from cilbench.engine.callbacks import RunCallback, Stage
from cilbench.engine.evaluation import prepare_for_inference
from cilbench.engine.learner import Learner, TaskData
from cilbench.networks.timm_models import is_timm_name
from cilbench.planning.dry_run import make_noise_images
from cilbench.planning.planner import RunPlan
from cilbench.registry.module_state import ModuleState
from cilbench.runtime.device import Hardware
from cilbench.training.inference import infer
from cilbench.training.sampler import plan_epoch
from cilbench.training.strategy import Strategy
from cilbench.training.task import Task

TIMED_BATCHES = 30
TIMED_FIT_STEPS = 30


@dataclass(frozen=True, kw_only=True)
class OnlineTiming:
    """The measured cost of the parts of an online run."""

    image_seconds: float
    """For one image of the stream, with its share of the metering."""
    task_end_seconds: float
    """For `after_task`, `refresh` and storing, which every evaluation repeats."""
    inference_seconds: float
    """For one image."""
    peak_memory_bytes: int

    def estimate_seconds(self, plan: RunPlan, test_image_ratio: float) -> float:
        """Return the duration of one seed of `plan`, with `test_image_ratio` test images a training image."""
        interval, seconds, seen_count = plan.spec.recipe.evaluation_interval, 0.0, 0
        for image_count in map(sum, plan.spec.image_counts):
            evaluation_count = 1 + (seen_count % interval + image_count - 1) // interval
            seen_count += image_count
            scoring_seconds = test_image_ratio * seen_count * self.inference_seconds
            seconds += image_count * self.image_seconds
            seconds += evaluation_count * (self.task_end_seconds + scoring_seconds)
        return seconds


class _StageClock(RunCallback):
    """Notes when the latest task's training and boundary began, and its optimizer steps between them."""

    def __init__(self, read_clock: Callable[[], float]) -> None:
        self.read_clock = read_clock
        self.start_times: dict[Stage, float] = {}

    def on_train_start(self, strategy: Strategy, task: Task) -> None:
        self.metrics = task.trainer.metrics

    def on_stage_start(self, stage: Stage, task_index: int) -> None:
        self.start_times[stage] = self.read_clock()
        if stage == "boundary":
            self.stream_steps = self.metrics.steps


def time_online_run(plan: RunPlan, hardware: Hardware, read_clock: Callable[[], float]) -> OnlineTiming:
    """Time the strategy of `plan` on `hardware`. `read_clock` waits for the device, and returns seconds."""
    spec, recipe, clock = plan.spec, plan.spec.recipe, _StageClock(read_clock)
    strategy_class = spec.load_strategy_class()
    short_recipe = recipe.map_phases(lambda phase: phase.with_length(TIMED_FIT_STEPS, "steps"))
    images = make_noise_images(TIMED_BATCHES * recipe.batch_size, spec.image_shape, hardware.device)
    hardware.prepare()
    with ModuleState(strategy_class).isolate_state():
        # A dry run gives a timm backbone placeholder weights, so nothing is downloaded.
        is_dry_run = is_timm_name(spec.backbone)
        context = replace(spec.make_context(hardware), recipe=short_recipe, is_dry_run=is_dry_run)
        learner = Learner(
            strategy_class=strategy_class, options=spec.options, context=context, callbacks=[clock]
        )
        old_classes = 0
        for index, counts in enumerate(spec.image_counts[:2]):
            labels = old_classes + torch.arange(len(images), device=hardware.device) % len(counts)
            classes = old_classes + len(counts)
            data = TaskData(
                index=index, old_classes=old_classes, classes=classes, images=images, labels=labels
            )
            learner.run_task(data, UNLIMITED_BUDGET)
            old_classes = classes
        end_time = read_clock()
        predict = prepare_for_inference(learner.strategy, hardware).predict
        infer(predict, images, hardware)
        inference_start = read_clock()
        infer(predict, images, hardware)
        inference_seconds = read_clock() - inference_start
    task_end_seconds = end_time - clock.start_times["boundary"]
    if clock.metrics.steps > clock.stream_steps:  # It trains on its replay buffer at the end of a task.
        layout = plan_epoch(recipe, new_count=max(plan.exemplars, 1), replay_count=0, old_class_fraction=0)
        task_end_seconds *= layout.count_steps(recipe.incremental_phase) / TIMED_FIT_STEPS
    return OnlineTiming(
        image_seconds=(clock.start_times["boundary"] - clock.start_times["training"]) / len(images),
        task_end_seconds=task_end_seconds,
        inference_seconds=inference_seconds / len(images),
        peak_memory_bytes=hardware.get_memory_usage(),
    )
