"""Reductions that weigh or mix elements."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxrk_plus._arrays import as_finite, cast_like
from jaxrk_plus.linalg import fence, matmul
from jaxrk_plus.reduce.base import Reduce


class DiagonalReduce(Reduce):
    """A reduction that multiplies each element by a number."""


class NoReduce(DiagonalReduce):
    """The identity."""

    def apply(self, rows: Array) -> Array:
        return rows


class Scale(DiagonalReduce):
    """Multiplies every element by `s`."""

    s: Float[Array, ""]

    def __init__(self, s: ArrayLike) -> None:
        self.s = _with_axes(s, 0, "s")

    def apply(self, rows: Array) -> Array:
        return cast_like(self.s, rows) * rows


class Prefactors(DiagonalReduce):
    """Multiplies element i by `prefactors[i]`."""

    prefactors: Float[Array, " n"]

    def __init__(self, prefactors: ArrayLike) -> None:
        self.prefactors = _with_axes(prefactors, 1, "prefactors")

    def new_len(self, n: int) -> int:
        self._expect(len(self.prefactors), n)
        return n

    def apply(self, rows: Array) -> Array:
        return cast_like(self.prefactors, rows)[:, None] * rows


class LinearReduce(Reduce):
    """Multiplies by the m × n matrix `linear_map`."""

    linear_map: Float[Array, "m n"]

    def __init__(self, linear_map: ArrayLike) -> None:
        self.linear_map = _with_axes(linear_map, 2, "linear_map")

    def new_len(self, n: int) -> int:
        self._expect(self.linear_map.shape[1], n)
        return len(self.linear_map)

    def apply(self, rows: Array) -> Array:
        return matmul(cast_like(self.linear_map, rows), rows)

    def linmap(self, n: int, dtype: jnp.dtype | None = None) -> Array:
        self.new_len(n)
        return jnp.asarray(self.linear_map, dtype)


class Center(Reduce):
    """Subtracts the mean element from each: $H = I - 11^T/n$."""

    def apply(self, rows: Array) -> Array:
        return rows - fence(rows.mean(0))


class DecenterOutFeat(Reduce):
    r"""Applies $W$ to the centred elements, then restores their mean.

    That is $W + (1 - W1)1^T/n$, whose rows sum to one.
    """

    lin_map: Float[Array, "m n"]

    def __init__(self, lin_map: ArrayLike) -> None:
        self.lin_map = _with_axes(lin_map, 2, "lin_map")

    def new_len(self, n: int) -> int:
        self._expect(self.lin_map.shape[1], n)
        return len(self.lin_map)

    def apply(self, rows: Array) -> Array:
        mean = fence(rows.mean(0))
        return matmul(cast_like(self.lin_map, rows), rows - mean) + mean


def _with_axes(value: ArrayLike, ndim: int, name: str) -> Array:
    array = as_finite(value, name)
    if array.ndim != ndim:
        raise ValueError(f"{name} must have {ndim} axes, but got shape {array.shape}.")
    return array
