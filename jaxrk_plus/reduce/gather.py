"""Reductions that pick or repeat elements."""

import abc
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int

from jaxrk_plus._arrays import as_count, is_traced
from jaxrk_plus.reduce.base import Reduce


class Gather(Reduce):
    """A reduction whose every output is one of its inputs."""

    @abc.abstractmethod
    def sources(self, n: int) -> Int[Array, " m"]:
        """Return the input that each output is."""

    def apply(self, rows: Array) -> Array:
        return jnp.take(rows, self.sources(len(rows)), axis=0)


class Take(Gather):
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

    def sources(self, n: int) -> Array:
        return self.index


class Repeat(Gather):
    """Repeats each element in place: a, a, b, b."""

    times: int = eqx.field(static=True)

    def __init__(self, times: int) -> None:
        self.times = as_count(times, "times", least=0)

    def new_len(self, n: int) -> int:
        return n * self.times

    def sources(self, n: int) -> Array:
        return jnp.arange(n * self.times) // max(self.times, 1)


class TileView(Gather):
    """Repeats the whole vector until it has `result_len` elements: a, b, a, b."""

    result_len: int = eqx.field(static=True)

    def __init__(self, result_len: int) -> None:
        self.result_len = as_count(result_len, "result_len")

    def new_len(self, n: int) -> int:
        if n == 0 or self.result_len % n:
            raise ValueError(f"Cannot tile {n} elements into {self.result_len}.")
        return self.result_len

    def sources(self, n: int) -> Array:
        return jnp.arange(self.result_len) % n
