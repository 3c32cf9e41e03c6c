"""The cache of frozen features."""

import torch

from cilbench.registry.discovery import get_builtin_strategies
from cilbench.training.augmentation import normalize
from tests.support.helpers import make_strategy_at_task


def test_fixed_views_hold_each_images_own_frozen_features():
    strategy, task = make_strategy_at_task(
        get_builtin_strategies()["der"], 2, recipe="fast", steps=4, batch_size=8
    )
    network = strategy.network
    with torch.no_grad():
        views = torch.stack(
            [network.branches[0](normalize(view)) for view in (task.images, task.images.flip(3))]
        )
    used = set()

    def loss(batch):
        features = network.features(batch.images)
        distances, view = (views[:, batch.indices] - features[:, :64]).norm(dim=2).min(0)
        assert distances.max() < 1e-3
        used.update(view.tolist())
        altered = batch.images * 0.5
        torch.testing.assert_close(network.features(altered)[:, :64], network.branches[0](altered))
        return features.mean()

    task.fit(network, loss, task.images, task.labels)
    assert used == {0, 1}


def test_herding_reuses_frozen_features_only_while_they_hold():
    strategy, task = make_strategy_at_task(
        get_builtin_strategies()["der"], 3, "small4", recipe="fast", batch_size=8
    )
    strategy.train(task)
    for reused in (True, False):
        assert (
            task.trainer.frozen_branches.find_features(strategy.network, task.images) is not None
        ) is reused
        expected = strategy.network.eval().features(normalize(task.images))
        torch.testing.assert_close(
            task.compute_features(strategy.network, task.images), expected, atol=1e-4, rtol=1e-4
        )
        next(strategy.network.branches[0].parameters()).neg_()
