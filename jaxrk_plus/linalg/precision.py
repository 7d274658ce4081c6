"""Arithmetic that gives the right answer on every backend, and at zero."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

# Accelerators multiply float32 at reduced precision unless asked not to.
matmul = partial(jnp.matmul, precision=lax.Precision.HIGHEST)
einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def fence(x: Array) -> Array:
    """Return `x` unchanged, but keep XLA from fusing it with what follows.

    Put it on the result of a sum, or on a value about to be broadcast, whose gradient
    is a sum. On a CPU, jaxlib 0.10 computes wrong float32 values under `vmap` when one
    fusion broadcasts an unbatched array, sums it and goes on to use the sum.
    """
    info = jnp.finfo(x.dtype)
    return lax.reduce_precision(x, info.nexp, info.nmant)


def safe_power(x: Array, exponent: ArrayLike) -> Array:
    """Return `x ** exponent`, but a constant zero where `x` is not positive."""
    return jnp.where(x <= 0, 0, jnp.where(x <= 0, 1, x) ** exponent)


def row_sums(x: Array) -> Array:
    """Sum an (n, c) array into (n, 1); as a product, which is quicker for small c."""
    return fence(matmul(x, np.ones((x.shape[1], 1), x.dtype)))
