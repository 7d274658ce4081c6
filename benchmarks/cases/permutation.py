"""Permutation tests on 1,000 rows a side, with 200 permutations."""

from functools import partial

import numpy as np
from scipy.spatial.distance import pdist
from scoring import side_by_side

PERMUTATIONS = 200


def samples(d):
    x, y = np.random.default_rng(0).normal(size=(2, 1000, d))
    return x, y + 0.07 * x + 0.04


def ours(name, d, kernels, load):
    from jaxrk_plus import stats
    from jaxrk_plus.kern import GaussianKernel

    test, (x, y) = getattr(stats, name), samples(d)
    given = (
        [GaussianKernel(d**0.5)] * (2 if name == "hsic_test" else 1) * (kernels == 1)
    )
    return lambda: test(x, y, *given, permutations=PERMUTATIONS).pvalue, judge


def hyppo(name, d, kernels, load):
    from hyppo.independence import Hsic
    from hyppo.ksample import MMD

    test, (x, y) = MMD() if name == "mmd_test" else Hsic(), samples(d)
    return lambda: test.test(x, y, PERMUTATIONS, workers=2, auto=False)[1], judge


def numpy(name, d, kernels, load):
    """One Gram matrix for each width, in float32, with the permutations batched."""
    x, y = samples(d)

    def widths(z):
        if kernels == 1:
            return [d**0.5]
        near, typical = np.quantile(pdist(z[:: len(z) // 250]), [0.05, 0.5])
        return np.geomspace(near / 2, typical, kernels).tolist()

    def grams(z):
        z = z.astype("f")
        halves = (z * z).sum(1) / 2
        exponent = z @ z.T - halves[:, None] - halves
        return (np.exp(exponent / width**2) for width in widths(z))

    def pvalue(statistics):
        scores = (statistics - statistics.mean(0)) / statistics.std(0)
        return np.mean(scores.max(1) >= scores[0].max())

    def mmd_test():
        signs = np.tile(np.repeat([1, -1], 1000).astype("f"), (PERMUTATIONS + 1, 1))
        signs[1:] = np.random.default_rng(0).permuted(signs[1:], axis=1)
        each = [np.sum(signs @ gram * signs, 1) for gram in grams(np.vstack([x, y]))]
        return pvalue(np.transpose(each))

    def hsic_test():
        first, second = np.array([*grams(x)]), np.array([*grams(y)])
        first -= first.mean(1, keepdims=True)
        first = (first - first.mean(2, keepdims=True)).reshape(kernels, -1)
        rng = np.random.default_rng(0)
        orders = [
            np.arange(1000),
            *(rng.permutation(1000) for _ in range(PERMUTATIONS)),
        ]
        permuted = (second.take(p, 1).take(p, 2).reshape(kernels, -1) for p in orders)
        return pvalue(np.array([(first @ gram.T).ravel() for gram in permuted]))

    return mmd_test if name == "mmd_test" else hsic_test, judge


def judge(pvalue):
    return {"pvalue": float(pvalue)}


def job(name, d, kernels):
    contenders = [ours, numpy] + [hyppo] * (kernels == 1 and d == 10)
    label = f"`{name}`, d = {d}, {'one kernel' if kernels == 1 else 'default'}"
    return label, {f.__name__: partial(f, name, d, kernels) for f in contenders}


JOBS = dict(
    [
        job("mmd_test", 10, 1),
        job("mmd_test", 10, 4),
        job("hsic_test", 10, 1),
        job("hsic_test", 10, 3),
        job("hsic_test", 1, 3),
    ]
)


def row(results):
    def lead(name):
        if name not in results:
            return "–"
        return f"**{results[name]['warm'] / results['ours']['warm']:,.1f}x**"

    return {
        "warm, s": side_by_side(results, "warm", ".3f"),
        "over NumPy": lead("numpy"),
        "over hyppo": lead("hyppo"),
        "cold, s": side_by_side(results, "cold", ".2f"),
        "p-value": side_by_side(results, "pvalue", ".3f"),
        "peak MB": side_by_side(results, "megabytes", ".0f"),
    }
