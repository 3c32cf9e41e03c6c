"""The storage forms and solvers that the strategies on frozen features share."""

import numpy as np
import pytest
import torch
from scipy.cluster.vq import vq
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge

from cilbench.strategies.features import ridge
from cilbench.strategies.features.codecs import HalfCodec, Int8Codec, ProductQuantizer
from cilbench.strategies.features.correlations import (
    ClassCorrelations,
    choose_correlation_rank,
    count_correlation_bytes,
)
from cilbench.strategies.features.triangle import pack_triangle, unpack_triangle
from cilbench.strategies.sizing import choose_largest_size

CPU = torch.device("cpu")


def test_a_triangle_holds_each_distinct_entry_once():
    matrix = torch.tensor([[1.0, 2, 4], [2, 3, 5], [4, 5, 6]])
    assert pack_triangle(matrix).tolist() == [1, 2, 3, 4, 5, 6]
    assert unpack_triangle(pack_triangle(matrix), 3).equal(matrix)


@pytest.mark.parametrize(("free_bytes", "expected"), [(None, 9), (10**9, 9), (25, 5), (24, 4), (-3, 1)])
def test_the_largest_size_that_fits_is_chosen(free_bytes, expected):
    assert choose_largest_size(lambda size: size**2, free_bytes, range(1, 10)) == expected


@pytest.mark.parametrize("rank", [0, 2, 6])
def test_correlations_keep_the_components_of_probabilistic_pca_in_the_counted_bytes(rank):
    samples = (torch.randn(200, 6) @ torch.randn(6, 6)).double().numpy()
    samples = (samples - samples.mean(0)) / samples.std(0, ddof=1)
    expected = PCA(rank).fit(samples).get_covariance()
    np.fill_diagonal(expected, 1)
    correlations = ClassCorrelations(6, rank, CPU)
    correlations.grow(2)
    correlations.set_matrix(1, torch.from_numpy(np.corrcoef(samples.T)))
    np.testing.assert_allclose(correlations.get_matrix(1), expected, atol=1e-6 if rank == 6 else 1e-3)
    assert correlations.values.nbytes == 2 * count_correlation_bytes(6, rank)
    assert choose_correlation_rank(6, count_correlation_bytes(6, rank)) == rank


def test_a_seed_gives_a_fixed_projection():
    expected = torch.tensor([[1.7640524, 0.4001572], [0.9787380, 2.2408931]])
    torch.testing.assert_close(ridge.make_projection(0, 2, 2, CPU), expected)


@pytest.mark.parametrize("noise", [0.05, 1.0, 3.0])
def test_the_ridge_is_the_best_power_of_ten_on_every_fifth_image(noise, monkeypatch):
    monkeypatch.setattr(ridge, "_BLOCK_WIDTH", 16)
    monkeypatch.setattr(ridge, "_CHUNK_ROWS", 70)
    labels = torch.arange(200) % 4
    features = torch.randn(4, 8)[labels] + noise * torch.randn(200, 8)
    projection = ridge.make_projection(1, 50, 8, CPU)
    fit = ridge.fit_ridge(features, labels, projection, 4)

    projected, targets = (features @ projection.T).relu().double().numpy(), np.eye(4)[labels]
    is_held_out = np.arange(200) % 5 == 4

    def compute_error(alpha):
        regression = Ridge(alpha, fit_intercept=False).fit(projected[~is_held_out], targets[~is_held_out])
        return np.square(regression.predict(projected[is_held_out]) - targets[is_held_out]).sum()

    rounding_error = np.finfo(np.float32).eps * np.square(projected[~is_held_out]).sum()
    candidates = [alpha for alpha in 10.0 ** np.arange(-8, 9) if alpha >= rounding_error]
    assert fit.ridge == pytest.approx(min(candidates, key=compute_error))
    np.testing.assert_allclose(fit.equations.gram, projected.T @ projected, rtol=1e-5)
    np.testing.assert_allclose(fit.equations.class_sums, targets.T @ projected, rtol=1e-5)


@pytest.mark.parametrize("features", [torch.zeros(6, 3), torch.ones(6, 3), torch.eye(3)[:2]])
def test_a_singular_gram_matrix_gives_finite_weights(features):
    labels = torch.arange(len(features)) % 2
    fit = ridge.fit_ridge(features, labels, ridge.make_projection(0, 40, 3, CPU), 2)
    assert fit.equations.solve(fit.ridge).isfinite().all() and fit.equations.solve(0.0).isfinite().all()


@pytest.mark.parametrize(
    ("codec", "row_bytes", "error"), [(HalfCodec(), 20, 2**-11), (Int8Codec(), 12, 2**-7)]
)
def test_scalar_codecs_round_relative_to_each_vectors_largest_value(codec, row_bytes, error):
    features = torch.randn(50, 10) * torch.logspace(-2, 2, 50)[:, None]
    features[0] = 0
    fields = codec.encode(features)
    assert sum(values[0].nbytes for values in fields.values()) == row_bytes
    assert ((codec.decode(fields) - features).abs() <= error * features.abs().amax(1, keepdim=True)).all()


def test_product_quantization_stores_the_nearest_centroid_of_each_subvector():
    features, queries = torch.randn(2000, 5), torch.randn(300, 5)
    quantizer = ProductQuantizer(features, code_bytes=2)
    centroids, fields = quantizer.centroids.float().numpy(), quantizer.encode(queries)
    assert fields["codes"].nbytes == 300 * 2
    for columns in (slice(0, 3), slice(3, 5)):
        nearest, _ = vq(queries[:, columns].numpy(), centroids[:, columns])
        np.testing.assert_array_equal(quantizer.decode(fields)[:, columns], centroids[nearest, columns])


def test_k_means_improves_on_its_initial_centroids(monkeypatch):
    features = torch.randn(2000, 4)

    def measure_error():
        quantizer = ProductQuantizer(features, code_bytes=1)
        return (quantizer.decode(quantizer.encode(features)) - features).square().mean()

    fitted_error = measure_error()
    monkeypatch.setattr("cilbench.strategies.features.codecs.K_MEANS_ITERATIONS", 0)
    assert fitted_error < 0.75 * measure_error()
