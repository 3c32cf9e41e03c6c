"""What L2P, DualPrompt and CODA-Prompt share: a frozen transformer, queries, prompts and a linear head."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from cilbench.networks.frozen_backbone import FrozenBackbone
from cilbench.networks.heads import IncrementalClassifier
from cilbench.networks.transformer import TransformerParts, get_transformer
from cilbench.strategies.tuning.sizing import choose_size
from cilbench.strategies.tuning.task_local import TaskLocalStrategy
from cilbench.training.augmentation import MIXING_AUGMENTATIONS
from cilbench.training.batch import Batch
from cilbench.training.task import Task


def make_uniform_parameter(*shape: int) -> nn.Parameter:
    """Return a parameter of `shape` that is uniform from -1 to 1, as prompts and their keys start."""
    return nn.Parameter(torch.empty(shape).uniform_(-1, 1))


class PromptSet(nn.Module):
    """A method's prompts, and its rule that chooses them from the query of one image."""

    def add_task(self) -> None:
        """Prepare for training the next task. New parameters are on the CPU."""

    def forward(self, transformer: TransformerParts, images: Tensor, queries: Tensor) -> Tensor:
        """Return the features, (N, width), of normalized `images` under the prompts of their `queries`."""
        raise NotImplementedError


class PromptedNetwork(nn.Module):
    """Maps normalized images to logits, (N, class_count), through `backbone` with `prompts`, and a `head`.

    An image's query is its features without prompts.
    """

    prompts: PromptSet

    def __init__(self, backbone: FrozenBackbone, class_count: int) -> None:
        super().__init__()
        self.backbone, self.head = backbone, IncrementalClassifier(backbone.feature_size, class_count)

    @property
    def transformer(self) -> TransformerParts:
        """The parts of `backbone`. Raises `InputError` unless it is a vision transformer."""
        return get_transformer(self.backbone.blocks)

    def forward(self, images: Tensor, queries: Tensor | None = None) -> Tensor:
        queries = self.backbone(images) if queries is None else queries
        return self.head(self.prompts(self.transformer, images, queries))


class PromptStrategy(TaskLocalStrategy):
    """Trains the prompts and the head of a `PromptedNetwork`."""

    network: PromptedNetwork  # type: ignore[assignment]

    def make_prompts(self, task: Task, transformer: TransformerParts) -> PromptSet:
        """Return the prompts for `transformer`, before their first `add_task`. `task` is the first one."""
        raise NotImplementedError

    def before_task(self, task: Task) -> None:
        if task.index == 0:
            self.network = PromptedNetwork(FrozenBackbone(task.make_backbone()), task.classes).to(task.device)
            self.network.prompts = self.make_prompts(task, self.network.transformer)
        else:
            self.network.head = self.network.head.make_expanded(
                self.network.backbone.feature_size, task.classes
            )
        self.network.prompts.add_task()
        self.network.prompts.to(task.device)

    def choose_prompt_size(
        self, task: Task, make_prompts: Callable[[int], PromptSet], *, sizes: range, published: int
    ) -> int:
        """Return the largest of `sizes` whose `make_prompts(size)` fits in the budget after the last task.

        Without a byte budget it returns `published`.
        """

        def make_tensors(size: int) -> Iterable[Tensor]:
            prompts = make_prompts(size)
            for _ in range(task.total_tasks):
                prompts.add_task()
            later_classes = task.total_classes - task.classes
            later_rows = IncrementalClassifier(self.network.backbone.feature_size, later_classes)
            return [*prompts.parameters(), *later_rows.parameters()]

        return choose_size(task, make_tensors, sizes=sizes, published=published)

    def train(self, task: Task) -> None:
        """Train with the cached queries of the unaugmented images, if the recipe allows fixed views."""
        recipe = task.recipe
        # The query of an unmixed image would give away the label of a mixed one.
        has_fixed_views = recipe.frozen_views and MIXING_AUGMENTATIONS.isdisjoint(recipe.augmentation)
        if has_fixed_views or not recipe.augmentation:
            self.fit_new_classes(task, {"queries": task.infer(self.network.backbone, task.images)})
        else:
            self.fit_new_classes(task)

    def compute_queries(self, batch: Batch) -> Tensor:
        """Return the queries, (N, width), of `batch`."""
        return batch.fields["queries"] if "queries" in batch.fields else self.network.backbone(batch.images)

    def loss(self, batch: Batch) -> Tensor:
        return self.compute_new_class_loss(self.network(batch.images, self.compute_queries(batch)), batch)
