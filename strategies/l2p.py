from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from cilbench.errors import InputError
from cilbench.networks.heads import compute_nearest_mean_scores
from cilbench.networks.transformer import TransformerParts
from cilbench.strategies.tuning.prompting import PromptSet, PromptStrategy, make_uniform_parameter
from cilbench.strategies.tuning.transformer import run_blocks
from cilbench.training.batch import Batch
from cilbench.training.options import Count, Weight
from cilbench.training.task import Task

PUBLISHED_POOL_SIZE = 10


class PromptPool(PromptSet):
    """`pool_size` prompts of `length` tokens of `width`, each with a key. An image gets `top_k` of them."""

    def __init__(self, pool_size: int, *, length: int, width: int, top_k: int) -> None:
        super().__init__()
        self.top_k = top_k
        self.keys = make_uniform_parameter(pool_size, width)
        self.tokens = make_uniform_parameter(pool_size, length, width)

    def match_keys(self, queries: Tensor) -> torch.return_types.topk:
        """Return the cosines and indices, (N, top_k), of the keys that are nearest to each of `queries`."""
        return compute_nearest_mean_scores(queries, F.normalize(self.keys)).topk(self.top_k)

    def forward(self, transformer: TransformerParts, images: Tensor, queries: Tensor) -> Tensor:
        indices = self.match_keys(queries).indices
        prompts = self.tokens.index_select(0, indices.flatten()).view(len(images), -1, transformer.width)
        outputs = run_blocks(transformer, torch.cat([prompts, transformer.embed(images)], dim=1))
        mean = outputs[:, : prompts.shape[1]].mean(1, keepdim=True)
        # Some models normalize after pooling, so the mean takes the position of every token that is pooled.
        return transformer.pool(mean.expand(-1, transformer.prefix_token_count + 1, -1))


class L2P(PromptStrategy):
    """L2P (Wang et al., 2022): a pool of input prompts for a frozen transformer, chosen by their keys.

    Each image chooses its own prompts. The authors' code gives a batch its most frequent ones, which reveals
    the task when test batches are ordered by class.
    """

    name = "l2p"
    version = 1
    pool_size: Count | None = None
    """The number of prompts. By default they fill the budget, up to one for each training image."""
    prompt_length: Count = 5
    top_k: Count = 5
    """The number of prompts that an image gets."""
    key_weight: Weight = 0.1
    """The weight of the loss that pulls the chosen keys towards the query."""

    def make_prompts(self, task: Task, transformer: TransformerParts) -> PromptPool:
        make_pool = partial(PromptPool, length=self.prompt_length, width=transformer.width, top_k=self.top_k)
        max_size = max(task.context.scenario.image_count, PUBLISHED_POOL_SIZE, self.top_k)
        pool_size = self.pool_size or self.choose_prompt_size(
            task, make_pool, sizes=range(self.top_k, max_size + 1), published=PUBLISHED_POOL_SIZE
        )
        if pool_size < self.top_k:
            raise InputError(f"pool_size is {pool_size}; expected at least top_k, which is {self.top_k}")
        task.decisions["pool_size"] = pool_size
        return make_pool(pool_size)

    def loss(self, batch: Batch) -> Tensor:
        pool, queries = self.network.prompts, self.compute_queries(batch)
        assert isinstance(pool, PromptPool)
        cross_entropy = self.compute_new_class_loss(self.network(batch.images, queries), batch)
        return cross_entropy - self.key_weight * pool.match_keys(queries).values.sum(1).mean()
