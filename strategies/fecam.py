import torch
import torch.nn.functional as F
from torch import Tensor

from cilbench.strategies.features.base import FrozenFeatureStrategy, Head
from cilbench.strategies.features.class_statistics import pad_classes
from cilbench.strategies.features.correlations import (
    ClassCorrelations,
    choose_correlation_rank,
    convert_to_correlation,
)
from cilbench.training.options import Count, Positive
from cilbench.training.task import Task

MIN_RELATIVE_VARIANCE = 1e-5
"""Keeps a nearly singular matrix positive definite when it is rounded to fp32."""
MIN_VARIANCE = 1e-20
"""Gives a class with one image, whose covariance is zero, the identity matrix."""


class FeCAM(FrozenFeatureStrategy):
    """FeCAM (Goswami et al., 2023): the Mahalanobis distance under each class's own correlation matrix.

    If the budget cannot hold the matrices of all the stream's classes, each keeps the leading principal
    components that fit. On a backbone that is trained from scratch, it follows the paper's setting for those:
    it takes the features' square root, and also shrinks the entries off the diagonal.
    """

    name = "fecam"
    version = 1
    size_depends_on_budget = True
    classifier = "mahalanobis"
    shrinkage: Positive = 1.0
    """The multiple of a covariance's mean diagonal entry that is added to its diagonal."""
    rank: Count | None = None
    """The number of principal components of each class, up to D. The default is the largest that fits."""
    class_means: Tensor
    """The mean of each class's transformed features, (classes, D)."""
    correlations: ClassCorrelations
    is_pretrained: bool

    def before_task(self, task: Task) -> None:
        super().before_task(task)
        if task.index == 0:
            feature_size, self.is_pretrained = self.network.feature_size, task.is_pretrained
            self.correlations = ClassCorrelations(feature_size, self.choose_rank(task), task.device)
            self.class_means = torch.zeros(0, feature_size, device=task.device)
        self.class_means = pad_classes(self.class_means, task.classes)
        self.correlations.grow(task.classes)
        task.decisions["rank"] = self.correlations.rank

    def choose_rank(self, task: Task) -> int:
        """Return `rank`, or else the largest at which all the stream's classes fit in the free bytes."""
        feature_size = self.network.feature_size
        if self.rank:
            return min(self.rank, feature_size)
        free_bytes, mean_bytes = task.free_bytes, torch.float32.itemsize * feature_size
        bytes_per_class = None if free_bytes is None else free_bytes // task.total_classes - mean_bytes
        return choose_correlation_rank(feature_size, bytes_per_class)

    def transform_features(self, features: Tensor) -> Tensor:
        """Return unit vectors for `features`, (N, D), after Tukey's transform if that applies."""
        return F.normalize(features if self.is_pretrained else features.sign() * features.abs().sqrt())

    def add_features(self, task: Task, features: Tensor, labels: Tensor) -> None:
        features = self.transform_features(features).double()
        for label in labels.unique().tolist():
            class_features = features[labels == label]
            self.class_means[label] = class_features.mean(0)
            covariance = self.shrink_covariance(class_features.T.cov(correction=0))
            self.correlations.set_matrix(label, convert_to_correlation(covariance))

    def shrink_covariance(self, covariance: Tensor) -> Tensor:
        """Return `covariance`, (D, D), shrunk as the paper does."""
        size, trace = len(covariance), covariance.trace()
        off_diagonal_mean = 0.0 if self.is_pretrained else (covariance.sum() - trace) / (size * (size - 1))
        identity = torch.eye(size, dtype=covariance.dtype, device=covariance.device)
        target = identity * trace / size + (1 - identity) * off_diagonal_mean
        min_variance = MIN_RELATIVE_VARIANCE * trace / size + MIN_VARIANCE
        return covariance + self.shrinkage * target + min_variance * identity

    def solve_head(self) -> Head:
        # With inverse = L L^T, the squared distance of a row vector x is the squared norm of x L.
        matrices = map(self.correlations.get_matrix, range(len(self.class_means)))
        factors = [torch.linalg.cholesky(matrix.inverse()).float() for matrix in matrices]

        def compute_scores(features: Tensor) -> Tensor:
            features, classes = self.transform_features(features), zip(self.class_means, factors, strict=True)
            return -torch.stack([((features - mean) @ factor).square().sum(1) for mean, factor in classes], 1)

        return compute_scores
