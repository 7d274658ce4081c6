"""The squared MMD of two samples, against a jitted dense version."""

from functools import partial

import numpy as np
from scoring import side_by_side, speedup


def samples(n, d):
    x, y = np.random.default_rng(0).normal(size=(2, n, d)) / np.sqrt(d)
    return x.astype("f"), (1.1 * y).astype("f")


def ours(n, d, load, gradient=False):
    import jax

    from jaxrk_plus.kern import GaussianKernel
    from jaxrk_plus.stats import mmd2

    def value(scale, x, y):
        return mmd2(GaussianKernel(scale), x, y)

    x, y = samples(n, d)
    program = jax.jit(jax.value_and_grad(value, (0, 1, 2))) if gradient else value
    return lambda: jax.tree.leaves(jax.device_get(program(1.0, x, y)))[0], judge


def dense(n, d, load):
    import jax
    import jax.numpy as jnp

    def mean(a, b):
        return jnp.exp(
            a @ b.T - (a * a).sum(1)[:, None] / 2 - (b * b).sum(1) / 2
        ).mean()

    x, y = samples(n, d)
    program = jax.jit(lambda x, y: mean(x, x) + mean(y, y) - 2 * mean(x, y))
    return lambda: jax.device_get(program(x, y)), judge


def judge(value):
    return {"value": float(value)}


JOBS = {
    f"n = 16,384, d = {d}": {f.__name__: partial(f, 16_384, d) for f in (ours, dense)}
    for d in (3, 64)
} | {
    "n = 200,000, d = 3, with gradients": {
        "ours": partial(ours, 200_000, 3, gradient=True)
    }
}


def row(results):
    return {
        "warm, s": side_by_side(results, "warm", ".2f"),
        "speed-up": speedup(results, "warm") if len(results) > 1 else "–",
        "cold, s": side_by_side(results, "cold", ".1f"),
        "MMD²": side_by_side(results, "value", ".5f"),
        "peak MB": side_by_side(results, "megabytes", ".0f"),
    }
