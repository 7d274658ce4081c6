"""Symmetric results in about half the work, by blocks: XLA has no routines for them."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxrk_plus.linalg.precision import matmul

_BLOCK = 256
_MOST_PANELS = 8
_MOST_BLOCKS = 6  # More would cost more in copies and compiling than they save.


def lower_blocks(rows: Float[Array, "m k"]) -> list[list[Array]]:
    """Return the blocks of rows·rowsᵀ on and below the diagonal, row by row."""
    count = min(max(len(rows) // (_BLOCK - 32), 1), _MOST_PANELS)
    panels = jnp.array_split(rows, count)
    return [[matmul(a, b.T) for b in panels[: i + 1]] for i, a in enumerate(panels)]


def symmetric_from_blocks(blocks: list[list[Array]]) -> Float[Array, "m m"]:
    """Return the whole matrix whose `lower_blocks` these are, or are a sum of."""
    strips = [jnp.hstack(row) for row in blocks]
    matrix = jnp.zeros((strips[-1].shape[1],) * 2, strips[0].dtype)
    # Padding and stacking them instead would hang XLA's compiler for CPUs.
    for strip in strips:
        start = strip.shape[1] - len(strip)
        matrix = lax.dynamic_update_slice(matrix, strip, (start, 0))
        matrix = lax.dynamic_update_slice(matrix, strip.T, (0, start))
    return matrix


def outer_square(rows: Float[Array, "m k"]) -> Float[Array, "m m"]:
    """Return rows·rowsᵀ."""
    return symmetric_from_blocks(lower_blocks(rows))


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
