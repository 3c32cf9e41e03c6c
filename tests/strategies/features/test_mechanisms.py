"""Each strategy's scores after three tasks equal those of a joint fit by NumPy, SciPy or scikit-learn."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, Ridge

from cilbench.strategies.features.ridge import make_ridge_head
from cilbench.strategies.fecam import FeCAM
from cilbench.strategies.slda import StreamingLDA
from tests.strategies.features.streams import CLASS_COUNT, TRAIN_COUNT, center_rows, run_stream
from tests.support.helpers import make_strategy_at_task


def split_by_class(features, labels):
    return [features[labels == label] for label in range(CLASS_COUNT)]


def test_simplecil_scores_by_the_cosine_to_the_mean_of_unnormalized_features():
    result = run_stream("simplecil")
    means = [part.mean(0) for part in split_by_class(result.train_features, result.train_labels)]
    np.testing.assert_allclose(result.scores, 1 - cdist(result.query_features, means, "cosine"), atol=1e-5)


class ShrunkScatter:
    """A covariance estimator for scikit-learn, whose LDA weights it by each class's number of images."""

    def fit(self, features):
        self.covariance_ = 0.99 * np.cov(features.T, bias=True) + 0.01 * np.eye(features.shape[1])


def test_slda_is_linear_discriminant_analysis_with_equal_priors():
    result = run_stream("slda", shrinkage=0.01)
    lda = LinearDiscriminantAnalysis(solver="lsqr", covariance_estimator=ShrunkScatter())
    lda.fit(result.train_features, result.train_labels)
    expected = lda.decision_function(result.query_features) - np.log(lda.priors_)
    np.testing.assert_allclose(center_rows(result.scores), center_rows(expected), atol=1e-3)


@pytest.mark.parametrize("batch_size", [1, 7])
def test_slda_statistics_do_not_depend_on_the_order_or_the_batches(batch_size):
    (whole, task), (streamed, _) = (make_strategy_at_task(StreamingLDA, 1, "small2", size=3) for _ in "ab")
    features, labels = torch.randn(40, whole.network.feature_size) + 5, torch.arange(40) % 2
    whole.add_features(task, features, labels)
    for indices in torch.randperm(40).split(batch_size):
        streamed.add_features(task, features[indices], labels[indices])
    for name in ("class_means", "class_counts", "scatter"):
        torch.testing.assert_close(getattr(streamed, name), getattr(whole, name), atol=1e-4, rtol=1e-5)
    assert streamed.solve_head()(torch.zeros_like(features)).argmax(1).max() < 2  # Class 2 has no images.


def compute_fecam_scores(class_features, queries, off_diagonal_weight):
    columns = []
    for features in class_features:
        features = features / np.linalg.norm(features, axis=1, keepdims=True)
        covariance = np.cov(features.T)
        is_diagonal = np.eye(len(covariance), dtype=bool)
        off_diagonal = off_diagonal_weight * covariance[~is_diagonal].mean()
        shrunk = covariance + np.where(is_diagonal, covariance[is_diagonal].mean(), off_diagonal)
        correlation = shrunk / np.sqrt(np.outer(np.diag(shrunk), np.diag(shrunk)))
        unit_queries = queries / np.linalg.norm(queries, axis=1, keepdims=True)
        distances = cdist(unit_queries, [features.mean(0)], "mahalanobis", VI=np.linalg.inv(correlation))
        columns.append(-(distances**2))
    return np.hstack(columns)


def test_fecam_on_a_backbone_from_scratch_takes_roots_and_shrinks_every_entry():
    result = run_stream("fecam")
    class_features = split_by_class(np.sqrt(result.train_features), result.train_labels)
    expected = compute_fecam_scores(class_features, np.sqrt(result.query_features), off_diagonal_weight=1)
    np.testing.assert_allclose(result.scores, expected, rtol=2e-3)


def test_fecam_on_a_pretrained_backbone_shrinks_the_diagonal_only():
    strategy, task = make_strategy_at_task(FeCAM, 1, "small2", size=CLASS_COUNT)
    strategy.is_pretrained, feature_size = True, strategy.network.feature_size
    features = torch.randn(130, feature_size) @ torch.randn(feature_size, feature_size)
    labels = torch.arange(120) % CLASS_COUNT
    strategy.add_features(task, features[:120], labels)
    class_features = split_by_class(features[:120].numpy(), labels.numpy())
    expected = compute_fecam_scores(class_features, features[120:].numpy(), off_diagonal_weight=0)
    np.testing.assert_allclose(strategy.solve_head()(features[120:]), expected, rtol=1e-4)


def compute_ridge_scores(*, features, labels, queries, seed, width, ridge):
    projection = np.random.RandomState(seed).standard_normal((width, features.shape[1])).T
    regression = Ridge(ridge, fit_intercept=False)
    regression.fit(np.maximum(features @ projection, 0), np.eye(CLASS_COUNT)[labels])
    return regression.predict(np.maximum(queries @ projection, 0))


def test_ranpac_is_joint_ridge_regression_on_random_relu_features():
    result = run_stream("ranpac", width=60)
    expected = compute_ridge_scores(
        features=result.train_features,
        labels=result.train_labels,
        queries=result.query_features,
        seed=result.strategy.projection_seed,
        width=60,
        ridge=result.strategy.ridge,
    )
    np.testing.assert_allclose(result.scores, expected, atol=5e-3)


def test_a_head_is_solved_once_for_each_evaluation_and_never_stored(run, monkeypatch):
    make_head = Mock(wraps=make_ridge_head)
    monkeypatch.setattr("cilbench.strategies.ranpac.make_ridge_head", make_head)
    monkeypatch.setattr("cilbench.training.inference._CPU_PIXELS_PER_BATCH", 20 * 8 * 8)
    [result] = run("ranpac").itertuples()
    class_counts = [len(call.args[0]) for call in make_head.call_args_list]
    assert class_counts == [3, 5, 7, 7, 7]  # The last state is also timed and audited.
    assert {entry["attribute"] for entry in result.tasks[-1]["ledger"]} == {"network", "gram", "class_sums"}


def test_feature_replay_is_logistic_regression_on_the_stored_features(monkeypatch):
    monkeypatch.setattr("cilbench.strategies.features.logistic.MAX_ITERATIONS", 200)
    result = run_stream("feature-replay", encoding="fp16", penalty=5.0)
    assert len(result.strategy.memory) == TRAIN_COUNT and not result.strategy.memory.has_images
    features = result.train_features
    # Dividing the inputs by the root of 5 multiplies the default penalty of 1 by 5.
    mean, deviation = features.mean(0), np.sqrt(5.0 * features.var(0).mean())
    regression = LogisticRegression(tol=1e-8, max_iter=1000)
    regression.fit((features - mean) / deviation, result.train_labels)
    expected = regression.decision_function((result.query_features - mean) / deviation)
    np.testing.assert_allclose(center_rows(result.scores), center_rows(expected), atol=0.03)


def test_feature_replays_ridge_classifier_is_fitted_to_the_decoded_features():
    result = run_stream("feature-replay", classifier="ridge", width=60, encoding="pq", code_bytes=2)
    strategy = result.strategy
    codes, centroids = strategy.memory.fields["codes"].numpy(), strategy.codec.centroids.double().numpy()
    halves = np.array_split(centroids, 2, axis=1)
    settings = {
        "features": np.hstack([halves[0][codes[:, 0]], halves[1][codes[:, 1]]]),
        "labels": strategy.memory.labels.numpy(),
        "queries": result.query_features,
        "seed": strategy.projection_seed,
        "width": 60,
    }
    candidates = [compute_ridge_scores(**settings, ridge=10.0**exponent) for exponent in range(-3, 6)]
    assert sum(np.allclose(result.scores, scores, atol=5e-3) for scores in candidates) == 1
