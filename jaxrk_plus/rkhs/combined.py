"""Tensor products and direct sums of two vectors."""

import operator
from collections.abc import Callable, Hashable, Sequence

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxrk_plus.kern.points import as_points
from jaxrk_plus.reduce import Reduce
from jaxrk_plus.reduce.algebra import Chain
from jaxrk_plus.rkhs.base import Vec, as_chain, checked_vector

# Every spelling of an operation must give one space, and must work on tracers.
_SPELLINGS: dict[Callable, Callable] = {
    np.add: operator.add,
    jnp.add: operator.add,
    np.multiply: operator.mul,
    jnp.multiply: operator.mul,
}


class CombVec(Vec):
    r"""The pairs of the elements of two equally long vectors.

    Its inner products are `operation` of theirs, entry by entry. Multiplication gives
    the tensor products $u_i \otimes v_i$, and addition the direct sums.
    A point of its space has the columns of `vR`, then those of `vL`.

    >>> from jaxrk_plus.kern import LinearKernel
    >>> from jaxrk_plus.rkhs import FiniteVec
    >>> u, v = FiniteVec(LinearKernel(), [[2.0]]), FiniteVec(LinearKernel(), [[3.0]])
    >>> CombVec(u, v, jnp.multiply).inner().tolist()
    [[36.0]]

    Args:
        vR: The first vector.
        vL: The second.
        operation: A function of two arrays, such as `jnp.multiply` or `jnp.add`.
        reduce: Reductions of the pairs, first to last.
    """

    vR: Vec
    vL: Vec
    operation: Callable[[Array, Array], Array] = eqx.field(static=True)
    reduce: Chain

    def __init__(
        self,
        vR: Vec,
        vL: Vec,
        operation: Callable[[Array, Array], Array],
        reduce: Sequence[Reduce] = (),
    ) -> None:
        self.vR, self.vL = checked_vector(vR, "vR"), checked_vector(vL, "vL")
        if len(vR) != len(vL):
            raise ValueError(
                f"vR and vL must be equally long, but have lengths {len(vR)} and "
                f"{len(vL)}. Repeat or TileView can pair them up."
            )
        if not callable(operation):
            raise TypeError(f"operation must be a function, not {operation!r}.")
        self.operation = _SPELLINGS.get(operation, operation)
        self.reduce = as_chain(reduce)

    def embed(self, points: ArrayLike) -> "CombVec":
        both, split = as_points(points, "points"), self.vR.n_columns
        if both.shape[1] != self.n_columns:
            raise ValueError(
                f"Expected points with {self.n_columns} columns, but got "
                f"{both.shape[1]}."
            )
        halves = self.vR.embed(both[:, :split]), self.vL.embed(both[:, split:])
        return self._over(halves, ())

    @property
    def _sources(self) -> tuple:
        return self.vR, self.vL

    @property
    def _form(self) -> Hashable:
        return self.operation, self.vR._form, self.vL._form

    def _over(self, sources: Sequence, reduce: Sequence[Reduce]) -> "CombVec":
        return CombVec(sources[0], sources[1], self.operation, reduce)

    def _between(self, first: Sequence, second: Sequence, diag: bool) -> Array:
        products = Vec.diag_inner if diag else Vec.inner
        return self.operation(*map(products, first, second))
