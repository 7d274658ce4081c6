"""What kernels need of sparse rows: their products, or a few of them written out."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxrk_plus.kern.rows import Points, SparseRows
from jaxrk_plus.linalg import fence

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
    return _in_blocks(lambda *some: answer(*map(dense, some)), points, size)


def _in_blocks(answer: Callable[..., Array], points: tuple, size: int) -> Array:
    n = len(points[0])
    if n <= size:
        return answer(*points)
    blocks = jnp.arange(n + -n % size).reshape(-1, size) % n
    rows = lax.map(jax.checkpoint(lambda i: answer(*(p[i] for p in points))), blocks)
    return rows.reshape(-1, *rows.shape[2:])[:n]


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
        return _in_blocks(
            lambda b, *m: answer(fence(x.on_used(b).T), *m), (y, *more), size
        )
    lookup = jnp.full(x.width, height).at[x.used].set(jnp.arange(height), mode="drop")
    places = jnp.take(lookup, y.used, mode="fill", fill_value=height)
    return _in_blocks(
        lambda b, *m: answer(_written_out(b, places, height), *m), (y, *more), size
    )


def _dots(x: Points, y: Points, weights: Array) -> Float[Array, "n m"]:
    if isinstance(y, SparseRows) and not (
        isinstance(x, SparseRows) and len(x) >= len(y)
    ):
        return _dots(y, x, weights).T
    if not isinstance(x, SparseRows):
        return jnp.matmul(x * weights, y.T, precision="highest")  # type: ignore[union-attr]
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
