"""The strategy of truncated-resnet.safetensors: the first blocks of an ImageNet ResNet, to keep it small."""

from torch import nn

from cilbench.training.strategy import Strategy


class TruncatedResNet(Strategy):
    name = "truncated-resnet"

    def before_task(self, task):
        stem, bottleneck, *_, pooling = task.make_backbone().blocks
        self.network = nn.Sequential(stem, bottleneck, pooling, nn.Linear(256, task.classes)).to(task.device)
