"""The RBF network against ridge regression and written-out objectives."""

import re
import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from oracles import assert_gradient, assert_transforms, gaussian
from scipy.optimize import approx_fprime
from sklearn.linear_model import Ridge

from jaxrk_plus.kern import GaussianKernel, LinearKernel
from jaxrk_plus.models import rbfnet
from jaxrk_plus.rkhs import FiniteVec, embed_bags

pytestmark = pytest.mark.usefixtures("x64")

X, X_NEW = np.random.default_rng(0).normal(size=(2, 90, 2)) * 1.5
TRUE = np.array([[-1.5, 0.5], [1.0, 1.0], [0.5, -1.5]])
Y = gaussian(X, TRUE, 0.9) @ [[1, 0], [-2, 1], [1, 3]]
NOISY = Y + 0.2 * np.sin(50 * X)
KEY, FOLDS = jax.random.key(0), np.arange(90) % 3
with jax.enable_x64():
    FEATURES = FiniteVec(GaussianKernel(0.9), X)


def test_the_weights_are_ridge_regressions():
    weights = np.arange(90) % 3
    network = rbfnet.fit(
        FEATURES,
        NOISY[:, 0],
        centers=X[:7],
        ridge=1e-2,
        sample_weight=weights,
        training="fixed",
    )
    peer = Ridge(90 * 1e-2, fit_intercept=False).fit(
        gaussian(X, X[:7], 0.9), NOISY[:, 0], weights
    )
    assert_allclose(
        network(X_NEW), peer.predict(gaussian(X_NEW, X[:7], 0.9)), atol=1e-10
    )
    assert network.converged and network.error == pytest.approx(network.initial_error)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"training": "joint"},
        {"training": "joint", "optimizer": optax.adam(0.02), "max_iter": 3000},
        pytest.param({"optimizer": optax.lbfgs()}, marks=pytest.mark.slow),
    ],
)
def test_training_ends_where_the_written_out_objective_is_level(options):
    network = rbfnet.fit(FEATURES, NOISY, centers=3, key=KEY, ftol=1e-10, **options)

    def objective(p):
        residuals = gaussian(X, p[:6].reshape(3, 2), 0.9) @ p[6:].reshape(3, 2) - NOISY
        return np.sum(residuals**2) / 180 + 1e-3 * p @ p / 2

    found = np.append(network.features.insp_pts, network.coef)
    assert network.converged and network.error < network.initial_error
    assert_allclose(network.objective, objective(found), 1e-10)
    assert np.abs(approx_fprime(found, objective)).max() < 1e-5 > network.gradient_norm


@pytest.mark.slow
@pytest.mark.parametrize("extra", [None, LinearKernel()])
def test_the_centres_and_the_width_that_made_the_data_are_found(extra):
    kernel = GaussianKernel(1.3) if extra is None else GaussianKernel(1.3) + 0.0 * extra
    network = rbfnet.fit(
        FiniteVec(kernel, X),
        Y,
        centers=TRUE + 0.4,
        ridge=1e-12,
        learn_width=True,
        ftol=0,
    )
    assert_allclose(network.features.insp_pts, TRUE, atol=1e-4)
    assert_allclose(1.3 * network.width, 0.9, 1e-4)
    assert_allclose(network(X), Y, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("training", ["two_block", "joint"])
def test_the_objective_never_rises_and_a_capped_fit_says_so(training):
    fits = [
        rbfnet.fit(
            FEATURES, NOISY, centers=5, key=KEY, training=training, max_iter=steps
        )
        for steps in range(1, 16)
    ]
    objectives = [network.objective for network in fits]
    if training == "two_block":
        assert np.all(np.diff(objectives) <= 1e-12)
    assert (
        max(objectives[1:]) <= objectives[0] + 1e-12
        and objectives[-1] < 0.5 * objectives[0]
    )
    assert not fits[0].converged and [n.steps for n in fits] == list(range(1, 16))


def test_k_means_plus_plus_finds_small_far_clusters(rng):
    x = (
        np.repeat([[0, 0], [50, 0], [0, 80]], [84, 3, 3], 0)
        + rng.normal(size=(90, 2)) / 10
    )
    network = rbfnet.fit(
        FiniteVec(GaussianKernel(0.9), x), Y, centers=3, key=KEY, training="fixed"
    )
    found = sorted(np.round(network.features.insp_pts).tolist())
    assert found == [[0, 0], [0, 80], [50, 0]]


def test_the_validation_loss_is_differentiable_through_the_weights():
    def loss(p):
        features = FiniteVec(GaussianKernel(p["width"]), p["x"])
        return rbfnet.cv_loss(
            features,
            NOISY,
            FOLDS,
            centers=p["centers"],
            ridge=p["ridge"],
            training="fixed",
        )

    point = {"width": 0.9, "ridge": 1e-2, "x": X, "centers": X[:6]}
    assert_gradient(loss, point, step=1e-6)
    assert_transforms(loss, point)


@pytest.mark.slow
def test_trained_centres_are_constants_in_a_derivative():
    def loss(p, **options):
        network = rbfnet.fit(
            FiniteVec(GaussianKernel(p[0]), X), NOISY, ridge=p[1], **options
        )
        return (network(X_NEW) ** 2).sum(), network.features.insp_pts

    gradient, centers = jax.grad(loss, has_aux=True)((0.9, 1e-2), centers=4, key=KEY)
    held = jax.grad(lambda p: loss(p, centers=centers, training="fixed")[0])(
        (0.9, 1e-2)
    )
    assert_allclose(gradient, held, 1e-8)


@pytest.mark.slow
def test_the_batched_grid_is_a_loop_of_fits():
    axes = {"sizes": [2, 4], "widths": [1, 1.5], "ridges": [1e-1, 1e-4]}
    options = {"centers": X[:4], "training": "two_block"}
    grid = rbfnet.grid_search(FEATURES, NOISY, FOLDS, budgets=[1], **axes, **options)
    trained = rbfnet.grid_search(FEATURES, NOISY, FOLDS, budgets=[9], **axes, **options)
    for i, j, k in np.ndindex(2, 2, 2):
        for result, steps in ((grid, 1), (trained, 9))[: 2 - j]:
            features = FiniteVec(GaussianKernel(0.9 * axes["widths"][j]), X)
            given = {
                "centers": X[: axes["sizes"][i]],
                "ridge": axes["ridges"][k],
                "max_iter": steps,
            }
            outputs = np.zeros_like(NOISY)
            for f in range(3):
                network = rbfnet.fit(features, NOISY, sample_weight=f != FOLDS, **given)
                outputs[f == FOLDS] = network(X)[f == FOLDS]
            assert_allclose(
                result.losses[i, j, k, 0], np.sum((outputs - NOISY) ** 2) / 180, 1e-6
            )
    assert (trained.size, trained.ridge, trained.budget) == (4, 1e-4, 9)
    assert_allclose(np.sum((trained.held_out - NOISY) ** 2) / 180, trained.losses.min())


def test_bags_keep_their_centres_on_training_inputs():
    bags = embed_bags(GaussianKernel(1.0), list(X.reshape(30, 3, 2)))
    network = rbfnet.fit(bags, Y[:30, 0], centers=6, key=KEY)
    basis, gram = np.asarray(network.features.inner(bags)), np.asarray(bags.inner())
    assert np.abs(basis[:, None] - gram).max(2).min(1).max() < 1e-12
    peer = Ridge(30 * 1e-3, fit_intercept=False).fit(basis.T, Y[:30, 0])
    assert_allclose(network(bags), peer.predict(basis.T), atol=1e-9)


def test_no_ridge_and_repeated_centres_give_a_finite_fit_with_its_jitter():
    x = np.linspace(0, 1, 50)[:, None]
    network = rbfnet.fit(
        FiniteVec(GaussianKernel(1.0), x),
        np.sin(x),
        centers=x[::5].repeat(2, 0),
        ridge=0,
    )
    assert 0 < network.jitter < 1e-20
    assert_allclose(network(x), np.sin(x), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"centers": 3}, "needs a key"),
        ({"centers": 91, "key": KEY}, "91 centres from 90"),
        ({"centers": TRUE, "ridge": -1}, "ridge must be"),
        ({"centers": TRUE, "center_ratio": [1, 2, 3]}, "center_ratio must be"),
        ({"centers": TRUE, "training": "sgd"}, "training must be"),
    ],
)
def test_bad_arguments_name_their_cause(options, message):
    with pytest.raises(ValueError, match=message):
        rbfnet.fit(FEATURES, Y, **options)


@pytest.mark.slow
def test_the_digits_study_meets_its_figures(data_set, tmp_path, monkeypatch, capsys):
    names = "X_train", "y_train", "X_test", "y_test"
    np.savez(
        tmp_path / "digits.npz", **dict(zip(names, data_set("usps128"), strict=True))
    )
    monkeypatch.setattr(sys, "argv", ["digits.py", str(tmp_path / "digits.npz")])
    with jax.enable_x64(False):
        runpy.run_path(
            str(Path(__file__).parents[1] / "examples" / "digits.py"),
            run_name="__main__",
        )
    printed = capsys.readouterr().out
    errors = [float(e) for e in re.findall(r"test (0\.\d+);", printed)]
    assert len(errors) == 2 and max(errors) <= 0.008
    assert int(re.search(r"RBFNetClassifier\(\): (\d+)/628", printed)[1]) <= 0.04 * 628


@pytest.mark.slow
def test_a_float32_batch_equals_float64_at_sizes_where_xla_fuses_sums(rng):
    x = rng.normal(size=(2100, 3))
    y = np.column_stack([np.sin(x[:, 0]), x[:, 1] * x[:, 2]])

    def losses():
        return rbfnet.grid_search(
            FiniteVec(GaussianKernel(1.0), x),
            y,
            np.arange(2100) % 5,
            centers=x[:32],
            sizes=[8, 32],
            widths=[1, 2],
            budgets=[4],
        ).losses

    with jax.enable_x64(False):
        single = losses()
    assert single.dtype == np.float32
    assert_allclose(single, losses(), 0.02)
