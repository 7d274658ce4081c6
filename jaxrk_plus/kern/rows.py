"""Points that are no dense array, such as the rows of a sparse matrix."""

import abc
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.sparse import csr_array, vstack

from jaxrk_plus._arrays import as_finite, is_traced
from jaxrk_plus.linalg.sparse import SparseMatrix, rounded_up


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
    if not all(isinstance(p, SparseRows) or eqx.is_array(p) for p in parts):
        raise TypeError("Elements of different precomputed matrices cannot be joined.")
    blocks = [
        p.to_scipy() if isinstance(p, SparseRows) else csr_array(p) for p in parts
    ]
    return SparseRows.of(vstack(blocks))
