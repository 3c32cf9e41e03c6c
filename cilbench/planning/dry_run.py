"""Taking a strategy through all its tasks on noise, to learn its size before any real training."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from cilbench.budgets.memory_budget import MemoryBudget
from cilbench.budgets.snapshot import Snapshot
from cilbench.engine.callbacks import RunCallback
from cilbench.engine.learner import Learner, TaskData, TrainFunction, train_strategy
from cilbench.engine.spec import RunSpec
from cilbench.errors import InputError
from cilbench.networks.timm_layers import TimmStage, skip_forward_passes
from cilbench.planning.backbone_support import check_backbone_support
from cilbench.registry.module_state import ModuleState
from cilbench.registry.user_files import describe_error
from cilbench.runtime.device import Hardware
from cilbench.training.strategy import Strategy, has_capability, is_user_defined
from cilbench.training.task import Task
from cilbench.training.trainables import find_instances

IMAGES_PER_CLASS = 16
EXEMPLARS_PER_CLASS = 2
MEASUREMENT_COUNT = 3


class _MarkFineTuned(RunCallback):
    """Alters the tensors of a timm backbone that training would alter, so that they are billed."""

    @torch.no_grad()
    def on_train_start(self, strategy: Strategy, task: Task) -> None:
        """Alter each trainable parameter, and the statistics of each trainable BatchNorm layer."""
        modules = nn.ModuleList(find_instances(nn.Module, strategy)).modules()
        stages = nn.ModuleList(module for module in modules if isinstance(module, TimmStage))
        for module in stages.modules():
            tensors: list[Tensor] = [weights for weights in module.parameters(False) if weights.requires_grad]
            if tensors and isinstance(module, nn.modules.batchnorm._BatchNorm):
                tensors += module.buffers()
            for tensor in tensors:
                tensor[(0,) * tensor.ndim] += 1


def iterate_boundaries(
    spec: RunSpec,
    hardware: Hardware,
    *,
    images_per_class: int = IMAGES_PER_CLASS,
    train: TrainFunction | None = None,
    callbacks: Sequence[RunCallback] = (),
    runs_backbone: bool = False,
) -> Generator[Snapshot, None, None]:
    """Yield the state of the strategy in `spec` after each task of a dry run.

    A strategy that is sized by training goes through the whole task loop, and a user's also takes one
    optimizer step in each phase. Any other only grows. Measuring that at every task would take quadratic
    time, so it is measured a few times, and the tasks in between are given the next, larger state.

    Args:
        images_per_class: A limit on the noise images of each class.
        callbacks: Observers of the task loop.
        train: Replaces the call of the strategy's `train` hook.
        runs_backbone: Whether a timm backbone computes its output. By default it returns noise.
    """
    strategy_class, task_count = spec.load_strategy_class(), len(spec.image_counts)
    # In an online stream, the optimizer's state is billed too.
    only_grows = not has_capability(strategy_class, "sized_by_training") and spec.recipe.name != "online"
    measurement_interval = -(-task_count // MEASUREMENT_COUNT)
    recipe = spec.recipe.map_phases(lambda _: spec.recipe.incremental_phase.with_length(1, "steps"))
    recipe = replace(recipe, batch_size=min(recipe.batch_size, IMAGES_PER_CLASS))
    with _wrap_errors(spec), ModuleState(strategy_class).isolate_state(), torch.random.fork_rng([]):
        check_backbone_support(spec, strategy_class)
        torch.manual_seed(0)  # An estimated size sets the `paper` rule's exemplar limit, so it must repeat.
        learner = Learner(
            strategy_class=strategy_class,
            options=spec.options,
            context=replace(spec.make_context(hardware), recipe=recipe, is_dry_run=True),
            callbacks=[_MarkFineTuned(), *callbacks],
            skips_steps=not is_user_defined(strategy_class),
        )
        run_task = learner.run_task if runs_backbone else skip_forward_passes()(learner.run_task)
        for data in _make_noise_tasks(spec, hardware, 1 if only_grows else images_per_class):
            if only_grows:
                run_task(data, None, train=train or _skip_training)
                if (task_count - 1 - data.index) % measurement_interval == 0:
                    yield from [learner.boundary.store(learner.strategy)] * min(
                        measurement_interval, data.index + 1
                    )
            else:
                group_count = sum(map(len, spec.image_counts[: data.index + 1]))
                memory_budget = MemoryBudget(
                    limit_bytes=None, max_exemplars=EXEMPLARS_PER_CLASS * group_count
                )
                snapshot = run_task(data, memory_budget, train=train or train_strategy).snapshot
                assert snapshot is not None
                learner.restore(snapshot)
                yield snapshot


def _skip_training(strategy: Strategy, task: Task) -> None:
    pass


def _make_noise_tasks(spec: RunSpec, hardware: Hardware, max_images_per_class: int) -> Iterator[TaskData]:
    old_classes = 0
    for index, counts in enumerate(spec.image_counts):
        repeats = torch.tensor(counts, device=hardware.device).clamp(max=max_images_per_class)
        labels = old_classes + torch.repeat_interleave(repeats)
        yield TaskData(
            index=index,
            old_classes=old_classes,
            classes=old_classes + len(counts),
            images=make_noise_images(len(labels), spec.image_shape, hardware.device),
            labels=labels,
        )
        old_classes += 0 if spec.scenario_name == "domain-incremental" else len(counts)


def make_noise_images(count: int, shape: tuple[int, int, int], device: torch.device) -> Tensor:
    """Return `count` random uint8 images of `shape` (channels, height, width), in channels-last format."""
    channels, height, width = shape
    return torch.randint(256, (count, height, width, channels), dtype=torch.uint8, device=device).permute(
        0, 3, 1, 2
    )


@contextmanager
def _wrap_errors(spec: RunSpec) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{spec.strategy_name} cannot run on {spec.backbone}: {error}") from error
    except Exception as error:
        raise InputError(
            f"{spec.strategy_name} fails in a dry run, which precedes training and uses a few random images "
            f"for each class: {describe_error(error)}"
        ) from error
