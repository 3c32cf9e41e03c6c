"""A loss on two views of each image: `cilbench run quickstart --strategy examples/two_views.py,replay`."""

import torch
import torch.nn.functional as F

from cilbench.strategies.replay import Replay


class TwoViews(Replay):
    """Replay whose features must agree between two augmentations of an image."""

    name = "two-views"
    consistency_weight: float = 0.5

    def loss(self, batch):
        second_view = self.task.normalize(self.task.augment(batch.raw_images))
        features = self.network.features(torch.cat([batch.images, second_view]))
        cross_entropy = F.cross_entropy(self.network.head(features), batch.labels.repeat(2))
        first_features, second_features = features.chunk(2)
        disagreement = 1 - F.cosine_similarity(first_features, second_features).mean()
        self.task.log("disagreement", disagreement)
        return cross_entropy + self.consistency_weight * disagreement
