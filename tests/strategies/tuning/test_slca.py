from dataclasses import replace

import pytest
import torch

from cilbench.errors import InputError
from cilbench.strategies.slca import ClassGaussians, normalize_logits
from cilbench.training.augmentation import normalize
from tests.support.helpers import capture_fit_specs
from tests.support.transformer_runs import WIDTH, make_learner, make_task_data, train_tasks


@pytest.mark.parametrize("optimizer_name", ["sgd", "adam"])
def test_the_transformer_learns_a_hundred_times_slower_than_the_head(optimizer_name):
    learner = make_learner("slca")
    task = learner.begin_task(make_task_data(learner, 0))
    network, phase = (
        learner.strategy.network,
        replace(task.phase, optimizer=optimizer_name, learning_rate=2.0),
    )
    optimizer = learner.strategy.configure_optimizer(list(network.parameters()), phase)
    rates = {group["lr"]: set(group["params"]) for group in optimizer.param_groups}
    assert rates == {2.0: set(network.head.parameters()), 0.02: set(network.branches.parameters())}


def test_samples_have_the_covariance_of_their_class():
    features = torch.randn(50, 3) @ torch.tensor([[2.0, 1, 0], [0, 1, -1], [0, 0, 0.5]]) + 7
    gaussians = ClassGaussians(3, 3, torch.device("cpu"))
    gaussians.grow(2)
    gaussians.fit_class(0, features[:1])
    gaussians.fit_class(1, features)
    torch.testing.assert_close(gaussians.means, torch.stack([features[0], features.mean(0)]))
    torch.testing.assert_close(
        gaussians.sample_offsets(1, 200_000).T.cov(), features.T.cov(), atol=0.04, rtol=0
    )
    assert gaussians.sample_offsets(0, 10_000).std().item() == pytest.approx(0.01, rel=0.05)


def test_logits_are_divided_by_a_tenth_of_the_mean_norm_of_the_tasks():
    logits = torch.tensor([[3.0, 4, -15]])
    torch.testing.assert_close(normalize_logits(logits, torch.tensor([0, 0, 1]), 2), logits / (0.1 * 10))


def test_the_head_is_aligned_on_all_classes_and_training_resumes_from_the_unaligned_one():
    learner = train_tasks("slca", 1)
    task, strategy = learner.begin_task(make_task_data(learner, 1)), learner.strategy
    strategy.train(task)
    network, old_means = strategy.network.eval(), strategy.gaussians.means[:2].clone()
    unaligned_weight, features = network.head.weight.clone(), network.features(normalize(task.images))

    specs = capture_fit_specs(strategy, task, hook="after_task")
    assert [spec.labels.bincount().tolist() for spec in specs] == [[8] * 4] * 5
    assert not specs[0].images.equal(specs[1].images)
    assert (network.head.weight != unaligned_weight).any(1).all()

    strategy.gaussians.deviations.zero_()
    expected_means = torch.cat([0.95 * old_means, features.view(4, 2, WIDTH).mean(0)])
    torch.testing.assert_close(strategy.sample_features(task)[::8], expected_means)

    learner.begin_task(make_task_data(learner, 2))
    assert network.head.weight[:4].equal(unaligned_weight)


def test_a_rank_above_the_number_of_features_is_refused():
    with pytest.raises(InputError, match="rank is 65; expected at most the number of features, 64"):
        train_tasks("slca", 1, {"rank": 65})
