from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from cilbench.errors import InputError
from cilbench.memory.selection import select_by_herding
from cilbench.strategies.features.base import FrozenFeatureStrategy, Head
from cilbench.strategies.features.codecs import FeatureCodec, HalfCodec, Int8Codec, ProductQuantizer
from cilbench.strategies.features.logistic import fit_logistic_head
from cilbench.strategies.features.ridge import (
    draw_projection_seed,
    fit_ridge,
    make_projection,
    make_ridge_head,
)
from cilbench.training.options import Count, Positive
from cilbench.training.task import Task


class FeatureReplay(FrozenFeatureStrategy):
    """Feature replay: exemplars are frozen features, and the head is refitted to them after each task.

    The head is a function of the replay buffer alone, so it is not stored, and the whole budget holds
    features. Product quantization follows REMIND (Hayes et al., 2020), with codebooks from the first task.
    """

    name = "feature-replay"
    version = 1
    scenarios = ("class-incremental", "domain-incremental")
    rehearses = True
    sized_by_training = True
    classifier: Literal["linear", "ridge"] = "linear"
    """Logistic regression on the features, or RanPAC's ridge regression on their random projection."""
    encoding: Literal["fp16", "int8", "pq"] = "int8"
    """How a feature vector is stored. "pq" is product quantization."""
    code_bytes: Count = 32
    """The size of a product-quantized vector."""
    penalty: Positive = 10.0
    """The L2 penalty of the linear classifier."""
    width: Count = 4000
    """The number of random features of the ridge classifier."""
    codec: FeatureCodec
    class_count: int
    projection_seed: int

    def before_task(self, task: Task) -> None:
        super().before_task(task)
        self.class_count = task.classes
        if task.index == 0:
            self.projection_seed = draw_projection_seed()

    def add_features(self, task: Task, features: Tensor, labels: Tensor) -> None:
        task.scratch.features = features
        if task.index == 0:
            self.codec = self.make_codec(features)

    def make_codec(self, features: Tensor) -> FeatureCodec:
        """Return the codec of `encoding`. Codebooks are fitted to `features`, (N, D)."""
        if self.encoding != "pq":
            return HalfCodec() if self.encoding == "fp16" else Int8Codec()
        if self.code_bytes > (feature_size := features.shape[1]):
            raise InputError(
                f"code_bytes is {self.code_bytes}; expected at most {feature_size}, the number of features"
            )
        return ProductQuantizer(features, self.code_bytes)

    def select_exemplars(self, task: Task, quotas: Sequence[int]) -> Tensor:
        return select_by_herding(task.scratch.features, task.labels - task.old_classes, quotas)

    def encode_exemplars(self, task: Task, indices: Tensor) -> dict[str, Tensor]:
        return self.codec.encode(task.scratch.features[indices])

    def solve_head(self) -> Head:
        features, labels = self.codec.decode(self.memory.fields), self.memory.labels.long()
        if self.classifier == "linear":
            return fit_logistic_head(features, labels, self.class_count, self.penalty)
        projection = make_projection(self.projection_seed, self.width, features.shape[1], features.device)
        fit = fit_ridge(features, labels, projection, self.class_count)
        return make_ridge_head(fit.equations.solve(fit.ridge), projection)
