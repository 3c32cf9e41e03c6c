"""Strategies that several test modules use."""

from cilbench.strategies.replay import Replay


class Scaled(Replay):
    """Replay whose loss is multiplied by the option `scale`."""

    name = "scaled"
    scale: float = 1.0

    def loss(self, batch):
        return self.scale * super().loss(batch)
