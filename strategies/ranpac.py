import torch
from torch import Tensor, nn

from cilbench.networks.backbones import Backbone
from cilbench.networks.frozen_backbone import FrozenBackbone
from cilbench.strategies.features.base import FrozenFeatureStrategy, Head
from cilbench.strategies.features.class_statistics import pad_classes
from cilbench.strategies.features.ridge import (
    NormalEquations,
    draw_projection_seed,
    fit_ridge,
    make_projection,
    make_ridge_head,
)
from cilbench.strategies.features.triangle import count_triangle_entries, pack_triangle, unpack_triangle
from cilbench.strategies.sizing import choose_largest_size
from cilbench.strategies.tuning.adapters import AdaptedBackbone, train_adapters
from cilbench.training.options import Count
from cilbench.training.task import Task

PUBLISHED_WIDTH = 10_000


class RanPAC(FrozenFeatureStrategy):
    """RanPAC (McDonnell et al., 2023): ridge regression from random ReLU projections of frozen features.

    The projection is the widest whose statistics fit in the budget after the last task. As in the paper, each
    task chooses the ridge on a fifth of its own training images. The search descends over powers of ten,
    where the paper tries 17 of them.
    """

    name = "ranpac"
    version = 1
    scenarios = ("class-incremental", "domain-incremental")
    size_depends_on_budget = True
    classifier = "ridge"
    width: Count | None = None
    """The number of random features. The default is the largest that fits, up to the published 10,000."""
    adapter_rank: Count | None = None
    """If set, a vision transformer gets adapters of this rank, tuned on the first task. The paper has 64."""
    gram: Tensor
    """The triangle of the sum of the outer products of all images' random features."""
    class_sums: Tensor
    """The sum of the random features of each class, (classes, width)."""
    projection_seed: int
    ridge: float

    def before_task(self, task: Task) -> None:
        super().before_task(task)
        if task.index == 0:
            width = self.width or self.choose_width(task)
            self.gram = torch.zeros(count_triangle_entries(width), device=task.device)
            self.class_sums = torch.zeros(0, width, device=task.device)
            self.projection_seed = draw_projection_seed()
        self.class_sums = pad_classes(self.class_sums, task.classes)
        task.decisions["width"] = self.class_sums.shape[1]

    def freeze_backbone(self, backbone: Backbone) -> nn.Module:
        frozen = FrozenBackbone(backbone)
        return AdaptedBackbone(frozen, self.adapter_rank) if self.adapter_rank else frozen

    def train_backbone(self, task: Task) -> None:
        super().train_backbone(task)
        if self.adapter_rank:
            train_adapters(self, task, self.network)

    def choose_width(self, task: Task) -> int:
        """Return the largest width at which all classes of the stream fit in the free bytes of `task`."""

        def count_bytes(width: int) -> int:
            return torch.float32.itemsize * (count_triangle_entries(width) + task.total_classes * width)

        return choose_largest_size(count_bytes, task.free_bytes, range(1, PUBLISHED_WIDTH + 1))

    def regenerate_projection(self) -> Tensor:
        """Return the random matrix, (width, D), of the stored seed."""
        width = self.class_sums.shape[1]
        return make_projection(self.projection_seed, width, self.network.feature_size, self.gram.device)

    def add_features(self, task: Task, features: Tensor, labels: Tensor) -> None:
        fit = fit_ridge(features, labels, self.regenerate_projection(), task.classes)
        self.gram += pack_triangle(fit.equations.gram)
        self.class_sums += fit.equations.class_sums
        self.ridge = task.decisions["ridge"] = fit.ridge

    def solve_head(self) -> Head:
        gram = unpack_triangle(self.gram, self.class_sums.shape[1])
        equations = NormalEquations(gram=gram, class_sums=self.class_sums)
        return make_ridge_head(equations.solve(self.ridge), self.regenerate_projection())
