"""The strategy of user-strategy.safetensors, with state in its modules, in its class and in this file."""

import torch
import torch.nn.functional as F
from torch import nn

from cilbench.strategies.replay import Replay

CLASS_COUNTS = []


class LogitScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, logits):
        return logits * self.scale


class ScaledReplay(Replay):
    name = "scaled-replay"
    temperature: float = 1.0
    finished_task_count = 0

    def before_task(self, task):
        super().before_task(task)
        if task.index == 0:
            self.logit_scale = LogitScale().to(task.device)

    def loss(self, batch):
        return F.cross_entropy(self.logit_scale(self.network(batch.images)), batch.labels)

    def after_task(self, task):
        super().after_task(task)
        self.frozen_network = task.frozen_copy(self.network)
        ScaledReplay.finished_task_count += 1
        CLASS_COUNTS.append(task.classes)

    def predict(self, images):
        logits = self.logit_scale(self.network(images) + self.frozen_network(images)) / self.temperature
        return logits * ScaledReplay.finished_task_count + sum(CLASS_COUNTS)
