"""Gaussian process classification against scikit-learn, GPy and dense algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import assert_gradient, assert_transforms, gaussian, softmax_mode
from scipy import integrate, optimize, special, stats
from scipy.linalg import block_diag
from sklearn.gaussian_process import GaussianProcessClassifier, kernels

from jaxrk_plus.kern import GaussianKernel
from jaxrk_plus.models import gpc
from jaxrk_plus.models.gpc.diagnostics import effective_size, split_r_hat
from jaxrk_plus.models.gpc.links import Logit, Probit
from jaxrk_plus.models.gpc.predictive import softmax_log_proba
from jaxrk_plus.rkhs import FiniteVec

pytestmark = pytest.mark.usefixtures("x64")

X, X_NEW = np.random.default_rng(0).normal(size=(2, 40, 2))
Y = (X.prod(1) > -0.1).astype(int)
THREE = np.digitize(X.sum(1) + np.sin(9 * X[:, 0]), [-0.7, 0.7])
KERNEL = 6.0 * GaussianKernel(1.2)
KEY = jax.random.key(0)
METHODS = {
    "logit": (Y, {}),
    "probit": (Y, {"link": "probit"}),
    "ep": (Y, {"inference": "ep"}),
    "softmax": (THREE, {}),
}


def fit(y=Y, kernel=KERNEL, x=X, **options):
    return gpc.fit(FiniteVec(kernel, x), y, **{"tol": 1e-10} | options)


def test_logistic_laplace_is_scikit_learns():
    peer = GaussianProcessClassifier(6 * kernels.RBF(1.2), optimizer=None).fit(X, Y)
    model = fit(2 * Y - 1)
    value, gradient = peer.log_marginal_likelihood(peer.kernel_.theta, True)
    assert_allclose(model.log_evidence, value, 1e-8)
    assert_allclose(model.predict(X_NEW), peer.latent_mean_and_variance(X_NEW), 0, 1e-6)

    def evidence(logs):
        kernel = jnp.exp(logs[0]) * GaussianKernel(jnp.exp(logs[1]))
        return gpc.log_evidence(FiniteVec(kernel, X), Y)

    assert_allclose(jax.grad(evidence)(peer.kernel_.theta), gradient, 1e-6)


@pytest.mark.parametrize("inference", ["laplace", "ep"])
def test_probit_is_gpys(inference):
    gpy = pytest.importorskip("GPy")
    methods = gpy.inference.latent_function_inference
    method = methods.EP(epsilon=1e-16) if inference == "ep" else methods.Laplace()
    method._mode_finding_tolerance = 1e-13
    # Rows repeat, with either label, where we are given weights.
    rows, y = np.r_[:40, :6, :3], np.r_[Y, Y[:6], 1 - Y[:3]]
    peer = gpy.core.GP(
        X[rows],
        y[:, None],
        gpy.kern.RBF(2, 6, 1.2),
        gpy.likelihoods.Bernoulli(),
        None,
        method,
    )
    counts = np.zeros((40, 2))
    np.add.at(counts, (rows, y), 1)
    weights = counts.sum(1)
    model = fit(
        counts / weights[:, None],
        sample_weight=weights,
        inference=inference,
        link="probit",
    )
    assert_allclose(model.log_evidence, peer.log_likelihood(), 1e-6)
    moments = np.squeeze(peer.predict_noiseless(X_NEW))
    assert_allclose(model.predict(X_NEW), moments, atol=1e-5)
    assert_allclose(
        model.predict_proba(X_NEW)[:, 1:], peer.predict(X_NEW)[0], atol=1e-5
    )


def test_softmax_is_laplaces_method_written_out():
    weights = 1 + np.arange(40) % 3 / 2
    counts, gram = np.eye(3)[THREE] * weights[:, None], 6 * gaussian(X, X, 1.2)
    coef = softmax_mode(np.stack([gram] * 3), counts)
    p = special.softmax(gram @ coef, 1)
    hessian = block_diag(
        *(w * (np.diag(q) - np.outer(q, q)) for w, q in zip(weights, p, strict=True))
    )
    newton = np.eye(120) + hessian @ np.kron(gram, np.eye(3))
    cost = np.sum(coef * (gram @ coef)) + np.linalg.slogdet(newton)[1]
    cross = np.kron(6 * gaussian(X, X_NEW, 1.2), np.eye(3))
    covariance = np.kron(6 * gaussian(X_NEW, X_NEW, 1.2), np.eye(3))
    covariance -= cross.T @ np.linalg.solve(newton, hessian) @ cross

    model = fit(THREE, sample_weight=weights)
    assert_allclose(model.log_evidence, np.sum(counts * np.log(p)) - cost / 2, 1e-8)
    mean, joint = model.predict(X_NEW, diag=False)
    assert_allclose(mean.ravel(), cross.T @ coef.ravel(), atol=1e-7)
    assert_allclose(joint.reshape(120, 120), covariance, atol=1e-7)
    assert_allclose(model.predict(X_NEW)[1].ravel(), np.diag(covariance), atol=1e-7)
    draws = np.asarray(model.sample(KEY, X_NEW[:3], 200_000))
    assert_allclose(np.cov(draws.reshape(-1, 9).T), covariance[:9, :9], atol=0.06)
    mixed = special.softmax(draws, 2).mean(0)
    assert_allclose(model.predict_proba(X_NEW[:3]), mixed, atol=4e-3)


def test_two_class_softmax_is_the_binary_model_with_twice_the_kernel():
    softmax, binary = fit(link="softmax"), fit(kernel=2.0 * KERNEL)
    assert_allclose(softmax.log_evidence, binary.log_evidence, 1e-9)
    assert_allclose(softmax(X_NEW) @ np.array([-1, 1]), binary(X_NEW), atol=1e-8)
    assert_allclose(softmax.predict_proba(X_NEW), binary.predict_proba(X_NEW), 1e-7)


@pytest.mark.parametrize(
    ("inference", "wanted"),
    [
        ("ep", [0.564190, 0.681690, -0.693147]),
        ("laplace", [0.401058, 0.806315, -0.700655]),
    ],
)
def test_one_positive_point(inference, wanted):
    model = fit([1], GaussianKernel(1.0), [[0.0]], inference=inference)
    got = [*np.ravel(model.predict([[0.0]])), model.log_evidence]
    assert_allclose(got, wanted, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("link", ["probit", "logit"])
def test_ep_is_exact_for_one_point_of_fractional_weight(link):
    chance = special.ndtr if link == "probit" else special.expit
    total, first, second = (
        integrate.quad(
            lambda f, k=k: f**k * chance(f) ** 0.3 * stats.norm.pdf(f, 0, 3), -30, 30
        )[0]
        for k in range(3)
    )
    model = fit(
        [1],
        9.0 * GaussianKernel(1.0),
        [[0.0]],
        inference="ep",
        link=link,
        sample_weight=[0.3],
    )
    mean = first / total
    assert_allclose(
        np.ravel(model.predict([[0.0]])), [mean, second / total - mean**2], 1e-6
    )
    assert_allclose(model.log_evidence, np.log(total), 1e-6)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-9), (np.float32, 1e-4)])
def test_probit_terms_hold_far_in_the_tail(dtype, rtol):
    z = np.array([-1e3, -40, -8.1, -7.9, 0, 5])
    value, slope, bend = Probit().terms(z.astype(dtype))
    ratio = np.sqrt(2 / np.pi) / special.erfcx(-z / np.sqrt(2))
    assert_allclose(value, special.log_ndtr(z), rtol, rtol / 100)
    assert_allclose(slope, ratio, rtol)
    assert_allclose(bend, ratio * (z + ratio), 10 * rtol)
    assert_allclose([value[1], slope[1]], [-804.608, 40.025], atol=1e-3)


def log_mean(log_function, mean, variance):
    """log E[exp(log_function(f))], by the trapezoid rule on a very fine grid."""
    deviation = np.sqrt(variance)

    def logs(f):
        return log_function(f) + stats.norm.logpdf(f, mean, deviation)

    peak = optimize.minimize_scalar(lambda f: -logs(f), (mean, mean + 1)).x
    f, step = np.linspace(-10 * deviation, 10 * deviation, 200_001, retstep=True)
    return special.logsumexp(logs(peak + f)) + np.log(step)


@pytest.mark.parametrize("variance", [1e-8, 0.3, 30, 1e3, 1e6])
def test_the_logistic_integral_is_accurate_at_any_variance_and_in_the_tails(variance):
    means = np.array([-3000, -700, -40, -3, 0, 0.5, 25])
    wanted = [
        [log_mean(special.log_expit, s * m, variance) for s in (-1, 1)] for m in means
    ]
    got = Logit().log_proba(means, np.full(7, variance))
    assert_allclose(got, wanted, 1e-8, 1e-6)


@pytest.mark.parametrize("variance", [0, 1, 30, 1e4])
def test_the_softmax_integral_is_accurate_at_any_variance_and_in_the_tails(
    rng, variance
):
    root = np.sqrt(variance) * np.array([[0, 0], [1, 0], [0.4, 0.8]])
    mean = np.array([[0, 0.5, -1], [0, -1, -9]]) * np.sqrt(1 + variance)
    z = np.mgrid[-14:14:1501j, -14:14:1501j].reshape(2, -1).T
    logs = (
        special.log_softmax(mean[:, None] + z @ root.T, 2) - (z**2).sum(1)[:, None] / 2
    )
    wanted = special.log_softmax(special.logsumexp(logs, 1), 1)
    covariance = np.stack([root @ root.T + 5] * 2)  # A shared part changes nothing.
    got = softmax_log_proba(mean, covariance)
    assert_allclose(np.exp(got), np.exp(wanted), atol=4e-3)
    assert_allclose(got, wanted, atol=0.15)
    assert wanted.min() < -9


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_gradients_match_finite_differences(method):
    y, options = METHODS[method]

    def outputs(point):
        features = FiniteVec(point["kernel"], point["x"])
        given = {"sample_weight": point["weights"], "tol": 1e-12, **options}
        model = gpc.fit(features, y[:20], **given)
        proba = model.predict_proba(X_NEW[:4])[:, 0].sum() if method != "softmax" else 0
        return (
            model.log_evidence
            + proba
            + sum(jnp.sin(a).sum() for a in model.predict(X_NEW))
        )

    x, weights = X[np.r_[:19, 0]], np.linspace(0.3, 2.6, 20)
    assert_gradient(
        outputs,
        {"kernel": 3.0 * GaussianKernel([1, 2]), "x": x, "weights": weights},
        2e-5,
    )


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_the_evidence_has_second_derivatives_and_survives_vmap(method):
    y, options = METHODS[method]

    def evidence(scale):
        features = FiniteVec(4.0 * GaussianKernel(scale), X)
        return gpc.log_evidence(features, y, tol=1e-12, **options)

    assert_gradient(jax.grad(evidence), 1.0)
    assert_transforms(evidence, 1.0)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_weight_equals_copies_and_all_rows_as_inducing_points_are_exact(method):
    (y, options), weights = METHODS[method], np.arange(40) % 3
    copies = fit(y.repeat(weights), x=X.repeat(weights, 0), **options)
    for inducing in (None,) if method == "softmax" else (None, X):
        model = fit(y, sample_weight=weights, inducing=inducing, **options)
        assert_allclose(model.log_evidence, copies.log_evidence, 1e-4)
        assert_allclose(model.predict(X_NEW), copies.predict(X_NEW), atol=2e-3)


def test_inducing_points_give_the_model_of_the_projected_kernel():
    z = X[:8]
    phi = np.linalg.solve(
        np.linalg.cholesky(6 * gaussian(z, z, 1.2)),
        6 * gaussian(z, np.vstack([X, X_NEW]), 1.2),
    ).T
    peer = GaussianProcessClassifier(kernels.DotProduct(0, "fixed")).fit(phi[:40], Y)
    mean, variance = peer.latent_mean_and_variance(phi[40:])
    model = fit(inducing=z)
    assert_allclose(model.log_evidence, peer.log_marginal_likelihood_value_, 1e-7)
    lost = 6 - (phi[40:] ** 2).sum(1)
    assert_allclose(model.predict(X_NEW), [mean, variance + lost], atol=1e-6)


@pytest.mark.slow
def test_softmax_on_inducing_points_is_close_to_the_full_hessian_and_exact_for_two():
    exact, sparse = fit(THREE), fit(THREE, inducing=X)
    assert_allclose(sparse(X_NEW), exact(X_NEW), atol=1e-5)
    assert_allclose(sparse.log_evidence, exact.log_evidence, 0.02)
    assert_allclose(sparse.predict_proba(X_NEW), exact.predict_proba(X_NEW), atol=0.03)
    two, binary = fit(link="softmax", inducing=X[:8]), fit(
        kernel=2.0 * KERNEL, inducing=X[:8]
    )
    assert_allclose(two.log_evidence, binary.log_evidence, 1e-7)
    assert_allclose(two.predict_proba(X_NEW), binary.predict_proba(X_NEW), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_the_evidence_is_differentiable_in_the_inducing_points(method):
    y, options = METHODS[method]

    def evidence(point):
        return gpc.log_evidence(
            FiniteVec(point[0], X), y, inducing=point[1], tol=1e-12, **options
        )

    assert_gradient(evidence, (KERNEL, X_NEW[:6]))


def test_a_fold_is_scored_by_its_probability_given_the_rest():
    x, y = X[:2], [1, -1]
    correlation = -6 * gaussian(x, x, 1.2)[0, 1] / 7
    joint = 0.25 + np.arcsin(correlation) / (2 * np.pi)
    loss = gpc.cv_loss(FiniteVec(KERNEL, x), y, [0, 1], inference="ep")
    assert_allclose(loss, -np.log(joint / 0.5), atol=0.03)  # EP's own error.


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_capped_fit_says_so_and_float32_agrees(method):
    y, options = METHODS[method]
    capped = jax.jit(lambda x: fit(y, x=x, max_iter=1, **options))(X)
    assert not capped.converged and np.isnan(capped.log_evidence)
    with jax.enable_x64(False):
        single = fit(y, tol=None, **options)
        proba = single.predict_proba(X_NEW)
    assert single.converged and proba.dtype == np.float32
    assert_allclose(proba, fit(y, **options).predict_proba(X_NEW), atol=2e-3)


@pytest.mark.parametrize("amplitude", [1e-6, 1e3, 1e6])
def test_ep_converges_at_any_amplitude(amplitude):
    model = fit(kernel=amplitude * GaussianKernel(1.5), inference="ep", tol=1e-6)
    assert model.converged and model.steps < 100


@pytest.mark.slow
@pytest.mark.parametrize(("link", "classes"), [("probit", 2), ("logit", 2), (None, 3)])
def test_mcmc_agrees_with_weighting_draws_from_the_prior(rng, link, classes):
    x, y = np.vstack([X[:5], X_NEW[:3]]), np.arange(5) % classes
    root = np.linalg.cholesky(25 * gaussian(x, x, 0.6))
    f = np.einsum(
        "ij,sjc->sic", root, rng.normal(size=(10**6, 8, 3 if classes == 3 else 1))
    )
    if classes == 3:
        p = special.softmax(f, 2)
    else:
        p = (special.ndtr if link == "probit" else special.expit)(f * [-1, 1])
    weights = p[:, np.arange(5), y].prod(1)
    mean = np.average(f, 0, weights)
    model = fit(
        y,
        25.0 * GaussianKernel(0.6),
        x[:5],
        inference="mcmc",
        link=link,
        key=KEY,
        n_chains=32,
        n_steps=512,
    )

    assert model.converged and model.effective_size.min() > 300
    assert_allclose(
        model.log_evidence,
        np.log(weights.mean()),
        atol=0.02 + 3 * model.log_evidence_error,
    )
    assert model.log_evidence_error < 0.15
    assert_allclose(model.predict_proba(x), np.average(p, 0, weights), atol=0.03)
    variance = np.average((f - mean) ** 2, 0, weights).squeeze()
    assert_allclose(model(x), mean.squeeze(), atol=0.4)
    assert_allclose(model.predict(x)[1], variance, 0.2)
    draws = model.sample(KEY, x, 20_000).reshape(20_000, -1)
    joint = model.predict(x, diag=False)[1].reshape(draws.shape[1], -1)
    assert_allclose(np.cov(draws.T), joint, atol=1.0)


def test_diagnostics_recognise_slow_and_separated_chains(rng):
    noise = rng.normal(size=(8, 4000))
    slow = np.array(
        [np.convolve(chain, 0.8 ** np.arange(80), "valid") for chain in noise]
    )
    assert_allclose(effective_size(noise), noise.size, 0.1)
    assert_allclose(effective_size(slow), slow.size * 0.2 / 1.8, 0.15)
    assert (
        split_r_hat(slow) < 1.01 < 1.2 < split_r_hat(noise + np.arange(8)[:, None] / 3)
    )


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (THREE, {"inference": "ep"}, "Only binary"),
        (THREE, {"link": "probit"}, "Only binary"),
        (THREE - 1, {}, "class numbers"),
        (Y, {"link": "cauchy"}, "link must be"),
        (Y, {"inference": "vb"}, "inference must be"),
        (Y, {"inference": "mcmc"}, "needs a key"),
        (Y, {"inducing": 5}, "inducing needs a key"),
        (Y, {"start": np.zeros((40, 2))}, "start must have"),
    ],
)
def test_bad_arguments_name_their_cause(y, options, message):
    with pytest.raises(ValueError, match=message):
        fit(y, **options)


def test_too_many_rows_are_refused_at_once():
    with pytest.raises(MemoryError, match=r"GB.*inducing"):
        fit(np.arange(200_000) % 2, x=np.zeros((200_000, 1)))
