"""How often the default tests reject at 5%, beside hyppo's, on the same draws."""

import warnings
from functools import cache, partial

import numpy as np

DRAWS = 500


def shifted(rng, d, n, mean=0.0, spread=1.0):
    x, y = rng.normal(size=(2, n, d))
    y[:, 0] = mean + spread * y[:, 0]
    return x, y


def blobs(rng):
    x, y = rng.normal(size=(2, 200, 2))
    corners = 10 * rng.integers(0, 3, (2, 200, 2))
    return x + corners[0], 0.6 * y + corners[1]


def mixed_units(rng):
    return [sample * [1, 1000] for sample in shifted(rng, 2, 100, mean=0.5)]


def dependent(rng, function, d=1):
    x, noise = rng.normal(size=(2, 100, d))
    return x, function(x, noise)


MMD = {
    "no difference": partial(shifted, d=5, n=100),
    "mean 0.5 in 1 of 5 columns": partial(shifted, d=5, n=100, mean=0.5),
    "deviation 1.5, 1 column": partial(shifted, d=1, n=100, spread=1.5),
    "deviation 2 in 1 of 20 columns": partial(shifted, d=20, n=100, spread=2.0),
    "nine blobs, narrower": blobs,
    "mean 0.5 beside a column in large units": mixed_units,
}
HSIC = {
    "independent": partial(dependent, function=lambda x, e: e),
    "linear": partial(dependent, function=lambda x, e: 0.3 * x + e),
    "linear, 10 columns": partial(dependent, function=lambda x, e: 0.2 * x + e, d=10),
    "quadratic": partial(dependent, function=lambda x, e: 0.3 * x**2 + e),
    "sin 5x": partial(dependent, function=lambda x, e: np.sin(5 * x) + 0.7 * e),
}


def rejections(test, draw):
    @cache  # Only the rate is reported, so there is no need to run it twice.
    def rate():
        rngs = map(np.random.default_rng, range(DRAWS))
        return np.mean(
            [test(*draw(rng), seed) <= 0.05 for seed, rng in enumerate(rngs)]
        )

    return rate, lambda share: {"rate": share}


def ours(name, draw, load):
    from jaxrk_plus import stats

    test = getattr(stats, name)
    return rejections(
        lambda x, y, seed: test(x, y, permutations=199, key=seed + DRAWS).pvalue, draw
    )


def hyppo(name, draw, load):
    from hyppo.independence import Hsic
    from hyppo.ksample import MMD

    warnings.simplefilter("ignore")
    test = MMD if name == "mmd_test" else Hsic
    return rejections(lambda x, y, seed: test().test(x, y)[1], draw)


JOBS = {
    f"`{name}`: {label}": {f.__name__: partial(f, name, draw) for f in (ours, hyppo)}
    for name, draws in (("mmd_test", MMD), ("hsic_test", HSIC))
    for label, draw in draws.items()
}


def row(results):
    return {name: f"{figures['rate']:.3f}" for name, figures in results.items()}
