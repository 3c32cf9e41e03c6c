"""The current task: all that a strategy is given besides its own state."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from cilbench.budgets.ledger import Category, Ledger
from cilbench.networks.backbones import Backbone, make_backbone
from cilbench.networks.folding import fuse_for_inference
from cilbench.networks.frozen_backbone import FrozenBackbone
from cilbench.networks.network import ExpandableNetwork
from cilbench.networks.pretrained import load_pretrained_weights, round_weights
from cilbench.networks.timm_models import is_timm_name
from cilbench.training.augmentation import augment, normalize
from cilbench.training.batch import Batch
from cilbench.training.context import RunContext
from cilbench.training.fit_spec import FitSpec
from cilbench.training.hook_monitor import HookMonitor
from cilbench.training.inference import infer
from cilbench.training.modes import set_evaluation_mode
from cilbench.training.recipes import Phase, Recipe
from cilbench.training.replay_rows import find_old_labels, find_rows_before_task
from cilbench.training.sampler import plan_epoch
from cilbench.training.trainables import find_instances
from cilbench.training.trainer import Trainer


@dataclass(eq=False, kw_only=True)
class Task:
    """The training data of one task, and the methods that train and run networks on it."""

    index: int
    """The task's number, from 0."""
    old_classes: int
    """The number of classes that only earlier tasks have. It is 0 if every task has all classes."""
    classes: int
    """The number of classes seen, this task's included."""
    images: Tensor
    """uint8, (N, channels, height, width), on the device."""
    labels: Tensor
    """(N,), from `old_classes` to `classes - 1`."""
    trainer: Trainer
    scratch: SimpleNamespace = field(default_factory=SimpleNamespace)
    """Unbilled storage that is dropped when the task ends."""
    decisions: dict[str, Any] = field(default_factory=dict)
    """Values that the record keeps, such as what the strategy chose in this task."""
    get_strategy_modules: Callable[[], Sequence[nn.Module]] = tuple
    measure_strategy: Callable[[], Ledger] = list

    def __post_init__(self) -> None:
        self.hook_monitor = HookMonitor(self.trainer.metrics)
        self.has_read_budget = False

    @property
    def context(self) -> RunContext:
        """The run's configuration."""
        return self.trainer.context

    @property
    def device(self) -> torch.device:
        """The device of the images, on which the strategy's modules belong."""
        return self.context.hardware.device

    @property
    def budget(self) -> int | None:
        """The run's budget in bytes, or None if it has none."""
        self.has_read_budget = True
        return self.context.memory_budget.limit_bytes

    @property
    def free_bytes(self) -> int | None:
        """The budget minus all that the strategy holds now, apart from exemplars. None without a budget.

        Reading it measures the whole state, so do that in a hook, not in a loss.
        """
        self.has_read_budget = True
        with self.hook_monitor.pause():
            return self.context.memory_budget.get_free_bytes(self.measure_strategy())

    @property
    def total_tasks(self) -> int:
        """The number of tasks in the whole stream."""
        return self.context.scenario.task_count

    @property
    def total_classes(self) -> int:
        """The number of classes in the whole stream."""
        return self.context.scenario.class_count

    @property
    def old_group_count(self) -> int:
        """The number of replay buffer groups of earlier tasks. A group is one class in one domain."""
        has_domains = self.context.scenario.name == "domain-incremental"
        return self.index * self.classes if has_domains else self.old_classes

    @property
    def group_count(self) -> int:
        """The number of replay buffer groups seen, this task's included."""
        return self.old_group_count + self.classes - self.old_classes

    @property
    def old_fraction(self) -> float:
        """The earlier tasks' fraction of the classes seen, or of the domains seen if classes repeat."""
        return self.old_group_count / self.group_count

    @property
    def is_pretrained(self) -> bool:
        """Whether the suite's backbone has pretrained weights."""
        return is_timm_name(self.context.backbone) or bool(self.context.pretrained_digest)

    @property
    def recipe(self) -> Recipe:
        """The schedules, batch size and augmentation that all strategies of a table share."""
        return self.context.recipe

    @property
    def phase(self) -> Phase:
        """The recipe's schedule for this task."""
        return self.recipe.get_phase(self.index)

    def make_backbone(self) -> Backbone:
        """Return a new instance of the suite's backbone, on the CPU.

        It has the suite's pretrained weights in the first task, and under `exclude-pretrained` in every task.
        """
        context = self.context
        is_exempt = Category.PRETRAINED in context.memory_budget.rule.free
        if self.index > 0 and not is_exempt and not context.is_dry_run:
            # Pretrained weights would be storage that is never billed.
            return make_backbone(context.backbone, context.scenario.image_shape, context.input_size)
        backbone = context.make_backbone()
        if not is_timm_name(context.backbone):
            if context.pretrained_digest:
                load_pretrained_weights(backbone, context.pretrained_digest)
        elif not is_exempt:
            # The first task then gets the same features from a frozen backbone as all later ones.
            round_weights(backbone, context.encodings.weights)
        return backbone

    def frozen_copy[AnyModule: nn.Module](self, module: AnyModule) -> AnyModule:
        """Return a fast copy of `module` in evaluation mode, such as a teacher. Keep it in `scratch`."""
        return fuse_for_inference(module, self.context.hardware.dtype)

    def infer(self, function: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        """Apply `function` to the normalized uint8 `images` in batches, without gradients.

        Every module runs in evaluation mode. Returns the outputs concatenated along the first dimension.
        """
        _check_uint8_images(images, "infer")
        modules = [*self.get_strategy_modules(), *find_instances(nn.Module, self.scratch)]
        with self.hook_monitor.pause(), set_evaluation_mode(modules):
            return infer(function, images, self.context.hardware, self.trainer.metrics.mac_counter)

    def augment(self, images: Tensor) -> Tensor:
        """Return a new random view of the uint8 `images` under the recipe's augmentation, as uint8."""
        _check_uint8_images(images, "augment")
        with torch.autocast(images.device.type, enabled=False):
            pixels = augment(images, self.recipe.augmentation)
        return pixels.round().byte() if pixels.is_floating_point() else pixels

    def normalize(self, images: Tensor) -> Tensor:
        """Return the network inputs for uint8 `images`, (N, channels, height, width)."""
        _check_uint8_images(images, "normalize")
        return normalize(images)

    def log(self, name: str, value: Tensor | float) -> None:
        """Send the number `value`, under `name`, to the progress bar, the loggers and the record.

        Inside a loss it reads nothing back from the device: values are averaged over several steps.
        """
        if not isinstance(name, str) or name == "loss":
            raise ValueError(f'task.log got the name {name!r}; expected a string other than "loss"')
        if isinstance(value, Tensor) and value.numel() != 1:
            raise ValueError(f"task.log({name!r}) got shape {tuple(value.shape)}; expected one number")
        self.trainer.log(name, value.detach().reshape(()) if isinstance(value, Tensor) else float(value))

    def compute_features(self, network: ExpandableNetwork | FrozenBackbone, images: Tensor) -> Tensor:
        """Return the features under `network` of the unaugmented uint8 `images`, (N, features)."""
        if isinstance(network, FrozenBackbone):
            return self.infer(network, images)
        old_features = self.trainer.frozen_branches.find_features(network, images)
        if old_features is None:
            return self.infer(self.frozen_copy(network).features, images)
        newest_branch = self.frozen_copy(nn.Sequential(network.shared, network.branches[-1]))
        return torch.cat([old_features, self.infer(newest_branch, images)], dim=1)

    def compute_output_shape(self, module: nn.Module) -> torch.Size:
        """Return the output shape of `module` for one image, without the batch dimension."""
        image = self.images.new_zeros(1, *self.images.shape[1:])
        return infer(self.frozen_copy(module), image, self.context.hardware).shape[1:]

    def count_steps(self, labels: Tensor, phase: Phase) -> int:
        """Return the number of optimizer steps that `fit` takes for `phase` on data with these `labels`."""
        replay_count = int(self._find_replay_rows(labels).sum())
        layout = plan_epoch(
            self.recipe,
            new_count=len(labels) - replay_count,
            replay_count=replay_count,
            old_class_fraction=self.old_fraction,
        )
        return layout.count_steps(phase)

    def _find_replay_rows(self, labels: Tensor) -> Tensor:
        if self.old_group_count == self.old_classes:
            return find_old_labels(labels, self.old_classes)
        return find_rows_before_task(labels, self.labels)

    def fit(
        self,
        network: nn.Module,
        loss: Callable[[Batch], Tensor],
        images: Tensor,
        labels: Tensor,
        extras: Sequence[nn.Module | nn.Parameter] = (),
        phase: Phase | None = None,
        rows: Tensor | None = None,
        fields: Mapping[str, Tensor] | None = None,
        is_replay: Tensor | None = None,
    ) -> None:
        """Train `network`, `extras` and the strategy's bare parameters to minimize `loss`.

        Args:
            loss: Maps a batch to a scalar tensor.
            images: uint8 images, (N, channels, height, width), which are augmented and normalized. Any other
                tensor with N rows, such as features, reaches the loss unchanged.
            labels: Class indices, (N,).
            phase: The schedule. The default is `self.phase`.
            rows: The indices of the images to train on. The default is all of them.
            fields: Named tensors with N rows, which become `batch.fields`.
            is_replay: Which rows are of earlier tasks, (N,). The default is the labels below `old_classes`,
                or where classes repeat, the rows that precede this task's.
        """
        is_replay = self._find_replay_rows(labels) if is_replay is None else is_replay
        for name, values in {"labels": labels, "is_replay": is_replay, **(fields or {})}.items():
            if len(values) != len(images):
                raise ValueError(f"task.fit got {len(images)} images but {len(values)} rows of {name}")
        if not len(images if rows is None else rows):
            raise ValueError(f"task.fit got no images to train on in task {self.index + 1}")
        spec = FitSpec(
            network=network,
            loss=loss,
            images=images,
            labels=labels.long() if labels.dtype == torch.int16 else labels,
            phase=phase or self.phase,
            old_classes=self.old_classes,
            classes=self.classes,
            is_replay=is_replay,
            old_fraction=self.old_fraction,
            task_image_count=len(self.labels),
            has_images=images.dtype == torch.uint8
            and images.ndim == 4
            and images.shape[1] == self.images.shape[1],
            fields=fields or {},
            indices=rows,
            extra_modules=[extra for extra in extras if not isinstance(extra, nn.Parameter)],
            extra_parameters=[extra for extra in extras if isinstance(extra, nn.Parameter)],
        )
        with self.hook_monitor.pause():
            self.trainer.fit(spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("it holds the task, which ends at the boundary")


def _check_uint8_images(images: Tensor, method_name: str) -> None:
    if images.dtype != torch.uint8 or images.ndim != 4:
        raise TypeError(
            f"task.{method_name} got {images.dtype} of shape {tuple(images.shape)}; expected uint8 images of "
            "shape (N, channels, height, width), such as task.images, memory.images or batch.raw_images"
        )
