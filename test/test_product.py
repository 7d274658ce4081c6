import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import assert_gradient, gaussian
from scipy.spatial.distance import cdist

from jaxrk_plus.kern import GaussianKernel, LaplaceKernel
from jaxrk_plus.linalg import Dense, Segments, product
from jaxrk_plus.rkhs import FiniteVec, inner


def side(kind, n, rng):
    """One side of the product, and the same as a dense matrix."""
    if kind == "identity":
        return None, np.eye(n)
    if kind == "segments":
        element, weights = np.sort(np.arange(n) % 9), rng.normal(size=n)
        matrix = (element == np.arange(9)[:, None]) * weights
        return Segments(element, weights, 9, n // 9, n // 9 + 1), matrix
    weights = rng.normal(size=(n, 1 if kind == "vector" else 3))
    return Dense(weights), weights.T


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(
    "kinds",
    [
        ("identity", "identity"),
        ("identity", "vector"),
        ("dense", "identity"),
        ("vector", "segments"),
        ("segments", "segments"),
        ("segments", "dense"),
    ],
)
def test_tiles_that_do_not_divide_the_rows_equal_the_dense_product(
    x64, rng, kinds, symmetric
):
    x = rng.normal(size=(53, 3))
    y = x if symmetric else rng.normal(size=(37, 3))
    (left, a), (right, b) = side(kinds[0], len(x), rng), side(kinds[1], len(y), rng)
    got = product(
        GaussianKernel(1.0).pairwise, x, None if symmetric else y, left, right, tile=16
    )
    assert_allclose(got, a @ gaussian(x, y) @ b.T, atol=1e-12)


def test_symmetry_halves_the_tiles(rng):
    seen = []

    def counted(a, b):
        jax.debug.callback(lambda _: seen.append(1), a)
        return a @ b.T

    x = jnp.asarray(rng.normal(size=(64, 2)))
    product(counted, x, tile=16).block_until_ready()
    jax.effects_barrier()
    assert len(seen) == 4 * 5 // 2


@pytest.mark.parametrize("symmetric", [False, True])
def test_first_and_second_derivatives_match_finite_differences(x64, rng, symmetric):
    def total(inputs):
        kernel, x, y, weights = inputs
        y = None if symmetric else y
        return jnp.sum(
            product(kernel.pairwise, x, y, right=Dense(weights), tile=16) ** 2
        )

    inputs = 2.0 * GaussianKernel([1.0, 2.0]), *rng.normal(size=(3, 37, 2))
    assert_gradient(total, inputs)
    assert_gradient(lambda inputs: jax.grad(total)(inputs)[0].amplitude, inputs)


def test_gradient_at_100000_rows_needs_little_memory():
    def total(scale, x, weights):
        return inner(FiniteVec(GaussianKernel(scale), x).combine(weights))[0, 0]

    shapes = [jax.ShapeDtypeStruct((100_000, d), jnp.float32) for d in (16, 1)]
    program = jax.jit(jax.value_and_grad(total, (0, 1, 2))).lower(1.0, *shapes)
    assert program.compile().memory_analysis().temp_size_in_bytes < 2**30 / 2


@pytest.mark.parametrize("kernel", [GaussianKernel, LaplaceKernel])
@pytest.mark.parametrize("gap", [0, 5, 30, 1e3, 1e6])
def test_clusters_far_apart_keep_float32_accuracy(rng, kernel, gap):
    x = rng.normal(size=(40, 12)) / 3
    x[20:, 0] += gap
    x[1::2] = x[::2] + np.logspace(-7, -1, 20)[:, None] * rng.normal(size=(20, 12))
    x = (x + 100).astype(np.float32)
    s = cdist(x, x) / 0.7
    profile = np.exp(-s) if kernel is LaplaceKernel else np.exp(-(s**2) / 2)
    assert_allclose(kernel(0.7)(x), profile, atol=2e-4)
    assert np.all(np.diag(kernel(0.7)(x)) == 1)
    slope = jax.grad(lambda scale: kernel(scale)(x).sum())(0.7)
    power = 1 if kernel is LaplaceKernel else 2
    assert_allclose(slope, np.sum(profile * s**power) / 0.7, rtol=1e-3)


def test_a_wild_row_does_not_disturb_its_batch(rng):
    x, z = rng.normal(size=(2, 10, 3)).astype(np.float32)
    z[0] = 1e37
    got = np.asarray(LaplaceKernel(0.01)(z, x)), np.asarray(GaussianKernel(1.0)(z, x))
    assert np.all(got[0][0] == 0)
    assert_allclose(got[1], gaussian(z.astype(float), x), atol=1e-6)
