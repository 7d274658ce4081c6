"""Reductions that weigh, pick or mix elements."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxrk_plus._arrays import as_finite, cast_like, is_traced
from jaxrk_plus.linalg import matmul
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
        return rows - rows.mean(0)


class Take(Reduce):
    """Picks the elements at `index`, in that order and with any repeats.

    An index out of range raises `IndexError`, or gives NaN if it is traced.
    """

    index: Int[Array, " m"]

    def __init__(self, index: ArrayLike) -> None:
        array: Any = jnp.asarray(index) if is_traced(index) else np.array(index)
        if array.ndim != 1 or not jnp.issubdtype(array.dtype, jnp.integer):
            raise ValueError(
                f"index must be a vector of integers, but got {array.dtype} values "
                f"in shape {array.shape}."
            )
        self.index = array

    def new_len(self, n: int) -> int:
        if not is_traced(self.index):
            index = np.asarray(self.index)
            if len(outside := index[(index < -n) | (index >= n)]):
                raise IndexError(f"Index {outside[0]} is outside the {n} elements.")
        return len(self.index)

    def apply(self, rows: Array) -> Array:
        return jnp.take(rows, self.index, axis=0)


def _with_axes(value: ArrayLike, ndim: int, name: str) -> Array:
    array = as_finite(value, name)
    if array.ndim != ndim:
        raise ValueError(f"{name} must have {ndim} axes, but got shape {array.shape}.")
    return array
