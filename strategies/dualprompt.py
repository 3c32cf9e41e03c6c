from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilbench.networks.heads import compute_nearest_mean_scores
from cilbench.networks.transformer import TransformerParts
from cilbench.strategies.tuning.prompting import PromptSet, PromptStrategy, make_uniform_parameter
from cilbench.strategies.tuning.transformer import check_depth, compute_prefixed_features
from cilbench.training.batch import Batch
from cilbench.training.options import Count, Weight
from cilbench.training.task import Task

GENERAL_BLOCK_COUNT, EXPERT_BLOCK_COUNT = 2, 3
PUBLISHED_LENGTH = 5
MAX_EXPERT_LENGTH = 20
"""The limit for filling a budget. Every image attends to its whole prefix, so a longer one costs time."""


class DualPrefixes(PromptSet):
    """A general prefix for the first blocks, and each task's key and expert prefix for the next blocks.

    In one block, a prefix is `general_length` or `expert_length` keys of `width`, and as many values.
    """

    def __init__(self, expert_length: int, *, general_length: int, width: int) -> None:
        super().__init__()
        self.expert_length, self.width = expert_length, width
        self.general = make_uniform_parameter(2 * GENERAL_BLOCK_COUNT, general_length, width)
        self.experts, self.keys = nn.ParameterList(), nn.ParameterList()

    def add_task(self) -> None:
        """Freeze the experts and keys, and add a copy of the last expert with a new key."""
        self.experts.requires_grad_(False)
        self.keys.requires_grad_(False)
        self.experts.append(
            self.experts[-1].clone()
            if self.experts
            else make_uniform_parameter(2 * EXPERT_BLOCK_COUNT, self.expert_length, self.width)
        )
        self.keys.append(make_uniform_parameter(self.width))

    def match_keys(self, queries: Tensor) -> Tensor:
        """Return the cosines, (N, tasks), of `queries`, (N, width), and the keys."""
        return compute_nearest_mean_scores(queries, F.normalize(torch.stack([*self.keys])))

    def compute_features(self, transformer: TransformerParts, images: Tensor, experts: Tensor) -> Tensor:
        """Return the features of `images` under the general prefix and each one's entry of `experts`."""
        general = self.general.expand(len(images), -1, -1, -1)
        return compute_prefixed_features(transformer, images, [*general.split(2, 1), *experts.split(2, 1)])

    def forward(self, transformer: TransformerParts, images: Tensor, queries: Tensor) -> Tensor:
        experts = torch.stack([*self.experts]).index_select(0, self.match_keys(queries).argmax(1))
        return self.compute_features(transformer, images, experts)


class DualPrompt(PromptStrategy):
    """DualPrompt (Wang et al., 2022): a shared prefix and one for each task, in a frozen transformer.

    Training uses the current task's expert prefix. At test time each image takes the expert of its nearest
    key, without the vote over the batch that the authors' code has.
    """

    name = "dualprompt"
    version = 1
    general_length: Count = PUBLISHED_LENGTH
    """The number of keys, and of values, that the shared prefix adds to a block."""
    expert_length: Count | None = None
    """The same for a task's prefix. By default it fills the budget, up to 20."""
    key_weight: Weight = 0.1
    """The weight of the loss that pulls the task's key towards its queries."""

    def make_prompts(self, task: Task, transformer: TransformerParts) -> DualPrefixes:
        check_depth(transformer, GENERAL_BLOCK_COUNT + EXPERT_BLOCK_COUNT)
        make_prefixes = partial(DualPrefixes, general_length=self.general_length, width=transformer.width)
        task.decisions["expert_length"] = expert_length = self.expert_length or self.choose_prompt_size(
            task, make_prefixes, sizes=range(1, MAX_EXPERT_LENGTH + 1), published=PUBLISHED_LENGTH
        )
        return make_prefixes(expert_length)

    def loss(self, batch: Batch) -> Tensor:
        network, prefixes = self.network, self.network.prompts
        assert isinstance(prefixes, DualPrefixes)
        experts = prefixes.experts[-1].expand(len(batch.images), -1, -1, -1)
        logits = network.head(prefixes.compute_features(network.transformer, batch.images, experts))
        key_cosine = prefixes.match_keys(self.compute_queries(batch))[:, -1].mean()
        return self.compute_new_class_loss(logits, batch) - self.key_weight * key_cosine
