import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import assert_gradient, assert_transforms, gaussian
from scipy.stats import norm
from sklearn.decomposition import KernelPCA
from sklearn.kernel_ridge import KernelRidge

from jaxrk_plus import linalg, rkhs, tune
from jaxrk_plus.constraints import Positive
from jaxrk_plus.kern import GaussianKernel, GenGaussKernel, LinearKernel, TableKernel
from jaxrk_plus.models import conditional
from jaxrk_plus.rkhs import Cdo, Cmo, CovOp, CrossCovOp, FiniteOp, FiniteVec, inner

pytestmark = pytest.mark.usefixtures("x64")
RNG = np.random.default_rng(0)
N = 40
X, Y, Z = RNG.normal(size=(3, N, 3))
M, EYE = RNG.normal(size=(N, N)), np.eye(3)
KERNEL = GaussianKernel(1.5)
GRAM = gaussian(X, X, 1.5)


def linear(points):
    return FiniteVec(LinearKernel(), points)


def matrix(op):
    """With a linear kernel, an operator is a matrix."""
    return op(EYE)(EYE).T


def test_the_algebra_is_that_of_matrices():
    a, b = FiniteOp(linear(X), linear(Y), M), FiniteOp(linear(Y), linear(Z))
    first, second = Y.T @ M @ X, Z.T @ Y
    assert_allclose(a.matr, M)
    assert_allclose((a @ linear(Z[:5]))(EYE), Z[:5] @ first.T)
    assert_allclose(matrix(b @ a), second @ first)
    assert_allclose(matrix(a.T - np.float64(2) * b), first.T - 2 * second)
    assert_allclose(inner(a, b), np.sum(first * second))
    normalised = FiniteOp(linear(X), linear(Y), M, normalize=True)
    weights = (M @ X @ second).T
    assert_allclose((normalised @ b)(EYE).weights(), weights / weights.sum(1)[:, None])


@pytest.mark.parametrize("rank", [None, 5])  # A linear kernel has rank 3.
def test_solves_are_those_of_matrices(rank):
    cov, cross = X.T @ X / N, Y.T @ X / N
    resolvent = np.linalg.inv(cov + 0.3 * EYE)
    inverse, mean = resolvent @ resolvent @ cov, cross @ resolvent
    x, y, z = map(linear, (X, Y, Z))
    assert_allclose(matrix(CrossCovOp(x, y)), cross)
    assert_allclose(matrix(CovOp(x).inverse(0.3, rank=rank)), inverse)
    assert_allclose(CovOp(x).resolvent(z, 0.3, rank=rank)(EYE), Z @ resolvent)
    assert_allclose(matrix(Cmo(x, y, 0.3, rank=rank)), mean)
    for build, embedded, wanted in [
        (rkhs.koopman, False, mean.T),
        (rkhs.koopman, True, cross.T @ inverse),
        (rkhs.perron_frobenius, False, inverse @ cross),
        (rkhs.perron_frobenius, True, mean),
    ]:
        assert_allclose(matrix(build(x, y, 0.3, rank=rank, embedded=embedded)), wanted)
    on_reference = np.linalg.inv(Z.T @ Z / N + EYE / N)
    density = on_reference @ on_reference @ (Z.T @ Z / N) @ mean
    assert_allclose(matrix(Cdo(x, y, z, 0.3, rank=rank)), density)


@pytest.mark.parametrize("regul", [None, 0.01, RNG.uniform(0.01, 0.1, N)])
def test_the_conditional_mean_is_kernel_ridge_regression(regul):
    weights = np.ones(N) if regul is None else 1 / (N * regul * np.ones(N))
    oracle = KernelRidge(alpha=1, kernel="rbf", gamma=1 / 4.5).fit(X, Y, weights)
    for rank in (None, N):
        cmo = Cmo(FiniteVec(KERNEL, X), FiniteVec(KERNEL, Y), regul, rank=rank)
        assert_allclose(cmo(Z).expect(Y), oracle.predict(Z), atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize(("n", "rank", "dtype"), [(1500, None, "d"), (60_000, 48, "f")])
def test_the_conditional_density_approaches_the_true_one(rng, n, rank, dtype):
    x, noise = rng.normal(size=(2, n, 1)).astype(dtype)
    grid = np.linspace(-5, 5, 200, dtype=dtype)[:, None]
    outputs = GenGaussKernel.gaussian(0.5)
    vectors = FiniteVec(GaussianKernel(1.0), x), FiniteVec(
        outputs, 0.8 * x + 0.6 * noise
    )
    cdo = Cdo(
        *vectors, FiniteVec(outputs, grid), 1e-3 * 1500 / n, ref_regul=1e-4, rank=rank
    )
    densities, wanted = cdo(np.array([[-1], [0.5]], dtype)), norm.pdf(
        grid.T, [[-0.8], [0.4]], 0.6
    )
    sampling_error = 0.1 if rank is None else 0.02  # The peak is 0.66.
    assert_allclose(densities(grid) / 10, wanted, atol=sampling_error)
    assert_allclose(densities.dens_proj()(grid), wanted, atol=2 * sampling_error)


def test_the_centred_cross_covariance_has_the_hsic_as_its_norm():
    centre = np.eye(N) - 1 / N
    op = CrossCovOp(FiniteVec(KERNEL, X).centered(), linear(Y).centered())
    assert_allclose(inner(op), np.trace(centre @ GRAM @ centre @ Y @ Y.T) / N**2)


def test_repeated_points_do_not_change_the_spectrum():
    for points in ([[0], [1]], [[0], [0], [1], [1]]):
        features, spare = FiniteVec(GaussianKernel(1.0), points), [0] * (
            len(points) - 2
        )
        values, functions = CovOp(features).eigh()
        assert_allclose(values, [0.803265, 0.196735, *spare], atol=1e-6)
        assert_allclose(inner(functions), np.diag([1, 1, *spare]), atol=1e-9)
    assert_allclose(
        CovOp(features.centered()).eigh().values, [0.196735, 0, 0, 0], atol=1e-6
    )


@pytest.mark.parametrize(
    "n", [N, 400]
)  # Few of many eigenpairs are found by iterating.
def test_kernel_pca_equals_scikit_learns_and_is_differentiable(rng, n):
    x = np.repeat(rng.normal(size=(n // 2, 3)), 2, 0)

    def scores(kernel):
        features = FiniteVec(kernel, x)
        values, axes = CovOp(features.centered()).eigh(3)
        return values, inner(features.embed(Z) - features.mean(), axes)

    oracle = KernelPCA(3, kernel="rbf", gamma=1 / 4.5, eigen_solver="dense").fit(x)
    values, found = scores(KERNEL)
    assert_allclose(values, oracle.eigenvalues_ / n)
    assert_allclose(found, oracle.transform(Z), atol=1e-8)
    assert_gradient(lambda k: sum(jnp.sin(s).sum() for s in scores(k)), KERNEL)


def test_a_low_rank_gram_has_eigenpairs_and_solves():
    full = linalg.pivoted_cholesky(linalg.StoredGram(jnp.asarray(GRAM)), N)
    assert_allclose(linalg.leading_eigh(full, 4)[0], np.linalg.eigvalsh(GRAM)[:-5:-1])
    assert_allclose(
        full.solve(Y, 0.1), np.linalg.solve(GRAM + 0.1 * np.eye(N), Y), 1e-6
    )


def test_transfer_operators_recover_known_dynamics(rng):
    turn = np.array([[0.6, -0.6, 0], [0.6, 0.6, 0], [0, 0, -0.3]])
    op = rkhs.koopman(linear(X), linear(X @ turn.T), 1e-10)
    values, functions = op.eig(3)
    assert_allclose(values, [0.6 + 0.6j, 0.6 - 0.6j, -0.3], atol=1e-6)
    assert_allclose(functions(Z @ turn.T), values[:, None] * functions(Z), atol=1e-6)

    chain = np.cumsum(rng.choice(3, 201, p=[0.7, 0.2, 0.1])) % 3
    counts = np.histogram2d(chain[:-1], chain[1:], 3)[0]
    wanted = np.linalg.eigvals(counts / counts.sum(1)[:, None])
    states = FiniteVec(TableKernel(EYE), chain[:, None])
    found = rkhs.perron_frobenius(states[:-1], states[1:], 1e-9, rank=3).eig().values
    assert_allclose(np.sort_complex(found), np.sort_complex(wanted), atol=1e-6)


@pytest.mark.parametrize("build", [rkhs.koopman, rkhs.perron_frobenius])
def test_an_autoregression_has_hermite_eigenfunctions(rng, build):
    x, noise = rng.normal(size=(2, 500, 1))
    states = FiniteVec(GaussianKernel(2.0), x)
    values, functions = build(states, states.embed(0.8 * x + 0.6 * noise), 1e-5).eig(3)
    assert_allclose(values, [1, 0.8, 0.64], atol=0.15)
    line = np.linspace(-2, 2, 50)
    for found, wanted in zip(
        functions(line[:, None]).real[1:], [line, line**2 - 1], strict=True
    ):
        assert abs(np.corrcoef(found, wanted)[0, 1]) > 0.9


@pytest.mark.parametrize("rank", [None, N])
@pytest.mark.parametrize("folds", [None, np.arange(N) % 4])
def test_held_out_criteria_equal_refitting(folds, rank):
    outputs, cross, reference = (
        gaussian(a, b, 1.5) for a, b in [(Y, Y), (Z, Y), (Z, Z)]
    )
    inverse = np.linalg.inv(reference + N * 0.05 * np.eye(N))
    labels, mean_errors, density_errors = (
        np.arange(N) if folds is None else folds,
        [],
        [],
    )
    for i in range(N):
        kept, weights = labels != labels[i], np.zeros(N)
        ridge = 0.01 * (N if folds is None else kept.sum()) * np.eye(kept.sum())
        weights[kept] = np.linalg.solve(GRAM[kept][:, kept] + ridge, GRAM[kept, i])
        gap, density = weights - np.eye(N)[i], N * inverse @ inverse @ cross @ weights
        mean_errors.append(gap @ outputs @ gap)
        density_errors.append(
            np.mean((reference @ density) ** 2) - 2 * density @ cross[:, i]
        )
    x, y, z = (FiniteVec(KERNEL, points) for points in (X, Y, Z))
    options = {"regul": 0.01, "folds": folds, "rank": rank}
    assert_allclose(conditional.cmo_loss(x, y, **options), np.mean(mean_errors))
    assert_allclose(
        conditional.cdo_loss(x, y, z, ref_regul=0.05, **options),
        np.mean(density_errors),
    )


@pytest.mark.slow
@pytest.mark.parametrize("rank", [None, 6])
def test_operators_survive_jit_vmap_and_grad(rank):
    def total(inputs):
        kernel, points, regul = inputs
        x, y = FiniteVec(kernel, points), FiniteVec(kernel, Y[:12])
        values, functions = rkhs.koopman(x, y, regul, rank=rank).eig(2)
        cdo = Cdo(x, y, x, regul, rank=rank)
        criterion = conditional.cmo_loss(x, y, regul, rank=rank)
        return abs(values).sum() + functions(Z).real.sum() + inner(cdo) + criterion

    assert_gradient(total, (KERNEL, X[:12], 0.05))
    assert_transforms(total, (KERNEL, X[:12], 0.05))


def test_tuning_finds_a_good_conditional_mean(rng):
    x = rng.uniform(0, 6, (80, 1))
    y = np.sin(3 * x) + 0.1 * rng.normal(size=x.shape)

    def loss(params):
        return conditional.cmo_loss(FiniteVec(params[0], x), linear(y), params[1])

    best, history = tune(loss, (GaussianKernel(1.0), Positive(0.1)))
    assert history.losses[0] > 0.3 and min(history.losses) < 0.015
    assert 0.4 < best[0].length_scale < 1.1


def test_the_regulariser_schedule_falls_with_the_scarcer_sample():
    assert rkhs.regul_schedule(10**4, 10**4, 0.25, 0.25, 0.5) == pytest.approx(10**-0.5)
    assert rkhs.regul_schedule(10, 10**8, 0.25, 0.25, 0.5) == pytest.approx(10**-0.25)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: Cmo(x, x[:3]), "lengths 40 and 3"),
        (lambda x: Cmo(x, X), "outp_feat must be an RKHS vector"),
        (lambda x: Cmo(x, x, -1.0), "regul must be one positive"),
        (lambda x: Cmo(x, x, rank=0), "rank must be"),
        (lambda x: Cmo(linear(X), x, 1e-30), "regul is too small"),
        (lambda x: Cmo(*[linear(np.ones((500_000, 1)))] * 2), "GB of memory.* rank"),
        (lambda x: Cmo(x, x, normalize=True).T, "not linear"),
        (lambda x: Cmo(x, x, normalize=True)([[1e4, 0, 0]]), "far from all samples"),
        (lambda x: FiniteOp(x, x[:3]), r"\(3, 40\).* \(40, 40\)"),
        (lambda x: FiniteOp(x, x[:3], M[:, :3]), r"\(3, 40\).* \(40, 3\)"),
        (lambda x: CovOp(x) @ linear(X), "different spaces"),
        (lambda x: CovOp(x) @ X, "Call it"),
        (lambda x: CovOp(x).eigh(41), "only 40"),
        (lambda x: CrossCovOp(x, linear(Y)).eig(), "different spaces"),
        (lambda x: rkhs.koopman(x, linear(Y)), "different spaces"),
    ],
)
def test_bad_input_names_its_cause(build, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        build(FiniteVec(KERNEL, X))


def test_a_failed_solve_is_nan_under_jit():
    assert np.isnan(jax.jit(conditional.cmo_loss)(linear(X), linear(Y), 1e-30))


def test_float32_is_right_or_refused_where_digits_cancel(rng):
    x = (0.01 * rng.normal(size=(400, 3))).astype("f")
    values = CovOp(FiniteVec(GaussianKernel(1.0), x).centered()).eigh(3).values
    assert_allclose(values, np.linalg.eigvalsh(np.cov(x.T, bias=True))[::-1], rtol=0.01)
    wide = FiniteVec(GaussianKernel(0.03), x)
    for solve in (
        lambda: Cmo(wide, wide, 1e-7),
        lambda: CovOp(wide).resolvent(wide.mean(), 1e-6),
        lambda: CovOp(wide).resolvent(wide.mean(), 1e-4, rank=50),
    ):
        with pytest.raises(np.linalg.LinAlgError, match="too small for float32"):
            solve()
