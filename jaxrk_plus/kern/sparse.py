"""What kernels need of sparse rows: their products, or a few of them written out."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrk_plus.kern.rows import Points, SparseRows
from jaxrk_plus.linalg import fence
from jaxrk_plus.linalg.tiles import in_blocks

_DENSE_ENTRIES = 2**22  # The most that are ever written out at once.


def sparse_products(
    x: Points, y: Points | None, scale: Array, origin: Array | None, diag: bool
) -> tuple[Array, Array, Array]:
    """Return the arguments of `Kernel.on_products` for (x - origin) / scale and y.

    At least one of the two is sparse, and `None` is `x` again.
    """
    weights = jnp.atleast_1d(1 / scale) ** 2
    other = x if y is None else y
    xx, yy = _totals(x, weights, 2), _totals(other, weights, 2)
    if diag:
        dots = xx if y is None else _paired(x, y, weights)
    else:
        dots = _dots(x, other, weights)
    rows = (lambda a: a) if diag else (lambda a: a[:, None])
    if origin is not None:
        pull = jnp.broadcast_to(weights * origin, x.shape[1:])
        half = fence(jnp.sum(pull * origin)) / 2
        xo, yo = (_totals(p, pull, 1) - half for p in (x, other))
        dots, xx, yy = dots - rows(xo) - yo, xx - 2 * xo, yy - 2 * yo
    return dots, rows(xx), yy


def look_equal(x: Points, y: Points | None, scale: Array, diag: bool) -> Array:
    """Say which rows agree to the last bit on an arbitrary sum of their entries."""
    weights = jnp.sin(jnp.arange(1, x.shape[1] + 1, dtype=x.dtype)) / scale
    first, second = (_totals(p, weights, 1) for p in (x, x if y is None else y))
    return (first if diag else first[:, None]) == second


def in_dense_blocks(answer: Callable[..., Array], *points: Points) -> Array:
    """Return `answer`, which has a row for each row, on a few dense rows at a time."""

    def dense(rows: Points) -> Array:
        if not isinstance(rows, SparseRows):
            return rows
        return _written_out(rows, jnp.asarray(rows.used), rows.width).T

    size = min(max(_DENSE_ENTRIES // points[0].shape[1], 1), 1024)
    return in_blocks(
        lambda *some: answer(*map(dense, some)), points[0], size, *points[1:]
    )


def _written_out(rows: SparseRows, places: Array, height: int) -> Float[Array, "h n"]:
    """Make each row a column, with the entries of `used` at `places`, if inside."""
    values, columns = rows.table.entries(rows.index)
    zeros = jnp.zeros((height, len(rows)), values.dtype)
    at = places[columns], jnp.arange(len(rows))[:, None]
    return zeros.at[at].add(values, mode="drop")


def _beside(
    x: SparseRows, y: Points, answer: Callable[..., Array], *more: Points
) -> Array:
    """Map `answer` over blocks of `y`, each written out on the columns of `x`."""
    height = len(x.used)
    size = min(max(_DENSE_ENTRIES // height // 16 * 16, 16), 64)
    if not isinstance(y, SparseRows):
        return in_blocks(
            lambda b, *m: answer(fence(x.on_used(b).T), *m), y, size, *more
        )
    lookup = jnp.full(x.width, height).at[x.used].set(jnp.arange(height), mode="drop")
    places = jnp.take(lookup, y.used, mode="fill", fill_value=height)
    return in_blocks(
        lambda b, *m: answer(_written_out(b, places, height), *m), y, size, *more
    )


def _dots(x: Points, y: Points, weights: Array) -> Float[Array, "n m"]:
    if not isinstance(x, SparseRows) or (isinstance(y, SparseRows) and len(x) < len(y)):
        return _dots(y, x, weights).T
    own = x.on_used(weights)
    return _beside(x, y, lambda block: x.table.some_times(x.index, own, block).T).T


def _paired(x: Points, y: Points, weights: Array) -> Float[Array, " n"]:
    if not isinstance(x, SparseRows):
        return _paired(y, x, weights)
    own = x.on_used(weights)

    def answer(block: Array, some: SparseRows) -> Array:
        values, columns = some.table.entries(some.index)
        met = block[columns, jnp.arange(len(some))[:, None]]
        return fence(jnp.sum(fence(values * own[columns] * met), 1))

    return _beside(x, y, answer, x)


def _totals(x: Points, weights: Array, power: int) -> Float[Array, " n"]:
    if isinstance(x, SparseRows):
        return x.table.totals(x.on_used(weights), power)[x.index]
    return fence(jnp.sum(fence(x * weights * x ** (power - 1)), 1))
