"""Reductions that sum or average groups of elements."""

import abc
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxrk_plus._arrays import as_count, cast_like
from jaxrk_plus.linalg import Segments, fence
from jaxrk_plus.reduce.base import Reduce
from jaxrk_plus.reduce.gather import Take


class Sum(Reduce):
    """Sums all elements into one."""

    def new_len(self, n: int) -> int:
        return 1

    def apply(self, rows: Array) -> Array:
        return fence(rows.sum(0, keepdims=True))


class Mean(Reduce):
    """Averages all elements into one: the mean embedding of a sample."""

    def new_len(self, n: int) -> int:
        if n == 0:
            raise ValueError("Mean needs at least one element.")
        return 1

    def apply(self, rows: Array) -> Array:
        return fence(rows.mean(0, keepdims=True))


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


class BalancedRed(GroupReduce):
    """Sums, or averages, consecutive blocks of `points_per_split` elements."""

    points_per_split: int = eqx.field(static=True)
    average: bool = eqx.field(static=True)

    def __init__(self, points_per_split: int, average: bool = False) -> None:
        self.points_per_split = as_count(points_per_split, "points_per_split")
        self.average = bool(average)

    def new_len(self, n: int) -> int:
        if n % self.points_per_split:
            raise ValueError(
                f"Cannot split {n} elements into blocks of {self.points_per_split}. "
                "Use SparseReduce for blocks of different sizes."
            )
        return n // self.points_per_split

    def runs(self, n: int) -> tuple[None, Segments]:
        size = self.points_per_split
        weights = jnp.full(n, 1 / size if self.average else 1.0)
        return None, Segments(jnp.arange(n) // size, weights, n // size, size, size)


class Kmer(GroupReduce):
    """Sums, or averages, each window of `k` consecutive elements of a sequence.

    Sequences of `seq_length` elements may follow one another; no window spans two.

    >>> Kmer(2, 3)([1.0, 2.0, 4.0, 10.0, 20.0, 40.0]).tolist()
    [3.0, 6.0, 30.0, 60.0]
    """

    k: int = eqx.field(static=True)
    seq_length: int = eqx.field(static=True)
    average: bool = eqx.field(static=True)

    def __init__(self, k: int, seq_length: int, average: bool = False) -> None:
        self.k = as_count(k, "k")
        self.seq_length = as_count(seq_length, "seq_length", least=self.k)
        self.average = average

    def new_len(self, n: int) -> int:
        if n % self.seq_length:
            raise ValueError(
                f"Cannot split {n} elements into sequences of {self.seq_length}."
            )
        return n // self.seq_length * (self.seq_length - self.k + 1)

    def runs(self, n: int) -> tuple[Take, Segments]:
        starts = jnp.arange(n).reshape(-1, self.seq_length)[:, : -self.k + 1 or None]
        order = Take((starts[..., None] + jnp.arange(self.k)).ravel())
        return order, BalancedRed(self.k, self.average).runs(len(order.index))[1]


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

    members: Take | None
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
        if len(counts) == 0:
            raise ValueError("idcs must list at least one group.")
        # An empty group gets one member of weight zero, so that no run is empty.
        filled = [b.ravel() if b.size else np.zeros(len(b), int) for b in blocks]
        members, runs = Take(np.concatenate(filled)), np.maximum(counts, 1)
        in_order = max_idx is not None and np.array_equal(
            members.index, np.arange(max_idx + 1)
        )
        self.members = None if in_order else members
        self.element = np.repeat(np.arange(len(runs)), runs)
        self.weights = np.repeat((counts > 0) / (runs if average else 1), runs)
        # The bounds are powers of two, so that similar groups share compiled programs.
        shortest, longest = np.log2([runs.min(), runs.max()])
        self.sizes = len(runs), 2 ** int(shortest), 2 ** int(np.ceil(longest))
        self.max_idx = max_idx

    @classmethod
    def from_sizes(cls, sizes: ArrayLike, average: bool = True) -> "SparseReduce":
        """Group consecutive elements into blocks of these sizes."""
        counts = np.asarray(sizes)
        if counts.ndim != 1 or counts.dtype.kind not in "iu" or np.any(counts < 0):
            raise ValueError(f"sizes must list one count for each group, not {sizes}.")
        return cls._split(np.arange(counts.sum()), counts, average, counts.sum())

    @classmethod
    def from_labels(
        cls, labels: Any, average: bool = True
    ) -> tuple[np.ndarray, np.ndarray, "SparseReduce"]:
        """Group the elements whose labels, or rows of labels, are equal.

        >>> names, counts, by_name = SparseReduce.from_labels(["b", "a", "b"])
        >>> names.tolist(), counts.tolist(), by_name([1.0, 5.0, 3.0]).tolist()
        (['a', 'b'], [1, 2], [5.0, 2.0])

        Returns:
            The distinct labels in sorted order, their counts, and the reduction.
        """
        array = np.asarray(labels)
        if array.ndim > 1 and array.dtype == object:  # A frame of mixed columns.
            array = array.astype(str)
        names, group, counts = np.unique(
            array, False, True, True, axis=0 if array.ndim > 1 else None
        )
        members = np.argsort(group, kind="stable")
        return names, counts, cls._split(members, counts, average, len(array))

    @classmethod
    def _split(
        cls, members: np.ndarray, counts: np.ndarray, average: bool, n: int
    ) -> "SparseReduce":
        groups = np.split(members[None], np.cumsum(counts, dtype=int)[:-1], axis=1)
        return cls(groups, average, int(n) - 1)

    def new_len(self, n: int) -> int:
        if self.max_idx is not None:
            self._expect(self.max_idx + 1, n)
        if self.members is not None:
            self.members.new_len(n)
        return self.sizes[0]

    def runs(self, n: int) -> tuple[Take | None, Segments]:
        return self.members, Segments(
            jnp.asarray(self.element), jnp.asarray(self.weights), *self.sizes
        )
