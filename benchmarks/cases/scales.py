"""The criterion's gradient with a scale for each of 200 columns, and with one."""

from functools import partial

import numpy as np
from scoring import side_by_side


def gradient(rows, scale, load):
    import jax

    from jaxrk_plus.kern import GaussianKernel
    from jaxrk_plus.models import klr
    from jaxrk_plus.rkhs import FiniteVec

    x, y, *_ = load("usps")
    x, y = x[:rows, 28:228].astype(np.float32), y[:rows]

    @jax.jit
    @jax.value_and_grad
    def criterion(kernel, x):
        return klr.cv_loss(FiniteVec(kernel, x), y, np.arange(rows) % 5)

    return (
        lambda: jax.device_get(criterion(30.0 * GaussianKernel(scale), x)),
        lambda result: {"loss": float(result[0])},
    )


JOBS = {
    f"{rows:,} rows": {
        "ours": partial(gradient, rows, np.full(200, 8.0)),
        "shared": partial(gradient, rows, 8.0),
    }
    for rows in (500, 3000)
}


def row(results):
    return {
        "warm, s": side_by_side(results, "warm", ".3f"),
        "ratio": f"**{results['ours']['warm'] / results['shared']['warm']:.2f}x**",
        "criterion": side_by_side(results, "loss", ".4f"),
    }
