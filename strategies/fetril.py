import torch
import torch.nn.functional as F
from torch import Tensor

from cilbench.training.batch import Batch
from cilbench.training.strategy import Strategy
from cilbench.training.task import Task


class FeTrIL(Strategy):
    """FeTrIL (Petit et al., 2023): a backbone that is frozen after the first task, and class means.

    An old class is replayed as the features of the most similar new class, translated to the old mean. The
    classifier is the linear head under cross-entropy, where the paper has a linear SVM.
    """

    name = "fetril"
    version = 1
    first_task = "cross-entropy"
    class_means: Tensor
    """The mean features of each class, (classes, features)."""

    def train(self, task: Task) -> None:
        if task.index == 0:
            return super().train(task)
        features, labels = translate_features(self.compute_class_features(task), self.class_means)
        task.fit(self.network.head, self.compute_head_loss, features, labels)

    def compute_class_features(self, task: Task) -> list[Tensor]:
        """Return the features, (images, features), of each class of `task`."""
        features = task.infer(task.frozen_copy(self.network).features, task.images).float()
        return [features[task.labels == label] for label in range(task.old_classes, task.classes)]

    def compute_head_loss(self, batch: Batch) -> Tensor:
        """Return the head's cross-entropy on `batch`, whose `images` are features."""
        return F.cross_entropy(self.adjust_logits(self.network.head(batch.images), batch), batch.labels)

    def after_task(self, task: Task) -> None:
        new_means = torch.stack([features.mean(0) for features in self.compute_class_features(task)])
        self.class_means = torch.cat([self.class_means, new_means]) if task.index else new_means


def translate_features(new_classes: list[Tensor], old_means: Tensor) -> tuple[Tensor, Tensor]:
    """Return features and labels for all classes, from each new class's features and the `old_means`."""
    new_means = torch.stack([features.mean(0) for features in new_classes])
    nearest = (F.normalize(old_means) @ F.normalize(new_means).T).argmax(1).tolist()
    old_classes = [new_classes[new] - new_means[new] + old_means[old] for old, new in enumerate(nearest)]
    counts = torch.tensor([len(features) for features in old_classes + new_classes], device=old_means.device)
    return torch.cat(old_classes + new_classes), torch.repeat_interleave(counts)
