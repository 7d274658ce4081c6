"""Sums, transposes and inverses of linear maps, as reductions."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrk_plus._arrays import cast_like
from jaxrk_plus.linalg import Cholesky
from jaxrk_plus.reduce.base import Reduce, apply_all, lengths
from jaxrk_plus.reduce.linear import Center, DiagonalReduce, LinearReduce

Chain = tuple[Reduce, ...]


class Added(Reduce):
    """The sum of several chains of reductions, each applied to the same elements."""

    chains: tuple[Chain, ...]

    def new_len(self, n: int) -> int:
        return lengths(self.chains[0], n)[-1]

    def apply(self, rows: Array) -> Array:
        first, *others = (apply_all(chain, rows) for chain in self.chains)
        return sum(others, first)


class Solve(Reduce):
    """The inverse of a factorised positive-definite matrix."""

    matrix: Cholesky

    def new_len(self, n: int) -> int:
        self._expect(len(self.matrix.upper), n)
        return n

    def apply(self, rows: Array) -> Array:
        return Cholesky(cast_like(self.matrix.upper, rows), self.matrix.ok).solve(rows)


class Transposed(Reduce):
    """The transpose of `reduction`, which maps from `n` elements."""

    reduction: Reduce
    n: int = eqx.field(static=True)

    def new_len(self, n: int) -> int:
        self._expect(self.reduction.new_len(self.n), n)
        return self.n

    def apply(self, rows: Array) -> Array:
        return self.reduction.transposed(rows, self.n)


def transpose(reductions: Sequence[Reduce], n: int) -> Chain:
    """Return the chain for Aᵀ, given the chain for an A that maps from n elements."""

    def flip(step: Reduce, n: int) -> Reduce:
        if isinstance(step, DiagonalReduce | Center | Solve):
            return step
        if isinstance(step, LinearReduce):
            return jax.tree.map(lambda matrix: matrix.T, step)
        return Transposed(step, n)

    return tuple(map(flip, reductions, lengths(reductions, n)))[::-1]


def cut_at_waist(
    reductions: Sequence[Reduce], n: int, *, early: bool = False
) -> tuple[Chain, Chain]:
    """Split a chain at the last place, or the first, where it is narrowest."""
    sizes = lengths(reductions, n)
    places = [i for i, size in enumerate(sizes) if size == min(sizes)]
    waist = places[0 if early else -1]
    return tuple(reductions[:waist]), tuple(reductions[waist:])


def transposed_matrix(reductions: Sequence[Reduce], n: int, dtype: jnp.dtype) -> Array:
    """Return Aᵀ for a chain on n elements, never forming anything larger."""
    if not reductions or n < lengths(reductions, n)[-1]:
        return apply_all(reductions, jnp.eye(n, dtype=dtype)).T
    *first, last = reductions
    matrix = last.linmap(lengths(first, n)[-1], dtype).T
    return apply_all(transpose(first, n), matrix)
