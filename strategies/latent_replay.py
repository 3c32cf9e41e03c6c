from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilbench.networks.network import ExpandableNetwork
from cilbench.strategies.replay import Replay
from cilbench.training.batch import Batch
from cilbench.training.options import Count
from cilbench.training.task import Task


class LatentReplay(Replay):
    """Latent replay (Pellegrini et al., 2020): exemplars are the shallow blocks' output, in fp16.

    Those blocks are frozen after the first task, so stored activations stay valid. Later tasks train the deep
    blocks and the head on activations, without augmentation, and without the paper's AR1* regularization.
    """

    name = "latent-replay"
    version = 1
    scenarios = ("class-incremental", "domain-incremental")
    first_task = "cross-entropy"
    sized_by_training = True
    classifier: Literal["linear"] = "linear"
    split: Count | None = None
    """The number of shallow blocks. The default is the backbone's own split."""

    def before_task(self, task: Task) -> None:
        if task.index:
            return super().before_task(task)
        backbone = task.make_backbone().split_at(self.split)
        self.network = ExpandableNetwork(backbone, task.classes, share_shallow=True).to(task.device)

    def compute_latents(self, task: Task, images: Tensor) -> Tensor:
        """Return the shallow blocks' fp16 feature maps for the uint8 `images`."""
        return task.infer(task.frozen_copy(self.network.shared), images).half()

    def train(self, task: Task) -> None:
        if task.index == 0:
            return super().train(task)
        latents = torch.cat([self.memory.fields["latents"], self.compute_latents(task, task.images)])
        labels = torch.cat([self.memory.labels.long(), task.labels])
        deep_layers = nn.Sequential(self.network.branches[0], self.network.head)

        def compute_loss(batch: Batch) -> Tensor:
            return F.cross_entropy(self.adjust_logits(deep_layers(batch.images.float()), batch), batch.labels)

        task.fit(deep_layers, compute_loss, latents, labels)

    def encode_exemplars(self, task: Task, indices: Tensor) -> dict[str, Tensor]:
        return {"latents": self.compute_latents(task, task.images[indices])}
