"""Small data sets, tasks and strategies for tests."""

import io
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

from cilbench.engine.learner import Learner, TaskData
from cilbench.runtime.device import Hardware
from cilbench.training.batch import Batch
from cilbench.training.context import RunContext, ScenarioInfo
from cilbench.training.fit_spec import TrainerCallback
from cilbench.training.recipes import RECIPES
from cilbench.training.task import Task
from cilbench.training.trainer import Trainer
from tests.support.tiny_vit import INPUT_SIZE, TINY_VIT, get_tiny_vit_digest


def get_results(run):
    """Return the results of `run`, a row of a table of runs, that must be reproducible."""
    assert run.status == "done", run.message
    names = "task_accuracies", "top5_accuracy", "ledger", "train_steps", "train_macs"
    return [[task[name] for name in names] for task in run.tasks]


def write_parquet(path, images, labels, columns=("img", "fine_label")):
    """Write `images` as PNG files and `labels` to the parquet file `path`, under the names `columns`."""

    def encode_png(image):
        stream = io.BytesIO()
        Image.fromarray(image).save(stream, "png")
        return {"bytes": stream.getvalue(), "path": None}

    path.parent.mkdir(parents=True, exist_ok=True)
    content = [encode_png(image) for image in images], np.asarray(labels).tolist()
    pq.write_table(pa.table(dict(zip(columns, content, strict=True))), path)


def make_noise(count, shape=(8, 8, 3), seed=0):
    """Return `count` random uint8 images of `shape` (height, width, channels)."""
    return np.random.default_rng(seed).integers(0, 256, (count, *shape), dtype=np.uint8)


def make_sorted_pairs(images, labels):
    """Return (label, pixel bytes) pairs in sorted order, for comparing data sets."""
    return sorted((label, image.tobytes()) for image, label in zip(images, labels, strict=True))


def get_labeled_images(data, split="train"):
    """Return `make_sorted_pairs` of one `split` of the data set `data`."""
    part = getattr(data, split)
    return make_sorted_pairs(part.images, [data.classes[number] for number in part.labels])


def make_context(backbone, hardware=None, recipe="paper", steps=1, side=16, **recipe_changes):
    """Return the context of a run on color images of `side` pixels, whose phases have `steps` steps."""
    recipe = RECIPES[recipe]("icarl")
    recipe = recipe.map_phases(lambda _: recipe.incremental_phase.with_length(steps, "steps"))
    context = RunContext(
        scenario=ScenarioInfo(image_shape=(3, side, side)),
        backbone=backbone,
        recipe=replace(recipe, **recipe_changes),
        hardware=hardware or Hardware.choose("cpu", "fp32"),
    )
    if backbone != TINY_VIT:
        return context
    # The strategies that tune a transformer divide their parameters between all tasks.
    scenario = replace(context.scenario, task_count=2, class_count=4)
    return replace(context, scenario=scenario, pretrained_digest=get_tiny_vit_digest(), input_size=INPUT_SIZE)


def make_noise_task_data(index, context, count=16, size=2):
    """Return task `index`, of `count` images and `size` new classes. Its labels include the old classes."""
    device, (channels, height, width) = context.hardware.device, context.scenario.image_shape
    images = torch.from_numpy(make_noise(count, (height, width, channels), index)).permute(0, 3, 1, 2)
    classes = size * (index + 1)
    labels = torch.arange(count, device=device) % classes
    return TaskData(
        index=index, old_classes=size * index, classes=classes, images=images.to(device), labels=labels
    )


def make_noise_task(index, backbone, hardware, recipe="paper", steps=1, count=16, size=2, **settings):
    """Return a task of random images that belongs to no strategy. `settings` change the recipe."""
    context = make_context(backbone, hardware, recipe, steps, **settings)
    data = make_noise_task_data(index, context, count, size)
    return Task(**vars(data), trainer=Trainer(context=context, task_index=index))


def make_batch(images, labels, indices=None, *, old_classes=0, log_prior=None, fields=None):
    """Return a batch of normalized `images`, whose `labels` below `old_classes` are exemplars."""
    return Batch(
        images=images,
        labels=labels,
        indices=indices,
        raw_images=None,
        is_replay=labels < old_classes,
        fields=fields or {},
        _get_log_prior=lambda: log_prior,
    )


def make_strategy_at_task(
    strategy_class,
    tasks,
    backbone="resnet14",
    hardware=None,
    options=None,
    train=True,
    count=16,
    size=2,
    **settings,
):
    """Return a strategy after `before_task` of the last of `tasks` tasks, and that task."""
    torch.manual_seed(0)
    context = make_context(backbone, hardware, **settings)
    learner = Learner(strategy_class=strategy_class, options=options or {}, context=context)
    for index in range(tasks):
        task = learner.begin_task(make_noise_task_data(index, context, count, size))
        if train and index < tasks - 1:
            learner.strategy.train(task)
            learner.strategy.after_task(task)
    return learner.strategy, task


def capture_fit_specs(strategy, task, before_each=lambda: None, hook="train"):
    """Call the method `hook` of `strategy`, and return its phases. `before_each` runs before each phase."""
    fit_specs = []

    class Capture(TrainerCallback):
        def on_fit_start(self, spec):
            before_each()
            fit_specs.append(spec)
            return spec

    task.trainer.callbacks.append(Capture())
    getattr(strategy, hook)(task)
    return fit_specs


def randomize_batch_norm(module):
    """Return `module` in evaluation mode, with random BatchNorm parameters and statistics."""
    for norm in module.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            for values in (norm.weight, norm.bias, norm.running_mean):
                values.data.normal_(0.3, 0.5)
            norm.running_var.uniform_(0.5, 2)
    return module.eval()


def sum_billed_bytes(task, kind=None, attribute=None):
    """Return the bytes in the ledger of the recorded `task`, optionally of one `kind` or `attribute`."""
    return sum(
        entry["bytes"]
        for entry in task["ledger"]
        if kind in (None, entry["kind"]) and attribute in (None, entry["attribute"])
    )


def write_npz(path, counts, shape=(8, 8)):
    """Write random images of `shape`, `counts[i]` of class i, into the directory `path`. Return the file."""
    labels = np.repeat(np.arange(len(counts)), counts)
    tests = {"x_test": make_noise(len(counts), shape, 1), "y_test": np.arange(len(counts))}
    np.savez(path / "data.npz", x_train=make_noise(len(labels), shape), y_train=labels, **tests)
    return path / "data.npz"
