"""Elements read as densities: moments, projections, estimates and samples."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import assert_gradient, assert_transforms, gaussian
from scipy.optimize import linprog, lsq_linear

from jaxrk_plus import reduce as red
from jaxrk_plus.kern import GaussianKernel, GenGaussKernel, LinearKernel
from jaxrk_plus.rkhs import FiniteVec, embed_bags

RNG = np.random.default_rng(0)
X, SIGNED = RNG.normal(size=(25, 2)), RNG.normal(size=(3, 25)) + 0.7
KERNEL = GaussianKernel(0.6)
GRAM = gaussian(X, X, 0.6)


def test_moments_equal_quadrature_and_those_of_samples(x64):
    vector = FiniteVec(GenGaussKernel([0.5, 0.8], 1.6), X).combine(np.abs(SIGNED).T)
    grid = np.mgrid[-8:8:321j, -8:8:321j].reshape(2, -1).T
    mass = np.asarray(vector.normalized()(grid)) * 0.05**2
    mean, variance = vector.get_mean_var()
    assert_allclose(mass.sum(1), 1, rtol=1e-4)
    assert_allclose(mean, mass @ grid, atol=1e-4)
    assert_allclose(variance, mass @ grid**2 - mean**2, rtol=1e-3)
    assert_allclose(vector.point_representant("mean"), mean)
    draws = jax.jit(lambda v: v.sample(jax.random.key(0), 30_000))(vector)
    assert_allclose(draws.mean(1), mean, atol=0.02)
    assert_allclose(draws.var(1), variance, rtol=0.03)
    assert vector[0].get_mean_var()[0].shape == (2,)
    assert vector[0].get_mean_var(keepdims=True)[1].shape == (1, 2)


@pytest.mark.parametrize("count", [3, 50])  # Few bags and many take different routes.
def test_bags_far_apart_keep_their_variance_in_float32(rng, count):
    bags = [
        (1000 * i + rng.normal(size=(2 + i % 5, 1))).astype("f") for i in range(count)
    ]
    vector = embed_bags(KERNEL, bags)
    wanted = [bag.astype(float).var() + 0.36 for bag in bags]
    assert_allclose(vector.get_mean_var()[1], wanted, rtol=1e-3)
    assert_allclose(vector.effective_size(), list(map(len, bags)), rtol=1e-6)


def test_the_representant_is_the_nearest_point(x64):
    gaps = SIGNED[:, None] - np.eye(25)
    nearest = np.einsum("ijk,kl,ijl->ij", gaps, GRAM, gaps).argmin(1)
    assert_allclose(
        FiniteVec(KERNEL, X).combine(SIGNED.T).point_representant(), X[nearest]
    )


def test_projection_is_bounded_least_squares(x64):
    vector, root = FiniteVec(KERNEL, X).combine(SIGNED.T), np.linalg.cholesky(GRAM).T
    wanted = np.array(
        [lsq_linear(root, root @ a, (0, np.inf), "bvls").x for a in SIGNED]
    )
    assert_allclose(vector.pos_proj().weights(), wanted, atol=1e-8)
    assert_allclose(
        vector.dens_proj().weights(), wanted / wanted.sum(1)[:, None], atol=1e-8
    )

    errors = []
    for most in (1, 4, 25):
        capped = vector.pos_proj(most)
        assert np.all(capped.weights() >= 0)
        assert np.all(np.count_nonzero(capped.weights(), axis=1) <= most)
        errors.append((capped - vector).diag_inner())
    assert np.all(np.diff(errors, axis=0) < 0)


def test_projection_copes_with_a_singular_gram_matrix_in_float32():
    grid = np.linspace(-3, 3, 400)[:, None]
    vector = FiniteVec(KERNEL, grid).combine(np.sin(3 * grid) + 0.5 + 0 * grid)
    projected = vector.pos_proj()
    slack = (projected - vector)(grid)[0]  # Optimal if ≥ 0, and 0 on the support.
    assert slack.min() > -0.01 < 1 < slack.max()
    assert np.abs(slack[projected.weights()[0] > 0]).max() < 0.01


def test_estimates_solve_their_programmes(x64):
    em = np.full(25, 1 / 25)
    for _ in range(20_000):
        em *= GRAM @ (1 / (GRAM @ em)) / 25
    assert_allclose(
        FiniteVec.estimate(KERNEL, X, "density").weights()[0], em, atol=1e-4
    )

    bounds = np.block([[GRAM, -np.eye(25)], [-GRAM, -np.eye(25)]])
    flat = linprog(
        np.repeat([0, 1], 25), bounds, np.repeat([1, -1], 25), method="highs-ipm"
    ).x[:25]
    assert_allclose(
        FiniteVec.estimate(KERNEL, X).weights()[0], flat / flat.sum(), atol=1e-6
    )


def test_moments_of_projections_and_estimates_are_differentiable(x64):
    def total(inputs):
        kernel, x, weights = inputs
        vectors = [
            FiniteVec(kernel, x, [red.LinearReduce(weights)]).dens_proj(),
            FiniteVec.estimate(kernel, x, "density"),
            FiniteVec.estimate(kernel, x, "support"),
        ]
        return sum(jnp.sum(jnp.array(v.get_mean_var())) for v in vectors)

    point = KERNEL, X[:12], np.vstack([SIGNED[:2, :12], np.ones(12)])
    assert_gradient(total, point, rtol=1e-4)
    assert_transforms(total, point)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda v: v.sample(jax.random.key(0), 3), "dens_proj"),
        (lambda v: v.pos_proj(0), "nsamps must be"),
        (lambda v: v.point_representant("mode"), "method must be"),
        (lambda v: FiniteVec(LinearKernel(), X).get_mean_var(), "not a density"),
        (lambda v: FiniteVec(KERNEL, v).get_mean_var(), "on points"),
        (lambda v: FiniteVec.estimate(LinearKernel(), X, "density"), "always positive"),
    ],
)
def test_bad_input_names_its_cause(x64, build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build(FiniteVec(KERNEL, X).combine(SIGNED.T))
