import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import assert_gradient, gaussian

from jaxrk_plus import linalg
from jaxrk_plus.kern import GaussianKernel, LinearKernel
from jaxrk_plus.rkhs import FiniteVec, gram_operator

pytestmark = pytest.mark.usefixtures("x64")
X = np.random.default_rng(0).normal(size=(30, 2))
K = gaussian(X, X)
A = K + 0.1 * np.eye(30)
B = np.sin(X[:, 0])


class ProductAndDiagonalOnly(linalg.Gram):
    def apply(self, v):
        return K @ v

    def diag(self):
        return jnp.ones(30)


def gram_of(form):
    features = FiniteVec(GaussianKernel(1.0), X)
    if form == "low rank":
        return linalg.pivoted_cholesky(gram_operator(features, "tiled"), 30)
    if form == "offset":
        return linalg.OffsetGram(linalg.StoredGram(jnp.asarray(K - 3)), 3.0)
    return ProductAndDiagonalOnly() if form == "own" else gram_operator(features, form)


@pytest.mark.parametrize("form", ["stored", "tiled", "low rank", "offset", "own"])
def test_every_gram_form_is_the_same_matrix(form):
    gram = gram_of(form)
    assert len(gram) == 30
    assert_allclose(gram @ B, K @ B, atol=1e-10)
    assert_allclose(gram @ X, K @ X, atol=1e-10)
    assert_allclose(gram.diag(), 1)
    assert_allclose(gram.columns(np.array([4, 2])), K[:, [4, 2]], atol=1e-10)
    assert_allclose(gram.dense(), K, atol=1e-10)


def test_large_grams_are_tiled_and_small_ones_stored():
    def form(n):
        features = FiniteVec(LinearKernel(), np.zeros((n, 1)))
        return type(jax.eval_shape(gram_operator, features)).__name__

    assert (form(1000), form(20_000)) == ("StoredGram", "TiledGram")


def test_pivoted_cholesky_is_the_nystrom_approximation_on_greedy_pivots():
    residual = K.copy()
    for _ in range(6):
        column = residual[np.argmax(np.diag(residual))]
        residual = residual - np.outer(column, column) / np.diag(residual).max()
    stored = linalg.StoredGram(jnp.asarray(K))
    assert_allclose(
        linalg.pivoted_cholesky(stored, 6).dense(), K - residual, atol=1e-10
    )
    assert_allclose(linalg.pivoted_cholesky(stored, 6, keep_diagonal=True).diag(), 1)


def test_pivoted_cholesky_survives_a_rank_too_high_with_its_gradient():
    def total(x):
        gram = gram_operator(FiniteVec(LinearKernel(), x), "tiled")
        return jnp.sum((linalg.pivoted_cholesky(gram, 8) @ B) ** 2)

    assert_allclose(total(X), np.sum((X @ X.T @ B) ** 2))
    assert_gradient(total, X)


def test_cholesky_solves_and_gives_the_determinant():
    factor = linalg.cholesky(A)
    assert_allclose(factor.solve(X), np.linalg.solve(A, X))
    assert_allclose(factor.log_det(), np.linalg.slogdet(A)[1])


@pytest.mark.parametrize(
    "matrix",
    [np.array([[1, 2], [2, 1]]), gaussian(*[np.linspace(0, 1, 50)[:, None]] * 2)],
)
def test_cholesky_reports_failure(matrix):
    with pytest.raises(np.linalg.LinAlgError, match="not positive definite"):
        linalg.cholesky(matrix)
    assert not jax.jit(linalg.cholesky)(matrix).ok


def test_rough_whitener_inverts_the_cholesky_factor():
    got = linalg.rough_whitener(jnp.stack([A, 4 * A]))
    wanted = np.linalg.inv(np.linalg.cholesky(A))
    assert_allclose(got, [wanted, wanted / 2], atol=1e-10)


def test_cg_solves_and_a_preconditioner_shortens_it():
    plain = linalg.cg(lambda v: A @ v, B)
    inverse = np.linalg.inv(A + 0.01 * np.eye(30))
    quick = linalg.cg(lambda v: A @ v, B, precondition=lambda r: inverse @ r)
    for solution in (plain, quick):
        assert solution.converged and solution.residual < 1e-7
        assert_allclose(solution.value, np.linalg.solve(A, B), atol=1e-5)
    assert quick.steps < plain.steps / 2


def test_cg_of_zero_is_zero():
    solution = linalg.cg(lambda v: A @ v, 0 * B)
    assert solution.converged and not solution.value.any()


@pytest.mark.parametrize(("matrix", "steps"), [(A, 1), (A - np.eye(30), 100)])
def test_cg_reports_a_cap_or_an_indefinite_matrix_under_jit(matrix, steps):
    def solve(b):
        return linalg.cg(lambda v: matrix @ v, b, max_iter=steps)

    assert not jax.jit(solve)(B).converged
    assert np.isnan(jax.grad(lambda b: solve(b).value @ B)(B)).all()


def test_cg_gradient_matches_finite_differences():
    def total(inputs):
        scale, ridge, b = inputs
        gram = gram_operator(FiniteVec(GaussianKernel(scale), X))
        return jnp.sum(
            linalg.cg(lambda v: gram @ v + ridge * v, b, tol=1e-12).value ** 2
        )

    assert_gradient(total, (1.0, 0.1, B))
