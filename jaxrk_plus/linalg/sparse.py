"""Sparse matrices, in a form that XLA multiplies about as fast as SciPy does.

Each row is cut into chunks of equal length. A product is then one fused loop of gathers
over the chunks, and a short sum of each row's chunks. A scatter for every entry, which
is what `jax.experimental.sparse` does, takes ten times as long on a CPU.
"""

from dataclasses import replace
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxrk_plus.linalg.precision import row_sums

_CHUNK = 16
_STEP = 2048  # Chunks at a time, in a product with some of the rows.


class SparseMatrix(eqx.Module):
    """A matrix of n rows. Sizes are rounded up, so that near ones share programs.

    Attributes:
        values: The entries of each chunk, padded with zeros.
        columns: Their columns.
        owner: The row of each chunk, ascending.
        first: Where each row's chunks begin, and where the last row's end.
        longest: A bound on the chunks of a row.
    """

    values: Float[Array, "chunks 16"]
    columns: Int[Array, "chunks 16"]
    owner: Int[Array, " chunks"]
    first: Int[Array, " n+1"]
    longest: int = eqx.field(static=True)

    @classmethod
    def of(cls, csr: Any, coarse: bool = False) -> Self:
        """Read a SciPy CSR array; see `rounded_up`."""
        lengths = np.diff(csr.indptr)
        counts = -(-lengths // _CHUNK)
        first = np.append(0, np.cumsum(counts)).astype(np.int32)
        size = rounded_up(first[-1], coarse)
        values = np.zeros((size, _CHUNK), csr.dtype)
        columns = np.zeros((size, _CHUNK), np.int32)
        places = np.arange(csr.nnz) + np.repeat(
            _CHUNK * first[:-1].astype(int) - csr.indptr[:-1], lengths
        )
        values.ravel()[places], columns.ravel()[places] = csr.data, csr.indices
        owner = np.full(size, len(counts), np.int32)
        owner[: first[-1]] = np.repeat(np.arange(len(counts)), counts)
        longest = 4 ** -(-int(counts.max(initial=1) - 1).bit_length() // 2)
        return cls(values, columns, owner, first, longest)  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self.first) - 1

    def __matmul__(self, dense: Float[Array, "d c"]) -> Float[Array, "n c"]:
        return self._row_sums(_chunk_products(self.values, self.columns, dense))

    def weighted(self, weights: Float[Array, " d"]) -> Self:
        """Return the matrix with each column multiplied by its weight."""
        return replace(self, values=self.values * _pick(weights, self.columns))

    def totals(self, weights: Float[Array, " d"], power: int) -> Float[Array, " n"]:
        """Return the weighted sum of each row's entries, raised to `power`."""
        terms = self.values**power * _pick(weights, self.columns)
        return self._row_sums(row_sums(terms)[:, 0])

    def entries(self, rows: Int[Array, " q"]) -> tuple[Array, Array]:
        """Return the values and the columns of `rows`, padded with zeros."""
        chunks = _pick(self.first, rows)[:, None] + jnp.arange(self.longest)
        own = chunks < _pick(self.first, rows + 1)[:, None]
        values = _pick(self.values, chunks * own) * own[..., None]
        columns = _pick(self.columns, chunks * own)
        return values.reshape(len(rows), -1), columns.reshape(len(rows), -1)

    def some_times(
        self,
        rows: Int[Array, " q"],
        weights: Float[Array, " d"],
        dense: Float[Array, "d c"],
    ) -> Float[Array, "q c"]:
        """Multiply only `rows` of the `weighted` matrix, in time for their entries."""
        counts = _pick(self.first, rows + 1) - _pick(self.first, rows)
        ends, most = jnp.cumsum(counts), len(rows) * self.longest
        shifts, size = _pick(self.first, rows + 1) - ends, min(_STEP, most)

        def add(total: Array, start: Array) -> Array:
            slots = start + jnp.arange(size, dtype=jnp.int32)
            row = jnp.searchsorted(ends, slots, "right")
            chunks = jnp.take(shifts, row, mode="clip") + slots
            chunks = jnp.minimum(chunks, len(self.owner) - 1)
            columns = _pick(self.columns, chunks)
            values = _pick(self.values, chunks) * _pick(weights, columns)
            values, columns = lax.optimization_barrier((values, columns))
            parts = _chunk_products(values, columns, dense)
            return total.at[row].add(parts, indices_are_sorted=True, mode="drop")

        # The loop has a fixed length so that it has a gradient; idle steps are free.
        def step(total: Array, start: Array) -> tuple[Array, None]:
            return lax.cond(start < ends[-1], add, lambda t, _: t, total, start), None

        zeros = jnp.zeros((len(rows), dense.shape[1]), dense.dtype)
        starts = jnp.arange(0, most, size, dtype=jnp.int32)
        return lax.scan(jax.checkpoint(step, prevent_cse=False), zeros, starts)[0]

    def _row_sums(self, parts: Array) -> Array:
        return jax.ops.segment_sum(parts, self.owner, len(self), True)


def rounded_up(size: int, coarse: bool) -> int:
    """Round a size up to a power of 4 if it is small or `coarse`, and else by 12%."""
    bits = int(max(size, 64) - 1).bit_length()
    return (
        4 ** -(-bits // 2)
        if coarse or bits <= 10
        else int(size + -size % 2 ** (bits - 4))
    )


@jax.jit
def _chunk_products(values: Array, columns: Array, dense: Array) -> Array:
    # Written out term by term, this fuses into one loop that holds no gathered rows.
    terms = [values[:, k, None] * _pick(dense, columns[:, k]) for k in range(_CHUNK)]
    return sum(terms[1:], terms[0])


def _pick(array: Any, index: Array) -> Array:
    return (
        jnp.asarray(array)
        .at[index]
        .get(mode="promise_in_bounds", wrap_negative_indices=False)
    )
