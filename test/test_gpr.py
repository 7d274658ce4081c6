import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import assert_gradient, assert_transforms, gaussian
from scipy.stats import multivariate_normal
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from jaxrk_plus.kern import GaussianKernel
from jaxrk_plus.models import Folds, gpr
from jaxrk_plus.rkhs import FiniteVec

pytestmark = pytest.mark.usefixtures("x64")
RNG = np.random.default_rng(0)
X, Z = RNG.normal(size=(24, 2)), RNG.normal(size=(5, 2))
Y = np.sin(X) * [1, 30] + [0, 100] + 0.1 * RNG.normal(size=X.shape)
KERNEL, OPTIONS = 2.0 * GaussianKernel(1.3), {"noise": 0.1, "normalize_y": True}


def oracle(x, y, normalize_y=True):
    model = GaussianProcessRegressor(2 * kernels.RBF(1.3), alpha=0.1, optimizer=None)
    return model.set_params(normalize_y=normalize_y).fit(x, y)


def held_out(train, test, normalize_y=True):
    mean, covariance = oracle(X[train], Y[train], normalize_y).predict(
        X[test], return_cov=True
    )
    noises = 0.1 * (Y[train].var(0) if normalize_y else np.ones(2))
    mean, eye = mean.reshape(-1, 2), np.eye(test.sum())
    return sum(
        multivariate_normal.logpdf(
            Y[test, c], mean[:, c], covariance[..., c] + noises[c] * eye
        )
        for c in range(2)
    )


@pytest.mark.parametrize("y", [Y, Y[:, 1]], ids=["two outputs", "one"])
def test_the_posterior_equals_scikit_learns(y):
    model, wanted = gpr.fit(FiniteVec(KERNEL, X), y, **OPTIONS), oracle(X, y)
    mean, deviation = wanted.predict(Z, return_std=True)
    assert model.converged
    assert_allclose(model.predict(Z), (mean, deviation**2))
    assert_allclose(
        model.predict(Z, diag=False)[1], wanted.predict(Z, return_cov=True)[1]
    )
    assert_allclose(model.predict(Z, with_noise=True)[1], deviation**2 + 0.1 * y.var(0))
    assert_allclose(model.log_evidence, wanted.log_marginal_likelihood_value_)
    assert_allclose(
        gpr.log_evidence(FiniteVec(KERNEL, X), y, **OPTIONS), model.log_evidence
    )


def test_samples_have_the_posteriors_moments_even_at_repeated_inputs():
    model, at = gpr.fit(FiniteVec(KERNEL, X), Y[:, 0], noise=0.1), Z[[0, 1, 2, 3, 3]]
    mean, covariance = model.predict(at, diag=False)
    draws = model.sample(jax.random.key(0), at, 40_000)
    assert_allclose(draws.mean(0), mean, atol=0.01)
    assert_allclose(np.cov(draws.T), covariance, atol=0.02 * covariance.max())


def test_held_out_densities_equal_refitting():
    features, rows = FiniteVec(KERNEL, X), np.arange(24)
    folds = Folds.shuffled(jax.random.key(0), 24, 19, 3)
    assert np.all(folds.train.sum(1) == 19) and np.any(folds.test[0] != folds.test[1])
    wanted = sum(map(held_out, np.asarray(folds.train), np.asarray(folds.test)))
    assert_allclose(gpr.cv_loss(features, Y, folds, **OPTIONS), -wanted / 15)
    wanted = sum(held_out(rows != i, rows == i, False) for i in rows)
    assert_allclose(gpr.loo_loss(features, Y, noise=0.1), -wanted / 24)
    model = gpr.fit(features[:19], Y[:19], **OPTIONS)
    assert_allclose(model.log_density(X[19:], Y[19:]), held_out(rows < 19, rows >= 19))


def test_a_weight_is_a_number_of_copies():
    weights = np.arange(24) % 4
    copies = np.repeat(np.arange(24), weights)
    wanted = oracle(X[copies], Y[copies])
    model = gpr.fit(FiniteVec(KERNEL, X), Y, sample_weight=weights, **OPTIONS)
    assert_allclose(model(Z), wanted.predict(Z))
    assert_allclose(model.log_evidence, wanted.log_marginal_likelihood_value_)


@pytest.mark.slow
def test_criteria_and_predictions_survive_jit_vmap_and_grad():
    def total(inputs):
        kernel, x, y, noise, weights = inputs
        features = FiniteVec(kernel, x[np.maximum(np.arange(24), 1)])  # One repeats.
        options = {"noise": noise, "sample_weight": weights, "normalize_y": True}
        model = gpr.fit(features, y, **options)
        return (
            gpr.log_evidence(features, y, **options)
            + gpr.loo_loss(features, y, **options)
            + gpr.cv_loss(features, y, np.arange(24) % 3, **options)
            + jnp.sum(model.predict(Z)[1] + model.sample(jax.random.key(0), Z))
        )

    point = KERNEL, X, Y, 0.1, RNG.uniform(0.5, 2, 24)
    assert_gradient(total, point)
    assert_transforms(total, point)


def test_a_large_gradient_is_exact_or_within_the_tolerance_given(rng):
    x = rng.normal(size=(601, 2))
    y, gram = np.sin(x[:, 0]) + 0.1 * rng.normal(size=601), gaussian(x, x)

    @jax.jit
    @jax.value_and_grad
    def evidence(noise, tol):
        return gpr.log_evidence(
            FiniteVec(GaussianKernel(1.0), x), y, noise=noise, tol=tol
        )

    for noise, tol, error in [(0.01, 0.0, 1e-8), (0.01, 0.1, 0.1), (1e-6, 0.1, 1e-3)]:
        inverse = np.linalg.inv(gram + noise * np.eye(601))
        value, slope = evidence(noise, tol)
        wanted = (np.linalg.slogdet(inverse / (2 * np.pi))[1] - y @ inverse @ y) / 2
        assert_allclose(value, wanted, atol=error)
        wanted = (np.sum((inverse @ y) ** 2) - np.trace(inverse)) / 2
        assert_allclose(noise * slope, noise * wanted, 1e-6, error)


def test_many_variances_are_found_in_blocks(rng):
    model, queries = gpr.fit(FiniteVec(KERNEL, X), Y[:, 0], noise=0.1), rng.normal(
        size=(200_000, 2)
    )
    wanted = oracle(X, Y[:, 0], False).predict(queries, return_std=True)[1]
    assert_allclose(model.predict(queries)[1], wanted**2)
    with pytest.raises(MemoryError, match="GB of memory"):
        model.predict(queries, diag=False)


def test_a_singular_system_is_reported():
    features, y = FiniteVec(
        GaussianKernel(1.0), np.linspace(0, 1, 50)[:, None]
    ), np.ones(50)
    assert not gpr.fit(features, y, noise=0.0).converged
    assert np.isnan(gpr.log_evidence(features, y, noise=0.0))
    with pytest.raises(ValueError, match="noise must be"):
        gpr.fit(features, y, noise=-1.0)
    with pytest.raises(ValueError, match=r"y must have shape \(50,\)"):
        gpr.fit(features, y[1:], noise=1.0)
