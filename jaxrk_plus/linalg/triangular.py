"""Inverting a factorised matrix, with half the work that two solves would take."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrk_plus.linalg.precision import matmul

_BLOCK = 256
_MOST_BLOCKS = 6  # More would cost more in copies and compiling than they save.


def inverse_from_factor(factor: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Return the inverse of factor·factorᵀ, growing it from its last corner."""
    n = len(factor)
    size = -(-n // min(-(-n // _BLOCK), _MOST_BLOCKS))
    inverse = jnp.zeros((0, 0), factor.dtype)
    for start in reversed(range(0, n, size)):
        panel = factor[start:, start : start + size]
        corner, below = panel[:size], panel[size:]
        eye = jnp.eye(len(corner), dtype=factor.dtype)
        whitener = jax.scipy.linalg.solve_triangular(corner, eye, lower=True)
        multiples = matmul(below, whitener)
        border = -matmul(inverse, multiples)
        first = matmul(whitener.T, whitener) - matmul(multiples.T, border)
        inverse = jnp.block([[first, border.T], [border, inverse]])
    return inverse
