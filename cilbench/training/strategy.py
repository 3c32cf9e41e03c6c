"""The base classes of strategies."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, Self, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilbench.budgets.encodings import Encodings
from cilbench.budgets.ledger import Category
from cilbench.memory.buffer import ReplayBuffer
from cilbench.memory.preallocation import ReplacementPolicy
from cilbench.memory.selection import select_by_herding
from cilbench.networks.heads import compute_class_means, compute_nearest_mean_scores
from cilbench.networks.network import ExpandableNetwork
from cilbench.training.batch import Batch
from cilbench.training.online import OnlineTask
from cilbench.training.optimizers import make_optimizer
from cilbench.training.recipes import Phase
from cilbench.training.task import Task
from cilbench.training.trainables import find_trainable_modules, flatten_containers

DECLARED_ATTRIBUTES: dict[type, dict[str, Any]] = {}
"""The attributes of each class statement in `cilbench.strategies`, by which a patched class is recognized."""


class Strategy:
    """A network and a loss, with hooks that the harness calls in the order below.

    Whatever a strategy holds when a task ends is billed. Annotated class attributes with a default are
    options, which a suite can set.
    """

    name: ClassVar[str]
    scenarios: ClassVar[Sequence[str]] = ("class-incremental",)
    """The values of the suite key `scenario` under which the method is right. Never inherited."""
    rehearses: ClassVar[bool] = False
    """Whether the harness fills the budget's free bytes with exemplars."""
    replacement_policy: ClassVar[ReplacementPolicy] = "reservoir"
    """Which images of an online stream the replay buffer keeps: "reservoir" or "class-balanced"."""
    budgeted: ClassVar[bool] = True
    """False for an upper bound, which is run once without a budget."""
    first_task: ClassVar[str | None] = None
    """Classes with the same label promise the same first-task training, and share it. Never inherited."""
    sized_by_training: ClassVar[bool] = False
    """Whether its size after a task depends on more than `before_task` and `after_task`."""
    size_depends_on_budget: ClassVar[bool] = False
    """Whether its size depends on `task.budget`, so that a plan needs a dry run for each budget."""
    supports_cuda_graph: ClassVar[bool] = True
    """Whether its losses do the same device work for every batch, so that Python can be skipped."""
    classifier: str = "linear"
    """The label that reports show for `predict`."""
    logit_adjustment: bool = False
    """Whether `adjust_logits` corrects for class imbalance (Menon et al., 2021)."""

    network: ExpandableNetwork
    memory: ReplayBuffer
    task: Task
    """The task in progress. It is absent at the boundary and in `predict`."""

    # The plugins from `make_plugins`. An annotation would make this an option.
    avalanche_plugins = cast(Sequence[Any], ())

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for base in cls.__mro__:
            if base.__module__.startswith("cilbench.strategies."):
                DECLARED_ATTRIBUTES.setdefault(base, dict(vars(base)))

    @classmethod
    def choose_storage(
        cls, budget: int, shape: tuple[int, int, int], images: int, classes: int
    ) -> tuple[str, Encodings] | None:
        """Return a backbone's name and encodings to use in place of the suite's, or None.

        Args:
            budget: In bytes.
            shape: Of an image: channels, height and width.
            images: The number of training images in the whole stream.
            classes: The number of classes in the whole stream.
        """
        return None

    def before_task(self, task: Task) -> None:
        """Make `self.network` in the first task, and widen its head to `task.classes` in later ones."""
        if task.index == 0:
            self.network = ExpandableNetwork(task.make_backbone(), task.classes).to(task.device)
        else:
            self.network.grow(task.classes)

    def make_plugins(self) -> Sequence[Any]:
        """Return Avalanche plugins for each task's first phase. They are made once, kept, and billed."""
        return ()

    def train(self, task: Task) -> None:
        """Fit the trainable modules on `self` and in `task.scratch` to the exemplars and the new data."""
        extras = [
            module for module in find_trainable_modules(self, task.scratch) if module is not self.network
        ]
        images, labels = self.memory.concatenate(task.images, task.labels)
        task.fit(
            self.network, self.loss, images, labels, extras, fields=self.memory.pad_fields(len(task.labels))
        )

    def observe(self, batch: Batch) -> None:
        """Learn from one `batch` of an online stream, in place of `train`. Its images are not augmented.

        By default it takes one optimizer step on `loss`, with exemplars. All state is billed afterwards.
        """
        task = cast(OnlineTask, self.task)
        replay_count = min(task.recipe.replay_batch_size, len(self.memory))
        task.step(self.loss, batch, self.memory.sample(replay_count) if replay_count else None)

    def configure_optimizer(self, parameters: list[nn.Parameter], phase: Phase) -> torch.optim.Optimizer:
        """Return the optimizer of `parameters` for one `phase`, whose schedule then scales its rates."""
        if isinstance(self.task, OnlineTask) and phase.optimizer == "sgd":
            # Momentum would be billed, and online methods are published without it.
            return torch.optim.SGD(
                parameters, phase.learning_rate, weight_decay=phase.weight_decay, foreach=True
            )
        return make_optimizer(parameters, phase, self.task.context.hardware)

    def transform_batch(self, batch: Batch) -> Batch:
        """Return the batch that the loss receives in place of `batch`, in every phase on images."""
        return batch

    def loss(self, batch: Batch) -> Tensor:
        """Return the scalar to minimize on `batch`. By default it is the cross-entropy."""
        return F.cross_entropy(self.adjust_logits(self.network(batch.images), batch), batch.labels)

    def adjust_logits(self, logits: Tensor, batch: Batch) -> Tensor:
        """Return the (N, classes) `logits`, plus `batch.log_prior` if `logit_adjustment` is set."""
        return logits + batch.log_prior if self.logit_adjustment else logits

    def after_task(self, task: Task) -> None:
        """Finish `task` after training, before anything is billed."""

    def select_exemplars(self, task: Task, quotas: Sequence[int]) -> Tensor:
        """Return indices into `task.images`: up to `quotas[i]` of the task's i-th class, best first."""
        features = task.compute_features(self.network, task.images)
        return select_by_herding(features, task.labels - task.old_classes, quotas)

    def encode_exemplars(self, task: Task, indices: Tensor) -> dict[str, Tensor]:
        """Return what the replay buffer stores for `task.images[indices]`, as tensors with a row for each.

        The entry "images" holds uint8 images, and may be left out. Other entries become `memory.fields`.
        The harness also calls this on a few images to learn an exemplar's size, so it must change no state.
        """
        return {"images": task.images[indices]}

    def refresh(self, task: Task) -> None:
        """Recompute what derives from the replay buffer, after it has changed at the end of `task`."""

    def prepare_prediction(self) -> None:
        """Derive what `predict` needs from the stored state, such as the solution of a linear system.

        The harness calls it once on each copy that it evaluates and then discards, so nothing is billed.
        """

    def predict(self, images: Tensor) -> Tensor:
        """Return (N, classes) scores for the normalized `images`, (N, channels, height, width)."""
        return self.network(images)

    def operating_points(self) -> Sequence[dict[str, Any]]:
        """Return other values of attributes that trade accuracy for the cost of `predict`."""
        return ()

    def get_ledger_categories(self) -> dict[Category, Sequence[Tensor]]:
        """Return tensors of its state by ledger category. The harness checks each claim.

        Remote tensors are never billed. That is unlimited storage, so a run with any is never ranked.
        """
        values = flatten_containers([getattr(self, "class_means", None)])
        means = [torch.as_tensor(value) for value in values if isinstance(value, Tensor | np.ndarray)]
        return {Category.CLASS_MEANS: means}

    def make_frozen_copy(self, task: Task) -> Self:
        """Return a copy with every module frozen, on which to call `predict` during `task`."""
        frozen = copy.copy(self)
        modules = {name: value for name, value in vars(self).items() if isinstance(value, nn.Module)}
        vars(frozen).update({name: task.frozen_copy(module) for name, module in modules.items()})
        return frozen


class Rehearsal(Strategy):
    """A strategy with exemplars, which may also classify by their nearest mean."""

    rehearses = True
    classifier: Literal["linear", "nearest-mean"] = "linear"
    class_means: Tensor

    def after_task(self, task: Task) -> None:
        """Reserve the class means, so that the replay buffer is sized only once."""
        if self.classifier == "nearest-mean":
            self.class_means = torch.zeros(task.classes, self.network.feature_size, device=task.device)

    def refresh(self, task: Task) -> None:
        """Compute the class means from the exemplars."""
        if self.classifier == "nearest-mean":
            features = task.compute_features(self.network, self.memory.images)
            self.class_means = compute_class_means(features, self.memory.labels.long(), task.classes)

    def predict(self, images: Tensor) -> Tensor:
        """Return the head's logits, or the cosine between the features of `images` and each class mean."""
        if self.classifier == "nearest-mean":
            return compute_nearest_mean_scores(self.network.features(images), self.class_means)
        return super().predict(images)


# What is assumed of a user's class that does not declare the capability in its own body.
_USER_CAPABILITIES = {"sized_by_training": True, "size_depends_on_budget": True, "supports_cuda_graph": False}


def is_user_defined(any_class: type) -> bool:
    """Return whether `any_class` is defined outside cilbench."""
    return not any_class.__module__.startswith("cilbench.")


def overrides_hook(strategy_class: type[Strategy], name: str) -> bool:
    """Return whether a user's code defines the method `name` of `strategy_class`."""
    return any(name in vars(base) and is_user_defined(base) for base in strategy_class.__mro__)


def has_capability(strategy_class: type[Strategy], name: str) -> bool:
    """Return the flag `name` of `strategy_class`. A user's class does not inherit it, as it may not hold."""
    if is_user_defined(strategy_class):
        return vars(strategy_class).get(name, _USER_CAPABILITIES[name])
    return getattr(strategy_class, name)


def apply_options(strategy: Strategy, options: Mapping[str, Any]) -> None:
    """Set `options`, which have been validated, as instance attributes of `strategy`."""
    vars(strategy).update(options)
