import torch
import torch.nn.functional as F
from torch import Tensor

from cilbench.strategies.features.base import FrozenFeatureStrategy, Head
from cilbench.strategies.features.class_statistics import compute_raw_means, pad_classes
from cilbench.strategies.features.triangle import count_triangle_entries, pack_triangle, unpack_triangle
from cilbench.training.batch import Batch
from cilbench.training.options import Fraction
from cilbench.training.task import Task


class StreamingLDA(FrozenFeatureStrategy):
    """Deep SLDA (Hayes and Kanan, 2020): linear discriminant analysis of frozen features.

    It keeps the pooled within-class scatter, which does not depend on the order or the batches of the stream,
    where the paper's running covariance does. An online stream has no phase in which to train a backbone, so
    there one that is not pretrained keeps its random weights.
    """

    name = "slda"
    version = 1
    scenarios = ("class-incremental", "domain-incremental", "online")
    classifier = "lda"
    shrinkage: Fraction = 1e-4
    """The weight of the identity matrix in the covariance."""
    class_means: Tensor
    """(classes, D)."""
    class_counts: Tensor
    """The number of images seen of each class, int32, (classes,)."""
    scatter: Tensor
    """The triangle of the sum, over all images, of the outer products of features minus their class mean."""

    def before_task(self, task: Task) -> None:
        super().before_task(task)
        if task.index == 0:
            feature_size = self.network.feature_size
            self.class_means = torch.zeros(0, feature_size, device=task.device)
            self.class_counts = torch.zeros(0, dtype=torch.int32, device=task.device)
            self.scatter = torch.zeros(count_triangle_entries(feature_size), device=task.device)
        self.class_means = pad_classes(self.class_means, task.classes)
        self.class_counts = pad_classes(self.class_counts, task.classes)

    def observe(self, batch: Batch) -> None:
        self.add_features(self.task, self.extract_features(self.task, batch.raw_images), batch.labels)

    def add_features(self, task: Task, features: Tensor, labels: Tensor) -> None:
        """Merge the statistics of `features` with the stored ones (Chan et al., 1983)."""
        features = features.double()
        new_means = compute_raw_means(features, labels, task.classes)
        new_counts = labels.bincount(minlength=task.classes)
        new_fractions = (new_counts.double() / (self.class_counts + new_counts).clamp(min=1))[:, None]
        deviations, shifts = features - new_means[labels], new_means - self.class_means
        between_scatter = shifts.T @ (shifts * self.class_counts[:, None] * new_fractions)
        self.scatter += pack_triangle(deviations.T @ deviations + between_scatter)
        self.class_means += shifts * new_fractions
        self.class_counts += new_counts

    def solve_head(self) -> Head:
        is_unseen = self.class_counts == 0
        scatter = unpack_triangle(self.scatter.double(), self.network.feature_size)
        covariance = scatter * (1 - self.shrinkage) / self.class_counts.sum().clamp(min=1)
        covariance.diagonal().add_(self.shrinkage)
        # Centering adds one value to all of an image's scores. Without it they can be too large for fp32,
        # since the output of a LayerNorm has a direction with a constant value and no variance.
        center = self.class_means[~is_unseen].mean(0)
        means = (self.class_means - center).double()
        weights = torch.linalg.solve(covariance, means.T).T
        biases = (-0.5 * (weights * means).sum(1)).float().masked_fill(is_unseen, -torch.inf)
        weights = weights.float()
        return lambda features: F.linear(features - center, weights, biases)
