"""Reductions that sum or average groups of elements."""

import abc
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxrk_plus._arrays import cast_like
from jaxrk_plus.linalg import Segments
from jaxrk_plus.reduce.base import Reduce
from jaxrk_plus.reduce.linear import Take


class GroupReduce(Reduce):
    """A reduction that costs time in proportion to the members of its groups."""

    @abc.abstractmethod
    def runs(self, n: int) -> tuple[Take | None, Segments]:
        """Return an ordering that makes each group a run, if needed, and the runs."""

    def apply(self, rows: Array) -> Array:
        order, runs = self.runs(len(rows))
        members = rows if order is None else order.apply(rows)
        weighted = cast_like(runs.weights, rows)[:, None] * members
        return jax.ops.segment_sum(weighted, runs.element, len(runs), True)


class Sum(Reduce):
    """Sums all elements into one."""

    def new_len(self, n: int) -> int:
        return 1

    def apply(self, rows: Array) -> Array:
        return rows.sum(0, keepdims=True)


class Mean(Reduce):
    """Averages all elements into one: the mean embedding of a sample."""

    def new_len(self, n: int) -> int:
        if n == 0:
            raise ValueError("Mean needs at least one element.")
        return 1

    def apply(self, rows: Array) -> Array:
        return rows.mean(0, keepdims=True)


class BalancedRed(GroupReduce):
    """Sums, or averages, consecutive blocks of `points_per_split` elements."""

    points_per_split: int = eqx.field(static=True)
    average: bool = eqx.field(default=False, static=True)

    def new_len(self, n: int) -> int:
        if self.points_per_split < 1 or n % self.points_per_split:
            raise ValueError(
                f"Cannot split {n} elements into blocks of {self.points_per_split}. "
                "Use SparseReduce for blocks of different sizes."
            )
        return n // self.points_per_split

    def runs(self, n: int) -> tuple[None, Segments]:
        size = self.points_per_split
        weights = jnp.full(n, 1 / size if self.average else 1.0)
        return None, Segments(jnp.arange(n) // size, weights, n // size, size, size)


class SparseReduce(GroupReduce):
    """Sums, or averages, groups of any sizes, which may overlap.

    >>> SparseReduce([[[0, 1], [1, 2]], [[3]]])([2.0, 4.0, 8.0, 5.0]).tolist()
    [3.0, 6.0, 5.0]

    Args:
        idcs: Two-dimensional index arrays. Each row of each lists one group, and an
            empty row gives zero.
        average: Whether to average, not sum.
        max_idx: The index of the last input element, if the length is to be checked.
    """

    members: Take
    element: Int[np.ndarray, " k"]
    weights: Float[np.ndarray, " k"]
    sizes: tuple[int, int, int] = eqx.field(static=True)
    max_idx: int | None = eqx.field(static=True)

    def __init__(
        self,
        idcs: Sequence[ArrayLike],
        average: bool = True,
        max_idx: int | None = None,
    ) -> None:
        blocks = [np.asarray(block) for block in idcs]
        if not blocks or any(block.ndim != 2 for block in blocks):
            raise ValueError("idcs must be a list of 2-D arrays with one group a row.")
        counts = np.concatenate([np.full(len(b), b.shape[1]) for b in blocks])
        # An empty group gets one member of weight zero, so that no run is empty.
        filled = [b.ravel() if b.size else np.zeros(len(b), int) for b in blocks]
        runs = np.maximum(counts, 1)
        self.members = Take(np.concatenate(filled))
        self.element = np.repeat(np.arange(len(runs)), runs)
        self.weights = np.repeat((counts > 0) / (runs if average else 1), runs)
        self.sizes = len(runs), int(runs.min()), int(runs.max())
        self.max_idx = max_idx

    def new_len(self, n: int) -> int:
        if self.max_idx is not None:
            self._expect(self.max_idx + 1, n)
        self.members.new_len(n)
        return self.sizes[0]

    def runs(self, n: int) -> tuple[Take, Segments]:
        return self.members, Segments(
            jnp.asarray(self.element), jnp.asarray(self.weights), *self.sizes
        )
