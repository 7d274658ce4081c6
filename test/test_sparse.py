"""Sparse rows give what their dense form gives, without ever becoming it."""

import pickle
import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import assert_gradient, gaussian
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

import jaxrk_plus
from jaxrk_plus import KernelLogisticRegression, kern
from jaxrk_plus.estimators import base
from jaxrk_plus.estimators.columns import Columns
from jaxrk_plus.estimators.layout import Flat
from jaxrk_plus.kern import GaussianKernel, LinearKernel, SparseRows
from jaxrk_plus.models import gpr, klr, svm
from jaxrk_plus.rkhs import FiniteVec, gram_operator, inner

RNG = np.random.default_rng(0)
# Rows of no entries to several chunks, and a column that only new rows use.
X, X_NEW = (
    RNG.normal(size=(n, 40)) * (RNG.random((n, 40)) < RNG.random((n, 1)) ** 2)
    for n in (90, 70)
)
X[:, 7] = X[3] = 0
Y = np.argmax(X[:, :30].reshape(-1, 3, 10).sum(2) + 0.1 * RNG.normal(size=(90, 3)), 1)
S, S_NEW, FOLDS = sparse.csr_array(X), sparse.csr_array(X_NEW), np.arange(90) % 3
SCALES, ORIGIN = RNG.uniform(2, 5, 40), RNG.normal(size=40)
AFFINE = 3.0 * kern.PolynomialKernel(1, 0.5, length_scale=SCALES, origin=ORIGIN)


@pytest.mark.parametrize(
    "kernel",
    [
        AFFINE,
        kern.LaplaceKernel(SCALES) * kern.ArcSineKernel(0.3, origin=ORIGIN),
        kern.PeriodicKernel(3.0, 5.0) + kern.ColumnKernel(GaussianKernel(), [9, 7, -1]),
    ],
    ids=["affine", "distances and norms", "written out"],
)
def test_kernels_on_sparse_rows_equal_those_on_dense_ones(kernel, x64):
    assert_allclose(kernel(S), kernel(X), atol=1e-7)
    for x, y in [(S, S_NEW), (X, S_NEW)]:
        assert_allclose(kernel(x, y), kernel(X, X_NEW), atol=1e-7)
    assert_allclose(kernel(S[:70], S_NEW, True), kernel(X[:70], X_NEW, True), atol=1e-7)


def test_many_columns_of_a_wide_table_can_be_picked(x64):
    wide = sparse.random_array((30, 900), density=0.1, rng=0).toarray()
    picked = np.arange(899, 100, -2)
    found = kern.ColumnKernel(GaussianKernel(3.0), picked)(sparse.csr_array(wide))
    assert_allclose(found, gaussian(wide[:, picked], wide[:, picked], 3.0))


def test_products_span_many_steps_and_blocks(x64):
    wide = sparse.random_array((700, 300), density=0.3, rng=0).tocsr()
    rows = np.random.default_rng(0).integers(700, size=900)  # With repeats.
    features = FiniteVec(LinearKernel(), wide)
    expected = (wide[rows] @ wide[:150].T).toarray()
    assert_allclose(features[rows].inner(features[:150]), expected)


def test_any_format_and_dtype_is_read_and_left_alone():
    counts = sparse.coo_matrix(([200, 200, 0], ([0, 0, 1], [1, 1, 0])), dtype=np.uint8)
    assert_array_equal(LinearKernel()(counts), [[160000, 0], [0, 0]])
    assert counts.nnz == 3
    for form in (sparse.csc_matrix, sparse.lil_array, sparse.dok_array):
        assert_allclose(SparseRows.of(form(X)).to_scipy().toarray(), X)
    with pytest.raises(ValueError, match="NaN"):
        LinearKernel()(sparse.csr_array([[np.nan, 1.0]]))
    with pytest.raises(ValueError, match="40 columns, but got 39"):
        LinearKernel()(S, S[:, 1:])


def test_rows_that_cannot_be_told_apart_give_no_number():
    far = sparse.csr_array(1e6 + np.array([[0.0], [1.0]], np.float32))
    assert_array_equal(GaussianKernel(1.0)(far), [[1, np.nan], [np.nan, 1]])


def test_vectors_on_two_sparse_matrices_add(x64):
    u, v = (FiniteVec(GaussianKernel(3.0), rows).mean() for rows in (S, S_NEW))
    means = [gaussian(a, b, 3).mean() for a, b in [(X, X), (X, X_NEW), (X_NEW, X_NEW)]]
    assert_allclose(inner(u - v)[0, 0], np.dot(means, [1, -2, 1]))


def test_the_linear_operator_is_the_dense_one_through_any_reduction(x64, rng):
    dense, own = (FiniteVec(AFFINE, rows)[5:].centered() for rows in (X, S))
    v, gram = rng.normal(size=(85, 3)), gram_operator(own)
    assert_allclose(gram @ v, dense.inner() @ v)
    assert_allclose(gram.diag(), dense.diag_inner())


def test_sparse_logistic_regression_is_scikit_learns(x64):
    model = klr.fit(FiniteVec(2.0 * LinearKernel(), S), Y, bias_variance=0.0, tol=1e-9)
    oracle = LogisticRegression(C=2, fit_intercept=False, tol=1e-12, solver="newton-cg")
    expected = oracle.fit(S, Y).predict_proba(S_NEW)
    for queries in (S_NEW, X_NEW):
        assert_allclose(model.predict_proba(queries), expected, atol=1e-7)


@pytest.mark.slow
def test_the_linear_criterion_equals_the_dense_one_and_has_its_gradient(x64):
    def criterion(params, rows=S):
        kernel = params[0] * LinearKernel(length_scale=params[1], origin=ORIGIN)
        options = {"bias_variance": params[2], "tol": 1e-10, "solver": "cg"}
        return klr.cv_loss(FiniteVec(kernel, rows), Y, FOLDS, **options)

    params = 3.0, SCALES, np.array([1.0, 2.0, 4.0])
    assert_allclose(criterion(params), criterion(params, X))
    assert_gradient(criterion, params, step=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_other_models_have_gradients_on_sparse_rows(x64):
    def loss(scales):
        features = FiniteVec(GaussianKernel(scales), S)
        scores = svm.fit(features, Y == 0, tol=1e-10)(S_NEW)
        return gpr.log_evidence(features, Y, noise=0.3) + scores.sum()

    assert_gradient(loss, SCALES)


def test_a_linear_fit_holds_nothing_like_rows_by_rows_or_rows_by_columns():
    n, rng = 20_000, np.random.default_rng(0)
    at = np.arange(5 * n) // 5, rng.integers(10**6, size=5 * n)
    rows = SparseRows.of(sparse.coo_array((np.ones(5 * n, "f"), at), (n, 10**6)))

    def criterion(amplitude, rows):
        features = FiniteVec(amplitude * LinearKernel(), rows)
        return klr.cv_loss(features, np.arange(n) % 3, np.arange(n) % 2, solver="cg")

    program = jax.jit(jax.grad(criterion)).lower(1.0, rows).compile()
    assert program.memory_analysis().temp_size_in_bytes < n * n * 4 / 10


@pytest.mark.parametrize("seed", range(5))
def test_sparse_tables_are_measured_and_ordered_like_dense_ones(seed):
    rng = np.random.default_rng(seed)
    x = rng.integers(-2, 3, (200, 12)) * (
        rng.random((200, 12)) < np.linspace(0, 0.4, 12)
    )
    x = x * 10.0 ** rng.integers(-150, 150, 12)
    x[:, 5], weights = 1.7e9 + rng.integers(3, size=200), rng.uniform(1, 3, 200)
    ranks = np.unique(x, axis=0, return_inverse=True)[1].ravel()
    assert_array_equal(Flat().keys(sparse.csr_array(x))[:, 0], ranks)
    both = (Columns.of(form(x), weights) for form in (np.array, sparse.csr_array))
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-9), *both)


@pytest.mark.slow
@pytest.mark.parametrize("per_class", [False, True])
def test_the_tuned_linear_classifier_is_the_same_on_sparse_rows(per_class):
    x, x_new = X.copy(), X_NEW.copy()
    x[:, 0], x_new[:, 0] = x[:, 0] + 1.7e9, x_new[:, 0] + 1.7e9
    dense, own = (
        KernelLogisticRegression(LinearKernel(), per_class=per_class).fit(form(x), Y)
        for form in (np.array, sparse.csr_matrix)
    )
    restored = pickle.loads(pickle.dumps(own))
    for model, form in [
        (restored, sparse.coo_array),
        (own, np.array),
        (dense, sparse.csr_array),
    ]:
        assert_allclose(
            model.predict_proba(form(x_new)), dense.predict_proba(x_new), atol=1e-5
        )
    if per_class:
        with jax.enable_x64():
            again = klr.fit([FiniteVec(k, x) for k in own.kernel_], Y).predict_proba(
                x_new
            )
        assert_allclose(own.predict_proba(x_new), again, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["SVMClassifier", "GPClassifier", "GPRegressor", "NystromClassifier"]
)
def test_estimators_give_the_same_in_sparse_tiles(name, monkeypatch):
    monkeypatch.setattr(base, "is_better_dense", lambda points: False)
    dense, own = (getattr(jaxrk_plus, name)().fit(x, Y) for x in (X, S))
    method = "predict" if name == "GPRegressor" else "predict_proba"
    assert own._predictor.sparse
    assert_allclose(
        getattr(own, method)(S_NEW), getattr(dense, method)(X_NEW), atol=2e-3
    )


def documents(n, width):
    """Rows of length one, each with words from its class's own fifty and from all."""
    rng, y = np.random.default_rng(0), np.arange(n) % 2
    words = np.hstack(
        [
            rng.integers(50, size=(n, 8)) + 50 * y[:, None],
            rng.integers(width, size=(n, 8)),
        ]
    )
    at = np.arange(words.size) // 16, words.ravel()
    return normalize(sparse.csr_array((np.ones(words.size), at), (n, width))), y


@pytest.mark.slow
@pytest.mark.parametrize("name", ["KernelLogisticRegression", "RBFNetClassifier"])
def test_a_table_too_wide_to_write_out_is_learned(name):
    x, y = documents(600, 400_000)
    tracemalloc.start()
    model = getattr(jaxrk_plus, name)().fit(x[:400], y[:400])
    accuracy, peak = model.score(x[400:], y[400:]), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert accuracy > 0.95
    assert peak < 400 * 400_000 * 8 / 3


def test_normalised_documents_keep_their_common_unit():
    x, _ = documents(100, 2000)
    for form in (x, x.toarray()):
        assert_allclose(Columns.of(7 * form, None).lengths(0.0), 7)
    assert (
        np.ptp(
            Columns.of(
                sparse.csr_array(x.toarray() * np.arange(1, 101)[:, None]), None
            ).lengths(0.0)
        )
        > 1
    )


@pytest.mark.parametrize("numbers", [lambda t: 1.7e9 + 86400 * t, lambda t: 1e-6 * t])
def test_indicators_beside_a_column_in_odd_units_are_no_documents(numbers, rng):
    x = np.column_stack(
        [np.eye(300)[rng.integers(300, size=250)], numbers(rng.random(250))]
    )
    assert_allclose(Columns.of(x, None).lengths(0.0)[-1], x[:, -1].std(), 1e-6)


@pytest.mark.slow
def test_a_sparse_frame_is_a_sparse_matrix():
    frame = pd.DataFrame(X).astype(pd.SparseDtype(float, 0))
    model = KernelLogisticRegression(LinearKernel(), tune=False)
    found = model.fit(frame, Y).predict_proba(frame)
    assert_allclose(found, model.fit(S, Y).predict_proba(S))
