"""The tiled product A·k(X, Y)·Bᵀ: the one place where a kernel meets many points."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxrk_plus.linalg.sides import Dense, Identity, Segments, Side, Tile

Pairwise = Callable[[Float[Array, "n d"], Float[Array, "m d"]], Float[Array, "n m"]]

_ADD_WINDOW = lax.ScatterDimensionNumbers((0, 1), (), (0, 1))


def product(
    pairwise: Pairwise,
    x: Float[Array, "n d"],
    y: Float[Array, "m d"] | None = None,
    left: Side | None = None,
    right: Side | None = None,
    *,
    tile: int | None = None,
) -> Float[Array, "a b"]:
    r"""Return $A\,k(X, Y)\,B^\top$ without ever holding $k(X, Y)$.

    Derivatives of any order recompute the tiles, so they too need memory only for the
    inputs, the result and a few tiles.

    Args:
        pairwise: The kernel on one tile. To differentiate its parameters without
            recompiling, pass a pytree, such as a method of an Equinox module.
        x: The points $X$.
        y: The points $Y$. `None` means $X$, and then only half the tiles are computed.
        left: $A$; the identity by default.
        right: $B$; the identity by default.
        tile: The most rows along a side of a square tile. The default suits the device.
    """
    mirrored = y is None and left is right
    left = Identity(len(x)) if left is None else left
    right = Identity(len(x if y is None else y)) if right is None else right
    if tile is None:
        tile = _usual_tile(x)
        # A result that is only a few tiles is quicker made whole than pieced together.
        whole = (
            y is not None and isinstance(left, Identity) and isinstance(right, Identity)
        )
        if whole and len(left) * len(right) <= 2 * tile**2:
            tile = max(len(left), len(right), 1)
    return _product(pairwise, x, y, left, right, tile, mirrored)


@eqx.filter_jit
def product_diagonal(
    pairwise: Pairwise,
    x: Float[Array, "n d"],
    side: Dense | Segments,
    *,
    tile: int | None = None,
) -> Float[Array, " a"]:
    r"""Return the diagonal of $A\,k(X, X)\,A^\top$, from the tiles that it needs.

    Those are the upper triangle for a dense $A$, and for sums of runs the tiles that
    some run reaches. Arguments are as for `product`.
    """
    n = len(x)
    # Smaller tiles waste less of what lies beyond the triangle or the runs.
    reach, snug = n, max(n // 4, 256)
    if isinstance(side, Segments):
        reach, snug = side.longest, max(64, min(side.longest, 128), side.longest // 16)
    size = _even_share(n, tile or min(_usual_tile(x), snug))

    def add_tile(total: Array, corner: Array) -> tuple[Array, None]:
        rows, columns = Tile(corner[0], size, n), Tile(corner[1], size, n)

        def part() -> Array:
            return side.diagonal(
                _evaluate(pairwise, x, x, rows, columns), rows, columns
            )

        if isinstance(side, Segments) and reach > size:
            nothing = jnp.zeros_like(jax.eval_shape(part))
            values = lax.cond(side.spans(rows, columns), part, lambda: nothing)
        else:
            values = part()
        share = jnp.where(corner[0] == corner[1], 1, 2)
        at = side.offset(rows) + jnp.arange(len(values))
        return total.at[at].add(share * values), None

    first, lag = np.mgrid[:n:size, : reach + size - 1 : size].reshape(2, -1)
    corners = np.column_stack([first, first + lag])[first + lag < n].astype(np.int32)
    total = jnp.zeros(len(side), jnp.result_type(x, side.weights))
    return lax.scan(jax.checkpoint(add_tile, prevent_cse=False), total, corners)[0]


def in_blocks(answer: Callable[..., Array], rows: Any, size: int, *more: Any) -> Array:
    """Return `answer(rows, *more)`, which has a row for each, from `size` at a time."""
    n, every = len(rows), (rows, *more)
    if n <= size:
        return answer(*every)
    blocks = jnp.arange(n + -n % size).reshape(-1, size) % n
    found = lax.map(jax.checkpoint(lambda i: answer(*(r[i] for r in every))), blocks)
    return found.reshape(-1, *found.shape[2:])[:n]


def _usual_tile(x: Array) -> int:
    # A CPU wants tiles that stay in cache, unless preparing their many columns costs
    # more. An accelerator wants few and large launches.
    on_cpu = 1024 if x.shape[1] < 128 else 2048
    return on_cpu if jax.default_backend() == "cpu" else 8192


def _evaluate(
    pairwise: Pairwise, x: Array, y: Array, rows: Tile, columns: Tile
) -> Array:
    with jax.default_matmul_precision("highest"):  # For users' own kernels.
        return pairwise(rows.take(x), columns.take(y))


@eqx.filter_jit
def _product(
    pairwise: Pairwise,
    x: Array,
    y: Array | None,
    left: Side,
    right: Side,
    tile: int,
    mirrored: bool,
) -> Array:
    symmetric, y = y is None, x if y is None else y
    n, m = len(x), len(y)
    if n == 0 or m == 0:
        return jnp.zeros((len(left), len(right)), x.dtype)
    # A short side leaves room for the other to be longer.
    height = _even_share(n, tile * min(max(tile // m, 1), 8))
    width = _even_share(m, tile * min(max(tile // n, 1), 8))

    def reduced(block: Array, rows: Tile, columns: Tile, axis: int = 0) -> Array:
        """Apply `left` along `axis` and `right` along the other, narrowest first."""
        steps = [(left, rows, axis), (right, columns, 1 - axis)]
        for side, run, along in sorted(steps, key=lambda s: len(s[0]) / s[1].total):
            block = side.reduce(block, run, along)
        return block.swapaxes(0, axis)

    if (height, width) == (n, m):
        whole = Tile(0, n, n), Tile(0, m, m)
        result = reduced(_evaluate(pairwise, x, y, *whole), *whole)
        return (result + result.T) / 2 if mirrored else result

    def add_tile(total: Array, corner: Array) -> tuple[Array, None]:
        rows, columns = Tile(corner[0], height, n), Tile(corner[1], width, m)
        block = _evaluate(pairwise, x, y, rows, columns)
        parts = [(reduced(block, rows, columns), rows, columns)]
        share: Array | float = 1.0
        if symmetric:
            mirror = parts[0][0].T if mirrored else reduced(block, columns, rows, 1)
            parts.append((mirror, columns, rows))
            share = jnp.where(corner[0] == corner[1], 0.5, 1.0)
        for part, i, j in parts:
            at = jnp.stack([left.offset(i), right.offset(j)])
            total = lax.scatter_add(
                total, at, share * part, _ADD_WINDOW, mode="promise_in_bounds"
            )
        return total, None

    corners = np.mgrid[:n:height, :m:width].reshape(2, -1).T.astype(np.int32)
    if symmetric:
        corners = corners[corners[:, 0] <= corners[:, 1]]
    dtype = jnp.result_type(x, y, *jax.tree.leaves((left, right)))
    total = jnp.zeros((len(left), len(right)), dtype)
    return lax.scan(jax.checkpoint(add_tile, prevent_cse=False), total, corners)[0]


def _even_share(total: int, most: int) -> int:
    """The size of the fewest equal tiles that cover `total`, in whole SIMD vectors."""
    size = -(-total // -(-total // most))
    return min(total, most, -(-size // 16) * 16)
