"""Hierarchies, mixing, several kernels, low rank, and kernels that users compute."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import assert_gradient, gaussian
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import log_loss
from sklearn.model_selection import cross_val_score
from sklearn.svm import SVC

from jaxrk_plus import (
    GPClassifier,
    GPRegressor,
    KernelLogisticRegression,
    NystromRegressor,
    RBFNetRegressor,
    SVMClassifier,
    linalg,
    tune,
)
from jaxrk_plus.estimators import logistic, rank
from jaxrk_plus.kern import ArcSineKernel, ColumnKernel, GaussianKernel, check_kernel
from jaxrk_plus.models import Hierarchy, expected_losses, klr
from jaxrk_plus.rkhs import FiniteVec, TiledGram, precomputed
from jaxrk_plus.tuning import sparsity_penalty

RNG = np.random.default_rng(0)
X, X_NEW = RNG.normal(size=(2, 40, 2))
Y, FOLDS = 2 * (X[:, 0] > 0) + (X[:, 1] > 0), np.arange(40) % 3
PATHS = ["a.x", "a.y", "b.z.u", "c"]
TREE, KERNEL = Hierarchy.from_paths(PATHS), 5.0 * GaussianKernel(1.0)
K, K_NEW = 5 * gaussian(X, X), 5 * gaussian(X_NEW, X)
MIXING = RNG.normal(size=(4, 3))


def oracle(kernels, mixing, bias):
    """Minimise the objective over whitened scores, with every block written out."""
    both = np.vstack([X, X_NEW])
    blocks = (
        np.kron(k(both, both), np.outer(b, b))
        for k, b in zip(kernels, mixing.T, strict=True)
    )
    values, vectors = np.linalg.eigh(sum(blocks) + np.kron(np.ones((80, 80)), bias))
    root, targets = vectors * np.sqrt(np.maximum(values, 0)), np.eye(4)[Y]

    def objective(w):
        logs = log_softmax((root[:160] @ w).reshape(40, 4), 1)
        slope = w + root[:160].T @ (np.exp(logs) - targets).ravel()
        return w @ w / 2 - np.sum(targets * logs), slope

    options = {"gtol": 1e-10, "ftol": 0}
    found = minimize(
        objective, np.zeros(320), jac=True, method="L-BFGS-B", options=options
    )
    return softmax((root[160:] @ found.x).reshape(40, 4), 1)


def test_a_tree_reads_the_same_from_paths_nests_and_parents():
    nest = Hierarchy.from_tree([{"a": ["x", "y"], "b": {"z": ["u"]}}, "c"])
    parents = {"x": "a", "y": "a", "u": "z", "z": "b", "c": 0, "a": 0, "b": 0}
    assert nest == Hierarchy.from_parents(parents)
    assert (nest.paths, nest.labels) == (TREE.paths, ("x", "y", "u", "c"))
    assert_array_equal(TREE.loss[0], [0, 1, 2.5, 1.5])
    assert (
        TREE.over([3, 0]).paths == TREE.over(["c", "a.x"]).paths == (("c",), ("a", "x"))
    )
    for bad, cause in [
        (lambda: Hierarchy.from_paths(["a.b", "a.b"]), "twice"),
        (lambda: Hierarchy.from_parents({"a": "b", "b": "a"}), "own ancestor"),
        (lambda: TREE.over(["c", "d"]), "no class 'd'"),
        (lambda: TREE.mixing([1.0, 2.0]), "3 levels"),
    ]:
        with pytest.raises(ValueError, match=cause):
            bad()


def test_hierarchical_scores_are_those_worked_by_hand():
    chances = np.array([[0.3, 0.29, 0.41, 0], [0.1, 0.2, 0.3, 0.4]])
    assert_allclose(
        TREE.scores(["a.y", "c"], chances), [0.5, 0.5, (1 / 3 + 1) / 2, 1.25]
    )
    assert_allclose(TREE.scores([1, 3], chances, TREE.loss), [0.5, 1, 0.75, 0.5])
    assert_allclose(
        expected_losses(np.array([[0.9, 0.1]]), [[0, 20], [1, 0]]), [[2, 0.9]]
    )


@pytest.mark.parametrize("solver", ["pcg", "exact"])
@pytest.mark.slow
def test_a_hierarchy_sums_a_function_and_a_bias_for_each_node(solver, x64):
    variances, offsets = RNG.uniform(0.2, 2, (2, len(TREE.nodes)))
    bias = TREE.ancestors * offsets @ TREE.ancestors.T
    options = {
        "mixing": TREE.mixing(variances),
        "bias_variance": bias,
        "solver": solver,
    }
    model = klr.fit(FiniteVec(KERNEL, X), Y, **options)
    kernels = [lambda a, b, v=v: 5 * v * gaussian(a, b) for v in variances]
    assert model.converged
    assert_allclose(
        model.predict_proba(X_NEW), oracle(kernels, TREE.ancestors, bias), atol=1e-6
    )


@pytest.mark.slow
def test_mixing_joins_functions_with_kernels_of_their_own(x64):
    scales = [0.5, 1.0, 2.0]
    model = klr.fit([FiniteVec(GaussianKernel(s), X) for s in scales], Y, mixing=MIXING)
    kernels = [lambda a, b, s=s: gaussian(a, b, s) for s in scales]
    assert_allclose(
        model.predict_proba(X_NEW), oracle(kernels, MIXING, 16 * np.eye(4)), atol=1e-6
    )


@pytest.mark.slow
def test_a_tree_of_depth_one_an_identity_and_full_rank_are_the_flat_model(x64):
    features, flat_tree = FiniteVec(KERNEL, X), Hierarchy.from_paths("abcd")
    flat = klr.cross_validate(features, Y, FOLDS)
    for options in [
        {"mixing": flat_tree.mixing()},
        {"mixing": np.eye(4)},
        {"rank": 40},
    ]:
        found = klr.cross_validate(features, Y, FOLDS, **options)
        assert_allclose(found.loss, flat.loss, 1e-6)
        assert_allclose(found.model(X_NEW), flat.model(X_NEW), atol=1e-5)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_mixed_fits_converge_in_float32_whatever_the_rank_of_the_mixing(seed):
    rng = np.random.default_rng(seed)
    mixing = (
        rng.normal(size=(4, 4)) * (np.arange(4) <= seed) * 10.0 ** rng.uniform(-1, 1, 4)
    )
    found, plain = (
        klr.fit(FiniteVec(KERNEL, X), Y, mixing=mixing, solver=s) for s in ("pcg", "cg")
    )
    assert found.converged
    assert_allclose(softmax(found.scores, 1), softmax(plain.scores, 1), atol=3e-3)


@pytest.mark.parametrize("keep_diagonal", [False, True])
@pytest.mark.slow
def test_a_low_rank_model_predicts_with_the_kernel_it_was_fitted_with(
    keep_diagonal, x64
):
    features = FiniteVec(KERNEL, X)
    pivots = X[np.asarray(linalg.pivoted_cholesky(TiledGram(features), 6).pivots)]

    def kernel(a, b):
        low = (
            5
            * gaussian(a, pivots)
            @ np.linalg.solve(gaussian(pivots, pivots), gaussian(pivots, b))
        )
        return low + keep_diagonal * np.diag((5 - np.diag(low)) * (np.arange(80) < 40))

    model = klr.fit(features, Y, rank=6, keep_diagonal=keep_diagonal)
    expected = oracle([kernel] * 4, np.eye(4), 16 * np.eye(4))
    assert_allclose(model.predict_proba(X_NEW), expected, atol=1e-6)
    assert len(model.expansion().reduced().features) == 6


@pytest.mark.parametrize("scale", [0.05, 3.0])
def test_drawn_pivots_reach_the_whole_matrix_even_if_its_rank_is_low(scale, x64):
    x = np.random.default_rng(0).normal(size=(300, 2))
    found = linalg.pivoted_cholesky(TiledGram(FiniteVec(GaussianKernel(scale), x)), 300)
    assert_allclose(found.dense(), gaussian(x, x, scale), atol=1e-8)


class OwnGram(linalg.Gram):
    scale: jax.Array

    def apply(self, v):
        return X @ (self.scale[:, None] * (X.T @ v))

    def diag(self):
        return X**2 @ self.scale


def each_kernel(scales):
    return [FiniteVec(GaussianKernel(s), X) for s in scales]


def several(weights):
    return linalg.SumGram([linalg.StoredGram(K), OwnGram(jnp.ones(2))], weights)


CRITERIA = {
    "tree": lambda p: (FiniteVec(ArcSineKernel(p[0]), X), {"mixing": TREE.mixing(p)}),
    "mixing": lambda p: (each_kernel(p), {"mixing": MIXING + p}),
    "low rank": lambda p: (
        FiniteVec(p[0] * GaussianKernel(p[1:]), X),
        {"rank": 9, "keep_diagonal": True},
    ),
    "own operator": lambda p: (OwnGram(p[:2]), {}),
    "several": lambda p: (several(p[:2]), {}),
    "precomputed": lambda p: (precomputed(K, p[0] * GaussianKernel(p[1])), {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CRITERIA)
def test_every_criterion_has_the_gradient_of_finite_differences(name, x64):
    def criterion(params):
        features, options = CRITERIA[name](params)
        loss = klr.cv_loss(features, Y, FOLDS, tol=1e-10, **options)
        return loss + sparsity_penalty(params, 0.1) / 40

    assert_gradient(criterion, np.array([1.3, 0.7, 2.1]))


@pytest.mark.slow
def test_an_operator_alone_is_enough_to_fit_and_predict(x64):
    model = klr.fit(several(np.array([2.0, 3.0])), Y)
    kernels = [lambda a, b: 10 * gaussian(a, b) + 3 * a @ b.T] * 4
    found = model.predict_proba(2 * K_NEW + 3 * X_NEW @ X.T)
    assert_allclose(found, oracle(kernels, np.eye(4), 16 * np.eye(4)), atol=1e-6)
    with pytest.raises(ValueError, match="all 40 training rows"):
        model(X_NEW)


def test_a_low_rank_operator_projects_new_rows(x64):
    model = klr.fit(linalg.pivoted_cholesky(linalg.StoredGram(K), 6), Y)
    assert_allclose(model(K), model.scores, atol=1e-7)


@pytest.mark.slow
def test_tuning_a_sum_of_matrices_moves_their_weights_alone():
    useless = linalg.StoredGram(gaussian(X_NEW, X_NEW))
    start = linalg.SumGram([linalg.StoredGram(K), useless], np.ones(2))
    best, _ = tune(lambda g: klr.cv_loss(g, Y, FOLDS, solver="cg"), start, max_iter=10)
    assert best.weights[0] > max(10, best.weights[1])
    assert_array_equal(best.grams[0].matrix, K)


def test_the_arcsine_kernel_is_its_formula(x64):
    check_kernel(ArcSineKernel(0.3))
    norms = np.sqrt((X**2).sum(1) + 0.8)
    assert_allclose(
        ArcSineKernel(0.3)(X), np.arcsin((X @ X.T + 0.3) / np.outer(norms, norms))
    )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"mixing": np.eye(3)}, "a row for each of the 4 classes"),
        ({"mixing": "learn", "hierarchy": PATHS}, "only one"),
        ({"hierarchy": "."}, "no label holds it"),
        ({"hierarchy": PATHS[:3]}, "no class 3"),
        ({"hierarchy": dict(zip("wxyz", PATHS, strict=True))}, "y holds"),
        ({"rank": 0}, "rank must be"),
        ({"kernel": "precomputed"}, "square kernel matrix"),
    ],
)
def test_bad_structure_is_refused(settings, cause):
    with pytest.raises(ValueError, match=cause):
        KernelLogisticRegression(**settings).fit(X, Y)


def test_a_matrix_that_is_no_kernel_is_refused():
    for matrix, cause in [(np.triu(K), "symmetric"), (5 - K, "not distances")]:
        with pytest.raises(ValueError, match=cause):
            SVMClassifier("precomputed").fit(matrix, Y)
    with pytest.raises(ValueError, match="TableKernel"):
        GPClassifier("precomputed").fit(K, Y)


def test_the_estimator_takes_paths_as_labels_and_predicts_under_a_loss():
    labels = np.array(PATHS)[Y]
    model = KernelLogisticRegression(KERNEL, hierarchy=".", tune=False).fit(X, labels)
    kernels = [
        lambda a, b: 2.5 * gaussian(a, b)
    ] * 7  # Two nodes to a path, on average.
    expected = oracle(kernels, TREE.ancestors, 16 * np.eye(4))
    assert_allclose(model.predict_proba(X_NEW), expected, atol=1e-5)
    cautious = model.predict(X_NEW, loss=model.hierarchy_.loss)
    assert_array_equal(cautious, np.array(PATHS)[(expected @ TREE.loss).argmin(1)])
    costly = 1 - np.eye(4) + 100 * (np.arange(4) == 3) * (np.arange(4) != 3)[:, None]
    assert set(model.predict(X_NEW, loss=costly)) == {"c"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"hierarchy": [f"{k // 4}.{k}" for k in range(8)]},
        {"hierarchy": {"p": range(4), "q": range(4, 8)}, "node_variances": "node"},
        {"mixing": "learn"},
    ],
)
def test_tuning_learns_which_classes_belong_together(settings):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1200, 3))
    y = 4 * (np.sin(2 * x[:, 0]) > x[:, 1]) + rng.integers(4, size=1200)
    flat, model = (
        KernelLogisticRegression(**s).fit(x[:200], y[:200]) for s in ({}, settings)
    )
    covariance = model.mixing_ @ model.mixing_.T
    assert covariance[0, 1:4].mean() > covariance[0, 4:].mean() + 0.15
    losses = [log_loss(y[200:], m.predict_proba(x[200:])) for m in (flat, model)]
    assert losses[1] < losses[0] - 0.03


@pytest.mark.slow
def test_each_mixed_function_can_have_its_own_kernel():
    model = KernelLogisticRegression(mixing=MIXING, per_class=True).fit(X, Y)
    with jax.enable_x64():
        again = klr.fit([FiniteVec(k, X) for k in model.kernel_], Y, mixing=MIXING)
        assert_allclose(
            model.predict_proba(X_NEW), again.predict_proba(X_NEW), atol=1e-5
        )
    assert_array_equal(model.mixing_, MIXING)


@pytest.mark.slow
def test_two_of_twenty_kernels_get_the_weight():
    for seed in range(3):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(500, 20))
        y = rng.logistic(size=500) < 3 * np.sin(2 * x[:, 3]) + 2 * np.tanh(2 * x[:, 11])
        kernel = sum(ColumnKernel(GaussianKernel(), j) for j in range(20))
        weights = KernelLogisticRegression(kernel).fit(x, y).kernel_weights_[[3, 11]]
        assert weights.sum() > 0.9
        assert weights.min() > 0.05


@pytest.mark.slow
def test_many_rows_get_a_rank_unless_it_would_lose_much(monkeypatch):
    monkeypatch.setattr(logistic, "MOST_STORED", 100)
    monkeypatch.setattr(rank, "_RANKS", (8, 64))
    x = np.random.default_rng(0).normal(size=(300, 2))

    def fit(scale, **settings):
        model = KernelLogisticRegression(10.0 * GaussianKernel(scale), **settings)
        return model.fit(x, x.prod(1) > 0)

    low, exact = fit(1.0), fit(1.0, rank=None)
    assert (low.rank_, exact.rank_, fit(0.1).rank_) == (64, None, None)
    assert 0 < low.rank_error_ < 1e-3
    assert_allclose(low.predict_proba(X_NEW), exact.predict_proba(X_NEW), atol=0.01)
    assert len(pickle.dumps(low)) < len(pickle.dumps(exact))
    tuned = KernelLogisticRegression(rank=20).fit(x, x.prod(1) > 0)
    assert tuned.rank_ == 20
    assert tuned.score(X_NEW, X_NEW.prod(1) > 0) > 0.9


def test_a_precomputed_svm_is_libsvms():
    model = SVMClassifier("precomputed", C=3, tune=False, probability=False, tol=1e-8)
    oracle = SVC(kernel="precomputed", C=3, tol=1e-8).fit(K, Y > 1)
    found = model.fit(K, Y > 1).decision_function(K_NEW)
    assert_allclose(found, oracle.decision_function(K_NEW), atol=1e-5)
    assert set(model.support_) == set(oracle.support_)


@pytest.mark.slow
def test_other_estimators_take_a_precomputed_kernel():
    model = KernelLogisticRegression("precomputed").fit(K, Y)
    same = KernelLogisticRegression(GaussianKernel(1.0), hyperprior=None)
    same.set_params(kernel=5 * model.kernel_.amplitude * GaussianKernel(1.0)).fit(X, Y)
    assert_allclose(model.predict_proba(K_NEW), same.predict_proba(X_NEW), atol=1e-5)
    assert cross_val_score(model, K, Y, cv=2).mean() > 0.7

    y = np.sin(X[:, 0])
    expected = KernelRidge(0.4, kernel="precomputed").fit(K, y).predict(K_NEW)
    process = GPRegressor("precomputed", noise=0.4, normalize_y=False, tune=False)
    ridge = NystromRegressor(
        "precomputed", n_centers=40, ridge=0.01, fit_intercept=False
    )
    for regressor in (process, ridge):
        assert_allclose(regressor.fit(K, y).predict(K_NEW), expected, atol=1e-5)
    assert (
        RBFNetRegressor("precomputed").fit(K, y).score(K_NEW, np.sin(X_NEW[:, 0])) > 0.8
    )
    with pytest.raises(ValueError, match="among new rows"):
        process.predict(K_NEW, return_std=True)
