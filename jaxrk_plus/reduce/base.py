"""What every reduction is."""

import abc
import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxrk_plus._arrays import as_real


class Reduce(eqx.Module):
    """A matrix-free linear map A from n elements to m.

    A subclass defines `apply` and, if it changes the length, `new_len`.
    """

    @abc.abstractmethod
    def apply(self, rows: Float[Array, "n k"]) -> Float[Array, "m k"]:
        """Return A·rows, in the precision of `rows`."""

    def new_len(self, n: int) -> int:
        """Return m, or raise `ValueError` if the map cannot take n elements."""
        return n

    def __call__(self, array: ArrayLike, axis: int = 0) -> Array:
        """Apply the map along `axis` of `array`."""
        moved = jnp.moveaxis(jnp.asarray(as_real(array, "array")), axis, 0)
        length = self.new_len(len(moved))
        rows = self.apply(moved.reshape(len(moved), math.prod(moved.shape[1:])))
        return jnp.moveaxis(rows.reshape(length, *moved.shape[1:]), 0, axis)

    def transposed(self, rows: Float[Array, "m k"], n: int) -> Float[Array, "n k"]:
        """Return Aᵀ·rows, for the map from n elements."""
        like = jax.ShapeDtypeStruct((n, rows.shape[1]), rows.dtype)
        return jax.linear_transpose(self.apply, like)(rows)[0]

    def linmap(self, n: int, dtype: jnp.dtype | None = None) -> Float[Array, "m n"]:
        """Return A as a dense matrix, for n elements."""
        return self.transposed(jnp.eye(self.new_len(n), dtype=dtype), n).T

    def _expect(self, expected: int, n: int) -> None:
        if n != expected:
            name = type(self).__name__
            raise ValueError(f"{name} expects {expected} elements, but got {n}.")


def apply_all(reductions: Sequence[Reduce], array: Any, axis: int = 0) -> Array:
    """Apply each reduction in turn."""
    for reduction in reductions:
        array = reduction(array, axis)
    return array


def lengths(reductions: Sequence[Reduce], n: int) -> list[int]:
    """Return n, and the length after each reduction in turn."""
    result = [n]
    for reduction in reductions:
        result.append(reduction.new_len(result[-1]))
    return result
