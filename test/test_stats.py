import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracles import assert_gradient, assert_transforms, gaussian
from scipy.stats import binom

from jaxrk_plus import stats
from jaxrk_plus.kern import GaussianKernel, LinearKernel, MaternKernel
from jaxrk_plus.rkhs import embed_bags

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(30, 2)), RNG.normal(size=(20, 2)) + 0.5
KERNEL = GaussianKernel(1.0)


def dense_mmd2(x, y):
    return gaussian(x, x).mean() + gaussian(y, y).mean() - 2 * gaussian(x, y).mean()


def dense_hsic(x, y):
    centre = np.eye(len(x)) - 1 / len(x)
    return np.trace(centre @ gaussian(x, x) @ centre @ gaussian(y, y)) / len(x) ** 2


@pytest.mark.parametrize(
    ("other", "biased", "unbiased"),
    [([0, 1], 0, -0.393469), ([0, 1, 2], 0.117933, -0.262313)],
)
def test_small_mmds(other, biased, unbiased):
    assert_allclose(
        stats.mmd2(KERNEL, [0, 1], other, unbiased=False), biased, atol=1e-6
    )
    assert_allclose(
        stats.mmd2(KERNEL, [0, 1], other, unbiased=True), unbiased, atol=1e-6
    )


@pytest.mark.slow
def test_statistics_equal_their_formulas_and_are_differentiable(x64):
    assert_allclose(stats.mmd2(KERNEL, X, Y), dense_mmd2(X, Y))
    assert_allclose(stats.hsic(KERNEL, KERNEL, X[:20], Y), dense_hsic(X[:20], Y))
    witness = gaussian(X, Y).mean(0) - gaussian(Y, Y).mean(0)
    assert_allclose(stats.witness(KERNEL, X, Y)(Y)[0], witness)
    at_x = (gaussian(X, X).sum(1) - 1) / 29 - gaussian(X, Y).mean(1)
    at_y = gaussian(Y, X).mean(1) - (gaussian(Y, Y).sum(1) - 1) / 19
    power = (at_x.mean() - at_y.mean()) / np.sqrt(
        4 * at_x.var() / 30 + 4 * at_y.var() / 20
    )
    assert_allclose(stats.mmd_power(KERNEL, X, Y), power, rtol=1e-5)

    def total(inputs):
        kernel, x = inputs
        mmds = stats.mmd2(kernel, x, Y, unbiased=True) + stats.mmd_power(kernel, x, Y)
        return mmds + stats.hsic(kernel, kernel, x[:20], Y)

    assert_gradient(total, (KERNEL, X))
    assert_transforms(total, (KERNEL, X))


def test_a_tiny_mmd_of_large_samples_survives_float32(rng):
    x, y = rng.normal(size=(2, 6000, 1)).astype("f")
    wide = GaussianKernel(10.0)
    with jax.enable_x64():
        wanted = float(stats.mmd2(wide, x.astype(float), y.astype(float)))
    assert wanted < 1e-5
    assert_allclose(stats.mmd2(wide, x, y), wanted, rtol=0.01)


def test_p_values_approach_those_of_every_arrangement():
    pooled = np.vstack([X[:4], Y[:5]])
    splits = [np.isin(range(9), c) for c in itertools.combinations(range(9), 4)]
    mmds = np.array([dense_mmd2(pooled[s], pooled[~s]) for s in splits])
    result = stats.mmd_test(X[:4], Y[:5], KERNEL, permutations=20_000)
    assert_allclose(result.statistic, mmds[0], rtol=1e-5)
    assert_allclose(result.pvalue, np.mean(mmds >= mmds[0]), atol=0.01)

    hsics = np.array(
        [dense_hsic(X[:5], Y[list(p)]) for p in itertools.permutations(range(5))]
    )
    result = stats.hsic_test(X[:5], Y[:5], KERNEL, KERNEL, permutations=20_000)
    assert_allclose(result.statistic, hsics[0], rtol=1e-4)
    assert_allclose(result.pvalue, np.mean(hsics >= hsics[0]), atol=0.01)


def test_kernels_of_high_rank_are_exact_too(rng):
    x, y = rng.normal(size=(2, 150, 8))
    result = stats.hsic_test(x, y, KERNEL, KERNEL, permutations=99)
    assert_allclose(result.statistic, dense_hsic(x, y), rtol=1e-4)
    wanted = [dense_hsic(x, rng.permutation(y)) for _ in range(99)]
    assert abs(result.null.mean() - np.mean(wanted)) < np.std(wanted) / 2


@pytest.mark.parametrize("kernel", [None, KERNEL])
def test_the_observed_statistic_and_ties_are_counted(kernel):
    apart, zeros = (np.arange(20), np.arange(1000, 1020)), np.zeros((2, 20))
    assert stats.mmd_test(*apart, kernel, permutations=99).pvalue == 0.01
    assert stats.mmd_test(*zeros, kernel, permutations=99).pvalue == 1
    assert stats.hsic_test(apart[0], zeros[0], kernel, permutations=99).pvalue == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "run",
    [
        lambda x, y, key: stats.mmd_test(x[:13], y, permutations=99, key=key),
        lambda x, y, key: stats.hsic_test(x, y, permutations=99, key=key),
        lambda x, y, key: stats.hsic_test(x, y, permutations=99, rank=2, key=key),
    ],
    ids=["mmd", "hsic", "hsic of low rank"],
)
def test_the_level_holds_over_500_null_draws(rng, run):
    pvalues = np.array(
        [run(*rng.standard_t(3, (2, 24, 2)), key).pvalue for key in range(500)]
    )
    for level in (0.05, 0.5):
        low, high = binom.interval(0.998, 500, level)
        assert low <= np.sum(pvalues <= level) <= high


def test_the_default_sees_both_fine_and_coarse_differences(rng):
    corners = rng.integers(0, 3, (2, 300, 2)) * 10.0
    x, y = corners + rng.normal(size=corners.shape) * [[[1.0]], [[0.5]]]
    assert (
        stats.mmd_test(x, y).pvalue
        < 0.01
        < stats.mmd_test(x, y, GaussianKernel(14.0)).pvalue
    )
    assert stats.mmd_test(x, y[:, ::-1] + 3).pvalue < 0.01


def test_units_frames_and_keys_do_not_change_a_test():
    clean = stats.mmd_test(X, Y, permutations=199)
    unit, origin = np.array([1e-30, 1e3]), np.array([0, 1.7e9])
    odd = stats.mmd_test(
        pd.DataFrame(X * unit + origin), (Y * unit + origin).tolist(), permutations=199
    )
    assert odd.pvalue == clean.pvalue
    assert_allclose(
        odd.kernel.length_scale, clean.kernel.length_scale * unit, rtol=1e-6
    )
    assert_allclose(stats.mmd2(clean.kernel, X, Y), clean.statistic, rtol=1e-4)
    first, again, other = (
        stats.mmd_test(X, Y, permutations=199, key=jax.random.key(k)).null
        for k in (1, 1, 2)
    )
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    # A large constant in the kernel would drown the statistic in float32.
    assert (
        stats.mmd_test(X + 4096, Y + 4097, LinearKernel(), permutations=199).pvalue
        == 0.005
    )


def test_labels_and_bags_can_be_tested(rng):
    labels = pd.Series(np.where(X[:, 0] > 0, "high", "low"))
    assert stats.hsic_test(X, labels, permutations=99).pvalue == 0.01
    narrow, wide = (
        embed_bags(KERNEL, s * rng.normal(size=(12, 10, 1))) for s in (1, 3)
    )
    assert stats.mmd_test(narrow, wide, permutations=99).pvalue == 0.01


def test_a_learned_kernel_finds_the_column_that_differs_and_keeps_its_level(rng):
    x, y = rng.normal(size=(2, 300, 20))
    spread = np.where(np.arange(20) == 7, 0.5, 1)
    result = stats.mmd_test(x, y * spread, learn=True, permutations=99)
    assert result.pvalue == 0.01 and result.kernel.length_scale.argmin() == 7
    draws = rng.normal(size=(12, 2, 300, 20))
    pvalues = [
        stats.mmd_test(*pair, learn=True, permutations=99).pvalue for pair in draws
    ]
    assert 0.25 < np.mean(pvalues) < 0.75


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: stats.mmd2(KERNEL, [0, 1], [0], unbiased=True), "Y needs at least 2"),
        (lambda: stats.mmd_test(X, Y[:, 0]), "X has 2 columns, but Y has 1"),
        (lambda: stats.mmd_test(X, Y * np.nan), "Y contains NaN"),
        (lambda: stats.mmd_test(X, Y, permutations=0), "permutations must be"),
        (lambda: stats.mmd_test(X, Y, np.dot), "kernel must be a Kernel"),
        (lambda: stats.mmd_test(pd.DataFrame(X), pd.DataFrame(X)[[1, 0]]), "order"),
        (lambda: stats.hsic_test(X, Y), "30 and 20 rows"),
    ],
)
def test_bad_input_names_its_cause(run, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run()


def test_an_offset_does_not_drown_a_linear_kernel_in_float32():
    x, y, kernel = X[:20, 0], Y[:, 0], LinearKernel()
    assert_allclose(stats.mmd2(kernel, x + 2000, y + 2000), (x - y).mean() ** 2, 1e-4)
    wanted = np.cov(x, x + y, bias=True)[0, 1] ** 2
    assert_allclose(stats.hsic(kernel, kernel, x + 2000, x + y + 2000), wanted, 1e-4)
    summed = 0.5 * kernel + 0.5 * kernel
    assert_allclose(stats.hsic(summed, summed, x + 30, x + y + 30), wanted, 1e-3)


def test_a_missing_length_scale_is_chosen_or_refused():
    result = stats.mmd_test(1000 * X, 1000 * (Y + 1), MaternKernel(), permutations=199)
    assert result.pvalue == 0.005 and isinstance(result.kernel, MaternKernel)
    with pytest.raises(ValueError, match="needs a length scale"):
        stats.mmd_test(X, Y, MaternKernel() + KERNEL)
