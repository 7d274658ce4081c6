"""Points that are no dense array: rows of a sparse matrix, or of a Gram matrix."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int
from scipy.sparse import csr_array, vstack

from jaxrk_plus._arrays import as_finite, is_traced
from jaxrk_plus.kern.points import Elements, as_points
from jaxrk_plus.linalg import fence
from jaxrk_plus.linalg.sparse import SparseMatrix, rounded_up

_DENSE_ENTRIES = 2**22  # The most that are ever written out at once.


class Rows(eqx.Module):
    """Some rows of a table, which picking rows leaves as it is."""

    index: Int[Array, " n"]

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @property
    @abc.abstractmethod
    def dtype(self) -> jnp.dtype: ...

    @abc.abstractmethod
    def for_queries(self) -> Self:
        """Return the rows with only what comparing them to new ones needs."""

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, index: Any) -> Self:
        return replace(self, index=jnp.asarray(self.index)[index])

    def astype(self, dtype: Any) -> Self:
        """Return the rows in another precision."""
        return jax.tree.map(
            lambda a: a.astype(dtype) if eqx.is_inexact_array(a) else a, self
        )


class SparseRows(Rows):
    """A SciPy sparse matrix as a pytree, which can be an argument of `jax.jit`.

    Kernels, vectors and models make one of any sparse matrix that they are given.

    >>> from scipy.sparse import eye_array
    >>> SparseRows.of(eye_array(3, 10**6)).shape
    (3, 1000000)

    Attributes:
        table: The columns that hold anything, so that the others cost nothing.
        transposed: Its transpose.
        used: Where each of those columns belongs, or `width` if nowhere.
        width: The number of columns.
    """

    table: SparseMatrix
    transposed: SparseMatrix
    used: Int[Array, " u"]
    width: int = eqx.field(static=True)

    @classmethod
    def of(cls, matrix: Any, name: str = "matrix", *, coarse: bool = False) -> Self:
        """Read a SciPy sparse matrix or array, in any format.

        Args:
            matrix: The matrix.
            name: What errors call it.
            coarse: Whether to pad it by up to four times, so that batches of queries
                with different numbers of entries share one compiled program.
        """
        matrix = tidy(matrix, name)
        (n, width), seen = matrix.shape, np.zeros(matrix.shape[1], bool)
        seen[matrix.indices] = True
        used = np.full(min(rounded_up(seen.sum(), coarse), width), width, np.int32)
        used[: seen.sum()] = np.flatnonzero(seen)
        columns = (np.cumsum(seen, dtype=np.int32) - 1)[matrix.indices]
        narrow = csr_array((matrix.data, columns, matrix.indptr), (n, len(used)))
        table, flipped = (
            SparseMatrix.of(m, coarse) for m in (narrow, narrow.T.tocsr())
        )
        return cls(np.arange(n, dtype=np.int32), table, flipped, used, width)  # type: ignore[arg-type]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    @property
    def dtype(self) -> jnp.dtype:
        return self.table.values.dtype

    def for_queries(self) -> Self:
        return self.of(self.to_scipy())

    def to_scipy(self) -> csr_array:
        """Return the rows as a CSR array. It does not work under `jit`."""
        if is_traced(self):
            raise TypeError(
                "Sparse rows of different matrices cannot be joined under `jit`. Make "
                "one vector of all the rows, and pick from it."
            )
        table, used, index = jax.device_get((self.table, self.used, self.index))
        chunk, place = np.nonzero(table.values)
        at = table.owner[chunk], used[table.columns[chunk, place]]
        whole = csr_array((table.values[chunk, place], at), (len(table), self.width))
        return whole[index]

    def with_columns(self, columns: Int[np.ndarray, " k"]) -> Self:
        """Return the rows on these distinct columns alone."""
        count = len(columns)
        place = jnp.full(self.width, count).at[columns].set(jnp.arange(count))
        used = jnp.take(place, self.used, mode="fill", fill_value=count)
        return replace(self, used=used, width=count)

    def on_used(self, values: Float[Array, "*batch #d"]) -> Float[Array, "*batch u"]:
        """Pick the values that belong to `used`, out of one for each column."""
        whole = jnp.broadcast_to(values, (*values.shape[:-1], self.width))
        return jnp.take(whole, self.used, -1, mode="fill", fill_value=0)

    def sums(self, weights: Float[Array, "n c"]) -> Float[Array, "u c"]:
        """Return the sums of the rows under each column of `weights`, on `used`."""
        return self.transposed @ jax.ops.segment_sum(
            weights, self.index, len(self.table)
        )


Points = Float[Array, "n d"] | SparseRows


def tidy(matrix: Any, name: str) -> csr_array:
    """Return a checked copy of a sparse matrix, sorted and without stored zeros."""
    if matrix.ndim != 2 or matrix.shape[1] == 0:
        raise ValueError(
            f"{name} must have shape (rows, columns), but got {matrix.shape}."
        )
    given = matrix.tocoo()  # Repeated entries are to be summed as real numbers.
    copy = csr_array((as_finite(given.data, name), (given.row, given.col)), given.shape)
    copy.eliminate_zeros()
    return copy


def stacked_rows(parts: Sequence[Any]) -> SparseRows:
    """Return sparse and dense points one after another; but not under `jit`."""
    if any(isinstance(part, GramRows) for part in parts):
        raise TypeError("Elements of different precomputed matrices cannot be joined.")
    blocks = [
        p.to_scipy() if isinstance(p, SparseRows) else csr_array(p) for p in parts
    ]
    return SparseRows.of(vstack(blocks))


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


class GramRows(Rows, Elements):
    """Elements known only by their inner products with n training elements.

    Attributes:
        table: Those products; or `None` for training elements that meet only new ones.
        norms: The squared norms of the training elements, or `None` for new ones.
    """

    table: Float[Array, "m n"] | None
    norms: Float[Array, " n"] | None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self._known.shape[-1]

    @property
    def dtype(self) -> jnp.dtype:
        return self._known.dtype

    def for_queries(self) -> Self:
        return replace(self, table=None)

    def new(self, products: Any) -> Self:
        """Return the elements that have these products with the training ones."""
        if products.shape[1] != self.shape[1]:
            raise ValueError(
                f"Expected products with all {self.shape[1]} training rows, but got "
                f"{products.shape[1]} columns."
            )
        return type(self)(jnp.arange(len(products)), products, None)

    def products(self, other: Any, diag: bool) -> tuple[Array, Array, Array]:
        """@private"""
        if not isinstance(other, GramRows) or (
            self.norms is None and other.norms is None
        ):
            raise ValueError(
                "This needs the kernel among new rows, which a precomputed matrix does "
                "not hold. Give a TableKernel over all rows, with row numbers as X."
            )
        xx, yy = (
            jnp.full(len(r), jnp.nan, r.dtype) if r.norms is None else r.norms[r.index]
            for r in (self, other)
        )
        if diag and other is self:
            return xx, xx, xx
        rows, columns = self.index if diag else self.index[:, None], other.index
        if self.table is None or other.norms is None:
            dots = jnp.asarray(other.table)[columns, rows]
        else:
            dots = jnp.asarray(self.table)[rows, columns]
        return dots, xx if diag else xx[:, None], yy

    @property
    def _known(self) -> Any:
        return self.table if self.norms is None else self.norms


def checked_gram(value: Any, name: str) -> Float[Any, "n n"]:
    """Return a precomputed Gram matrix, or raise if it evidently is none."""
    matrix = as_points(value, name)
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(
            f"{name} must be the square kernel matrix of the training rows, but has "
            f"shape {matrix.shape}."
        )
    if is_traced(matrix):
        return matrix
    known = np.asarray(matrix)
    bound = np.sqrt(np.maximum(np.diagonal(known), 0))
    slack = 1e-4 * max(known.max(), -known.min())
    for rows in (slice(i, i + 256) for i in range(0, len(known), 256)):
        if np.abs(known[rows] - known[:, rows].T).max() > slack:
            raise ValueError(f"{name} must be symmetric, as a kernel matrix is.")
        if np.any(np.abs(known[rows]) > np.outer(bound[rows], bound) + 10 * slack):
            raise ValueError(
                f"{name} is not positive semidefinite: an entry exceeds its diagonal. "
                "Give similarities, not distances."
            )
    return matrix
