import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.spatial.distance import cdist
from scipy.special import gamma
from sklearn.gaussian_process import kernels as sk

from jaxrk_plus import kern, tune
from jaxrk_plus.constraints import Positive
from jaxrk_plus.rkhs import FiniteVec

SCALES = np.array([0.7, 1.3, 2.0])


def cauchy(x, y, width):
    return 1 / (1 + jnp.sum((x - y) ** 2) / width**2)


def periodic(x, y):
    sines = np.sin(np.pi * (x[:, None] - y) / SCALES)
    return np.exp(-2 * np.sum(sines**2, 2) / 0.8**2)


def sines(x):
    return jnp.sin(x)


def generalised(x, y):
    height = 1.4 * gamma(1.5) / (2 * np.pi**1.5 * gamma(3 / 1.4) * SCALES.prod())
    return height * np.exp(-cdist(x / SCALES, y / SCALES) ** 1.4)


CASES = {
    "gaussian": (kern.GaussianKernel(1.3), sk.RBF(1.3)),
    "gaussian per column": (kern.GaussianKernel(SCALES), sk.RBF(SCALES)),
    "laplace": (kern.LaplaceKernel(SCALES), sk.Matern(SCALES, nu=0.5)),
    "matern 3/2": (kern.MaternKernel(0.9), sk.Matern(0.9, nu=1.5)),
    "matern 5/2": (kern.MaternKernel(SCALES, 2.5), sk.Matern(SCALES, nu=2.5)),
    "linear": (kern.LinearKernel(), lambda x, y: x @ y.T),
    "linear per column": (
        kern.LinearKernel(length_scale=SCALES, origin=1.0),
        lambda x, y: (x - 1) / SCALES**2 @ (y - 1).T,
    ),
    "polynomial": (kern.PolynomialKernel(3, 4.0), sk.DotProduct(2.0) ** 3),
    "periodic": (kern.PeriodicKernel(SCALES, 0.8), periodic),
    "function": (
        kern.FunctionKernel(cauchy, width=Positive(2.0)),
        sk.RationalQuadratic(2**0.5, 1.0),
    ),
    "generalised gaussian": (kern.GenGaussKernel(SCALES, 1.4), generalised),
    "feature map": (
        kern.FeatureMapKernel(sines, kern.PolynomialKernel(2, 1.0)),
        lambda x, y: (np.sin(x) @ np.sin(y).T + 1) ** 2,
    ),
    "columns": (
        2
        * kern.ColumnKernel(kern.GaussianKernel(SCALES[:2]), range(2))
        * kern.ColumnKernel(kern.LinearKernel(), -1),
        lambda x, y: 2
        * sk.RBF(SCALES[:2])(x[:, :2], y[:, :2])
        * np.outer(x[:, 2], y[:, 2]),
    ),
    "nested": (
        kern.NestedKernel(kern.GaussianKernel(1.0), kern.LaplaceKernel(2.0)),
        lambda x, y: np.exp(-np.sqrt(2 - 2 * sk.RBF(1.0)(x, y)) / 2),
    ),
    "algebra": (
        np.float64(3) * kern.GaussianKernel(2) * kern.LinearKernel()
        + kern.MaternKernel() * 2,
        3 * sk.RBF(2) * sk.DotProduct(0) + 2 * sk.Matern(1.0),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_kernel_equals_its_oracle_and_passes_the_shared_suite(x64, rng, name):
    kernel, oracle = CASES[name]
    x, y = rng.normal(size=(2, 24, 3))
    assert_allclose(pickle.loads(pickle.dumps(kernel))(x, y), oracle(x, y), atol=1e-12)
    kern.check_kernel(kernel)


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (lambda x, y: jnp.exp(x[0] - y[1]), "symmetric"),
        (lambda x, y: jnp.tanh(x @ y - 1), "semidefinite"),
        (lambda x, y: jnp.exp(-jnp.sqrt(jnp.sum((x - y) ** 2))), "gradient"),
    ],
)
def test_the_shared_suite_catches_bad_kernels(function, fault):
    with pytest.raises(AssertionError, match=fault):
        kern.check_kernel(kern.FunctionKernel(function))


def test_points_far_from_the_origin_are_right_or_refused():
    seconds = 1.7e9 + np.arange(3.0)[:, None]
    kernel = kern.GaussianKernel(1.0)
    with jax.enable_x64():
        assert_allclose(kernel(seconds)[0], [1, 0.606531, 0.135335], atol=1e-6)
    for points in (seconds, seconds.astype(int), np.vstack([seconds, [[0]]])):
        for use in (kernel, lambda x: FiniteVec(kernel, x)):
            with pytest.raises(ValueError, match="precision"):
                use(points)
    with pytest.raises(ValueError, match="precision"):
        kernel(jnp.asarray(seconds.astype(np.int32)))
    with pytest.raises(ValueError, match="precision"):
        spread = np.vstack([seconds, [[0]]])
        jax.grad(lambda scale: kern.GaussianKernel(scale)(spread).sum())(1.0)
    single = (1e6 + np.arange(3.0)[:, None]).astype(np.float32)
    assert_allclose(kern.GaussianKernel(0.7)(single)[0, 1], 0.360448, atol=1e-6)
    wanted = np.exp(-2 * np.sin(np.pi / 7) ** 2)
    assert_allclose(kern.PeriodicKernel(7.0)(single)[0, 1], wanted, atol=1e-6)


@pytest.mark.parametrize(
    ("kernel", "curvature"),
    [
        (kern.GaussianKernel(1.0), -1),
        (kern.MaternKernel(1.0, 1.5), -3),
        (kern.MaternKernel(1.0, 2.5), -5 / 3),
    ],
)
@pytest.mark.parametrize("diag", [False, True])
def test_derivatives_at_coincident_points(kernel, curvature, diag):
    def value(x):
        return kernel(jnp.full((1, 1), x), [[0.0]], diag).sum()

    assert jax.grad(value)(0.0) == 0
    assert_allclose(jax.grad(jax.grad(value))(0.0), curvature, rtol=1e-6)


def test_a_density_kernel_is_the_density_of_its_own_samples(x64):
    line = np.linspace(-4, 4, 9)[:, None]
    for kernel, law in [
        (kern.GenGaussKernel(1.5, 0.7), stats.gennorm(0.7, scale=1.5)),
        (kern.GenGaussKernel.gaussian(0.4), stats.norm(scale=0.4)),
        (kern.GenGaussKernel.laplace(2.0), stats.laplace(scale=2.0)),
    ]:
        assert_allclose(kernel([[0]], line)[0], law.pdf(line[:, 0]))
        assert_allclose(kernel.std(), law.std())
        assert (
            stats.kstest(kernel.sample(jax.random.key(0), 4000)[:, 0], law.cdf)[1]
            > 0.01
        )

    kernel = kern.GenGaussKernel([0.5, 1.0], 1.5)
    grid = np.mgrid[-8:8:401j, -8:8:401j].reshape(2, -1).T
    mass = np.asarray(kernel([[0, 0]], grid)[0]) * 0.04**2
    assert_allclose(mass.sum(), 1, rtol=1e-4)
    assert_allclose(kernel.var(), mass @ grid**2, rtol=1e-4)
    assert_allclose(kernel.sample(jax.random.key(0), 40_000).var(0), kernel.var(), 0.03)


def test_a_table_is_looked_up_and_stays_semidefinite_when_tuned(x64, rng):
    factor = rng.normal(size=(4, 2))
    table, (x, y) = factor @ factor.T, rng.integers(0, 4, (2, 12, 2))
    kernel = kern.TableKernel(table, "acgt")
    wanted = [[table[a[0], b[0]] * table[a[1], b[1]] for b in y] for a in x]
    assert_allclose(kernel(x, y), wanted)
    assert kernel.encode(["ga", "tc"]).tolist() == [[2, 0], [3, 1]]
    kern.check_kernel(kernel, np.unique(x, axis=0))
    assert np.isnan(jax.jit(lambda x: kernel(x))(np.array([[-1.0], [4], [0.5]]))).all()

    target = np.array([[1.0, 2], [2, 1]])  # The nearest semidefinite matrix is all 1.5.
    best, _ = tune(
        lambda k: jnp.sum((k([[0], [1]]) - target) ** 2), kern.TableKernel(np.eye(2))
    )
    assert_allclose(best.table, 1.5, atol=0.01)


def test_a_spike_kernel_is_a_threshold_on_distance(rng):
    x = rng.integers(0, 6, (30, 2))
    wanted = np.where(cdist(x, x) <= 3, 2, -1)
    assert_allclose(kern.SpikeKernel(3, 2, -1)(x), wanted)


def test_a_network_is_a_feature_map_with_parameters(x64):
    network = eqx.nn.MLP(3, 2, 4, 1, jnp.tanh, key=jax.random.key(0))
    kernel = kern.FeatureMapKernel(network, kern.GaussianKernel(0.5))
    features = jax.vmap(network)(np.eye(3))
    assert_allclose(kernel(np.eye(3)), sk.RBF(0.5)(features))
    assert len(jax.tree.leaves(kernel)) == 5
    kern.check_kernel(kernel)


def test_precision_is_judged_column_by_column():
    x = np.array([[1e7 + 0.3, 0.0], [2e7, 0.01]])
    wide, narrow = kern.GaussianKernel(1e7), kern.GaussianKernel(0.01)
    kernel = kern.ColumnKernel(wide, 0) * kern.ColumnKernel(narrow, 1)
    assert_allclose(kernel(x)[0, 1], np.exp(-1), rtol=1e-5)
    with pytest.raises(ValueError, match="precision"):
        kern.ColumnKernel(narrow, 0)(x)


def test_lists_frames_and_small_integers_equal_a_clean_array(rng):
    x = rng.integers(0, 256, (5, 2))
    kernel = kern.GaussianKernel(100) + 1e-4 * kern.LinearKernel()
    for held in (x.tolist(), x.astype(np.uint8), pd.DataFrame(x).astype("Int64")):
        assert_allclose(kernel(held), kernel(x.astype(float)), rtol=1e-6)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: kern.GaussianKernel(0), "length_scale must be positive"),
        (lambda: kern.GaussianKernel(np.nan), "length_scale must be finite"),
        (lambda: -1 * kern.GaussianKernel(), "amplitude must be zero or positive"),
        (lambda: [1, 2] * kern.GaussianKernel(), "amplitude must be one number"),
        (lambda: kern.MaternKernel(nu=2), "nu must be"),
        (lambda: kern.PolynomialKernel(2.5), "degree must be"),
        (lambda: kern.PeriodicKernel(-1), "period must be positive"),
        (lambda: kern.PeriodicKernel(None), "period"),
        (lambda: kern.GaussianKernel(SCALES)(np.eye(2)), r"\(3,\).* 2 columns"),
        (lambda: kern.GaussianKernel()(np.eye(2), np.ones((4, 1))), "2 columns.* 1"),
        (lambda: kern.GaussianKernel()(np.ones(2)), r"reshape\(-1, 1\)"),
        (lambda: kern.GaussianKernel()([[np.inf]]), "x contains NaN or infinity"),
        (lambda: kern.LinearKernel()(np.eye(2), [[1, 2]], diag=True), "2 and 1"),
        (lambda: kern.GenGaussKernel(1.0, 2.5), r"shape must be .*\(0, 2]"),
        (lambda: kern.GenGaussKernel.gaussian(1)(np.eye(100)), "out of range"),
        (lambda: kern.GenGaussKernel(None, 2), "length_scale must be given"),
        (lambda: kern.ColumnKernel(kern.LinearKernel(), 7)(np.eye(2)), "column 7.* 2"),
        (lambda: kern.ColumnKernel(kern.LinearKernel(), [True]), "column numbers"),
        (lambda: kern.TableKernel([[1, 2], [2, 1]]), "positive-semidefinite"),
        (lambda: kern.TableKernel(np.eye(2))([[2]]), "0 to 1, not 2"),
        (lambda: kern.TableKernel(np.eye(2), "ab").encode(["ax"]), "'x' is not one"),
        (lambda: kern.TableKernel(np.eye(2), "aa"), "2 distinct"),
        (lambda: kern.FunctionKernel(jnp.multiply)(np.eye(2)), "one number"),
    ],
)
def test_bad_input_names_its_cause(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


def test_jit_may_close_over_a_kernel_of_jax_arrays():
    kernel = kern.GaussianKernel(jnp.ones(2)) + kern.PeriodicKernel(
        jnp.ones(()), jnp.ones(2)
    )
    assert_allclose(jax.jit(lambda x: kernel(x))(np.eye(2)), kernel(np.eye(2)), 1e-6)


def test_a_kernel_prints_as_it_is_written():
    kernel = 2.5 * kern.GaussianKernel([1, 2]) + kern.MaternKernel(nu=2.5)
    assert (
        repr(kernel)
        == "(2.5 * GaussianKernel(length_scale=[1, 2]) + MaternKernel(nu=2.5))"
    )
