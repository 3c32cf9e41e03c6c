from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilbench.errors import InputError
from cilbench.networks.transformer import TransformerParts
from cilbench.strategies.tuning.prompting import PromptSet, PromptStrategy
from cilbench.strategies.tuning.transformer import check_depth, compute_prefixed_features
from cilbench.training.options import Count
from cilbench.training.task import Task

BLOCK_COUNT = 5
PUBLISHED_POOL_SIZE = 100


class PromptComponents(PromptSet):
    """For each of the first blocks, a pool of components that grows by `task_size` in each task.

    A component has a key and a mask of `width`, and a prefix of `length` keys and as many values. Each
    attribute lists one parameter for each task, (blocks, task_size, numbers).
    """

    def __init__(self, task_size: int, *, length: int, width: int) -> None:
        super().__init__()
        self.task_size, self.length, self.width = task_size, length, width
        self.keys, self.masks, self.prefixes = nn.ParameterList(), nn.ParameterList(), nn.ParameterList()

    def add_task(self) -> None:
        """Freeze the components, and add random ones."""
        self.requires_grad_(False)
        self.keys.append(torch.randn(BLOCK_COUNT, self.task_size, self.width))
        self.masks.append(torch.randn(BLOCK_COUNT, self.task_size, self.width))
        self.prefixes.append(torch.randn(BLOCK_COUNT, self.task_size, 2 * self.length * self.width))

    @torch.no_grad()
    def orthonormalize_newest(self) -> None:
        """Make the last task's keys, masks and prefixes orthonormal, and orthogonal to the earlier ones."""
        for parameters in (self.keys, self.masks, self.prefixes):
            basis = torch.linalg.qr(torch.cat([*parameters], dim=1).cpu().mT).Q.mT
            parameters[-1].copy_(basis[:, -self.task_size :])

    def compose_prefixes(self, queries: Tensor) -> Tensor:
        """Return the prefixes, (blocks, N, 2, length, width), of `queries`, (N, width).

        A component's weight is the cosine of its key and the masked query.
        """
        keys, masks, prefixes = (torch.cat([*part], dim=1) for part in (self.keys, self.masks, self.prefixes))
        # As matrix products, which need no tensor with an entry for each image, component and feature.
        products = queries @ (masks * F.normalize(keys, dim=2)).mT
        inverse_norms = (queries.square() @ masks.square().mT).clamp(min=1e-12).rsqrt()
        return ((products * inverse_norms) @ prefixes).unflatten(2, (2, self.length, self.width))

    def forward(self, transformer: TransformerParts, images: Tensor, queries: Tensor) -> Tensor:
        return compute_prefixed_features(transformer, images, self.compose_prefixes(queries).unbind())


class CODAPrompt(PromptStrategy):
    """CODA-Prompt (Smith et al., 2023): each image's prefix is a weighted sum of components.

    As in the authors' current code, new components start orthonormal and there is no orthogonality penalty.
    """

    name = "coda-prompt"
    version = 1
    pool_size: Count | None = None
    """The number of components in a block, divided equally between the tasks. By default they fill the
    budget, up to the transformer's width."""
    prefix_length: Count = 4
    """The number of keys, and of values, in a component."""

    def make_prompts(self, task: Task, transformer: TransformerParts) -> PromptComponents:
        check_depth(transformer, BLOCK_COUNT)
        task_count, width = task.total_tasks, transformer.width
        if task_count > width:
            raise InputError(
                f"there are {task_count} tasks; expected at most the transformer's width, {width}, since "
                "each task needs a key that is orthogonal to the others"
            )
        if self.pool_size and not task_count <= self.pool_size <= width:
            raise InputError(
                f"pool_size is {self.pool_size}; expected from the number of tasks, {task_count}, to the "
                f"transformer's width, {width}"
            )
        make_components = partial(PromptComponents, length=self.prefix_length, width=width)
        task_size = (self.pool_size or 0) // task_count or self.choose_prompt_size(
            task,
            make_components,
            sizes=range(1, width // task_count + 1),
            published=PUBLISHED_POOL_SIZE // task_count,
        )
        task.decisions["pool_size"] = task_size * task_count
        return make_components(task_size)

    def train(self, task: Task) -> None:
        assert isinstance(self.network.prompts, PromptComponents)
        self.network.prompts.orthonormalize_newest()
        super().train(task)
