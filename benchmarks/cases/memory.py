"""The value and gradient of a quadratic form in a Gram matrix of 100,000 points."""

from functools import partial

import numpy as np


def ours(d, load):
    import jax

    from jaxrk_plus.kern import GaussianKernel
    from jaxrk_plus.rkhs import FiniteVec, inner

    rng = np.random.default_rng(0)
    x = (rng.normal(size=(100_000, d)) / np.sqrt(d)).astype("f")
    v = rng.normal(size=(100_000, 1)).astype("f")

    def form(scale, x, v):
        return inner(FiniteVec(GaussianKernel(scale), x).combine(v))[0, 0]

    program = jax.jit(jax.value_and_grad(form, (0, 1, 2)))
    return lambda: jax.device_get(program(1.0, x, v)), lambda _: {}


JOBS = {"d = 16": {"ours": partial(ours, 16)}}


def row(results):
    figures = results["ours"]
    return {
        "warm, s": f"{figures['warm']:.1f}",
        "cold, s": f"{figures['cold']:.1f}",
        "peak MB": f"**{figures['megabytes']:.0f}**",
    }
