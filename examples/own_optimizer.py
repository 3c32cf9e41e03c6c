"""An optimizer of one's own: `cilbench run quickstart --strategy examples/own_optimizer.py,replay`."""

import torch

from cilbench.strategies.replay import Replay


class SlowBackbone(Replay):
    """Replay with AdamW, whose backbone learns more slowly than its head after the first task."""

    name = "slow-backbone"
    head_lr: float = 0.02
    backbone_lr_factor: float = 0.3

    def configure_optimizer(self, parameters, phase):
        head = list(self.network.head.parameters())
        backbone = [parameter for parameter in parameters if not any(parameter is other for other in head)]
        backbone_lr = self.head_lr * (self.backbone_lr_factor if self.task.index else 1)
        groups = [{"params": head, "lr": self.head_lr}, {"params": backbone, "lr": backbone_lr}]
        return torch.optim.AdamW(groups, weight_decay=phase.weight_decay)
