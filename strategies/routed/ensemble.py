from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilbench.networks.heads import IncrementalClassifier
from cilbench.strategies.replay import Replay
from cilbench.training.batch import Batch
from cilbench.training.holdout import ExcludeHoldout, calibrate
from cilbench.training.options import Weight
from cilbench.training.task import Task

EXTRA_VIEW_COUNT = 9
SHIFT_FRACTION = 1 / 16


def make_extra_views(images: Tensor, allow_flips: bool) -> list[Tensor]:
    """Return nine views of `images`, (N, channels, height, width), for test-time augmentation.

    Four are diagonal shifts. The others are the flips of those and of `images`, or else five more shifts.
    """
    height, width = images.shape[2:]
    step = max(round(SHIFT_FRACTION * min(height, width)), 1)
    padded = F.pad(images, [2 * step] * 4, mode="reflect")

    def shift_images(down: int, right: int) -> Tensor:
        return padded.narrow(2, (2 + down) * step, height).narrow(3, (2 + right) * step, width)

    diagonal = [shift_images(down, right) for down in (-1, 1) for right in (-1, 1)]
    if allow_flips:
        return diagonal + [view.flip(3) for view in (images, *diagonal)]
    return diagonal + [
        shift_images(down, right) for down, right in ((0, 1), (1, 0), (0, -1), (-1, 0), (2, 0))
    ]


class GainRouter(nn.Module):
    """Predicts the expensive predictor's gain in accuracy from the cheap predictor's probabilities.

    The paper predicts each predictor's correctness. A few hundred images cannot resolve the small difference,
    so this is the probability that they disagree, times the expensive one's advantage when they do.
    """

    advantage: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.differ = IncrementalClassifier(2, 1)
        nn.init.zeros_(self.differ.weight)
        self.register_buffer("advantage", torch.zeros(()))

    def _compute_disagreement_logits(self, probabilities: Tensor) -> Tensor:
        first, second = F.pad(probabilities, (0, 1)).topk(2).values.T
        return self.differ(4 * torch.stack([first, first - second], dim=1) - 2)[:, 0]

    def forward(self, probabilities: Tensor) -> Tensor:
        """Return the expected gain, (N,) from 0 to 1, for the cheap `probabilities`, (N, classes)."""
        return self.advantage * self._compute_disagreement_logits(probabilities).sigmoid()

    def fit(self, task: Task, images: Tensor, labels: Tensor, *, cheap: Tensor, expensive: Tensor) -> None:
        """Fit to N held-out `images`, their `labels`, and both predictors' probabilities, (N, classes)."""
        predictions = torch.stack([cheap.argmax(1), expensive.argmax(1)])
        disagrees = (predictions[0] != predictions[1]).float()
        cheap_correct, expensive_correct = (predictions == labels).sum(1)
        # A prior of four more disagreements with a net gain of one keeps the advantage positive.
        self.advantage.copy_(((expensive_correct - cheap_correct).clamp(min=0) + 1) / (disagrees.sum() + 4))

        def compute_loss(batch: Batch) -> Tensor:
            logits = self._compute_disagreement_logits(cheap[batch.indices])
            return F.binary_cross_entropy_with_logits(logits, disagrees[batch.indices])

        calibrate(task, self, compute_loss, images, labels)

    def route(self, cheap: Tensor, predict_expensive: Callable[[Tensor], Tensor], min_gain: float) -> Tensor:
        """Return `cheap`, (N, classes), with the rows whose gain reaches `min_gain` predicted again.

        `predict_expensive` maps those rows' indices to their probabilities.
        """
        indices = (self(cheap) >= min_gain).nonzero()[:, 0]
        return cheap.index_copy(0, indices, predict_expensive(indices)) if len(indices) else cheap


class RoutedEnsemble(Replay):
    """Replay, with a router (Ioannou et al., 2016) between one view of an image and the mean of ten."""

    name = "routed-ensemble"
    version = 1
    classifier: Literal["linear"] = "linear"
    price: Weight = 0.2
    """The points of accuracy that one more view must be expected to gain."""

    router: GainRouter
    mirrors: bool
    """Whether horizontal flips preserve the class."""

    def before_task(self, task: Task) -> None:
        super().before_task(task)
        self.router, self.mirrors = GainRouter().to(task.device).eval(), "flip" in task.recipe.augmentation
        task.trainer.callbacks.append(ExcludeHoldout(self.memory))

    def predict_one_view(self, images: Tensor) -> Tensor:
        """Return the probabilities, (N, classes), of N normalized `images`."""
        return self.network(images).softmax(1)

    def predict_all_views(self, images: Tensor, first_view: Tensor) -> Tensor:
        """Return the mean probabilities of ten views, given `first_view` from `predict_one_view`."""
        views = torch.cat(make_extra_views(images, self.mirrors)).contiguous(
            memory_format=torch.channels_last
        )
        extra_views = self.predict_one_view(views).unflatten(0, (EXTRA_VIEW_COUNT, -1))
        return (first_view + extra_views.sum(0)) / (1 + EXTRA_VIEW_COUNT)

    def refresh(self, task: Task) -> None:
        is_held_out = self.memory.is_held_out(self.memory.images)
        if not is_held_out.any():
            return
        images, labels = self.memory.images[is_held_out], self.memory.labels[is_held_out].long()
        frozen = self.make_frozen_copy(task)

        def predict_both(inputs: Tensor) -> Tensor:
            first_view = frozen.predict_one_view(inputs)
            return torch.stack([first_view, frozen.predict_all_views(inputs, first_view)], dim=1)

        cheap, expensive = task.infer(predict_both, images).unbind(1)
        self.router.fit(task, images, labels, cheap=cheap, expensive=expensive)

    def predict(self, images: Tensor) -> Tensor:
        cheap, min_gain = self.predict_one_view(images), EXTRA_VIEW_COUNT * self.price / 100
        return self.router.route(
            cheap, lambda indices: self.predict_all_views(images[indices], cheap[indices]), min_gain
        )

    def operating_points(self) -> Sequence[dict[str, Any]]:
        return [{"price": price} for price in (0, 0.05, 0.1, 0.4, 0.8, 100)]
