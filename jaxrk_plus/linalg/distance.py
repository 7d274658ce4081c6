"""Pairwise squared distances, at matrix-product speed and without its cancellation.

Expanding |u - v|² into |u|² + |v|² - 2u·v gives a matrix product, but its error grows
with |u|² and not with the distance. So each block of points is centred first, and one
that still reaches too far is subtracted column by column instead.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

from jaxrk_plus.linalg.precision import fence, matmul

# The squared radius, in length scales, within which expanding loses at most about 8 of
# float32's 24 bits, or 16 of float64's 53.
_REACH = {32: 2.0**8, 64: 2.0**16}
# Every kernel has vanished by here, and polynomials in it cannot overflow.
_FAR = 1e15


@partial(jax.jit, static_argnames="cusp")
def squared_distances(
    x: Float[Array, "n d"],
    y: Float[Array, "m d"],
    scale: Float[Array, "#d"],
    *,
    cusp: bool = False,
) -> Float[Array, "n m"]:
    """Return |(x - y) / scale|² for every pair of rows, capped at 1e15.

    Args:
        x: Points.
        y: Points. The block is centred on these.
        scale: One length, or one per column.
        cusp: Whether the caller takes a square root that matters at zero. Distances
            between nearly equal points then need half as many digits again.
    """
    centre = lax.stop_gradient(y.mean(0))
    u, v = (x - centre) / scale, (y - centre) / scale
    uu, vv = fence(jnp.sum(u * u, 1)), fence(jnp.sum(v * v, 1))
    reach = lax.stop_gradient(jnp.maximum(uu.max(), vv.max()))
    eps, near = jnp.finfo(u.dtype).eps, _for_all(
        reach <= _REACH[jnp.finfo(u.dtype).bits]
    )
    # Multiples of `grid` have exact products, and sums of products, within `reach`.
    # Rounding to no mantissa gives a power of two, which XLA's exp2 does not.
    grid = lax.reduce_precision(3 * jnp.sqrt(eps * (reach + eps)), 8, 0)
    squared = lax.cond(
        near,
        # Recomputing spares each route a slot for the other's intermediate values.
        jax.checkpoint(
            lambda: _split(u, v, grid) if cusp else _expanded(u, v, uu, vv),
            prevent_cse=False,
        ),
        jax.checkpoint(lambda: _subtracted(x, y, scale), prevent_cse=False),
    )
    terms = grid * jnp.sqrt(x.shape[1] * reach) if cusp else 4 * uu[:, None]
    return _snap(squared, jnp.where(near, 2 * eps * terms, 0))


def squared_distances_from_products(dots: Array, xx: Array, yy: Array) -> Array:
    """Return xx + yy - 2·dots, with what is only rounding error set to zero."""
    if dots is xx is yy:  # Then the norms need not even be computed.
        return jnp.zeros_like(dots)
    return _snap(xx + yy - 2 * dots, 8 * jnp.finfo(dots.dtype).eps * (xx + yy))


@custom_vmap
def _for_all(holds: Array) -> Array:
    """Under `vmap`, choose one route for the batch, or else both would be computed."""
    return holds


@_for_all.def_vmap
def _for_all_batched(size: int, batched: list, holds: Array) -> tuple[Array, bool]:
    return _for_all(holds.all()), False


def _expanded(u: Array, v: Array, uu: Array, vv: Array) -> Array:
    """uu + vv - 2u·v as one product, so that the result is written only once."""
    left = jnp.column_stack([u, uu, jnp.ones_like(uu)])
    right = jnp.column_stack([-2 * v, jnp.ones_like(vv), vv])
    # The fence keeps the gradient from transposing a whole tile.
    return matmul(left, fence(right.T))


def _split(u: Array, v: Array, grid: Array) -> Array:
    """The exact expansion of the points' leading bits, plus a small remainder."""
    a, b = (lax.stop_gradient(jnp.round(w / grid) * grid) for w in (u, v))
    leading = _expanded(a, b, jnp.sum(a * a, 1), jnp.sum(b * b, 1))
    remainder = _expanded(
        jnp.hstack([a, u - a]),
        jnp.hstack([v - b, v]),
        jnp.sum((u - a) * (u + a), 1),
        jnp.sum((v - b) * (v + b), 1),
    )
    return leading + remainder


def _subtracted(x: Array, y: Array, scale: Array) -> Array:
    """Subtract, scale and square one column at a time: right for any input."""

    @partial(jax.checkpoint, prevent_cse=False)
    def square(a: Array, b: Array, inverse: Array) -> Array:
        return ((a[:, None] - b) * inverse) ** 2

    total = jnp.zeros((len(x), len(y)), x.dtype)
    columns = (x.T, y.T, jnp.broadcast_to(1 / scale, x.shape[1:]))
    return lax.scan(lambda t, c: (t + square(*c), None), total, columns)[0]


@jax.custom_jvp
def _snap(squared: Array, noise: Array) -> Array:
    """Round what is only noise to zero, but keep the curvature there."""
    return jnp.where(squared < noise, 0, jnp.minimum(squared, _FAR))


@_snap.defjvp
def _snap_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return _snap(*primals), tangents[0]
