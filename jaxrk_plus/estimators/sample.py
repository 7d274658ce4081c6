"""Training rows in one canonical form: distinct, weighted and shuffled.

Merging copies is what makes a weight of k the same as k copies, keeps copies out of
each other's folds, and makes the order of the caller's rows irrelevant.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, Int

from jaxrk_plus.kern import Kernel
from jaxrk_plus.models import Folds
from jaxrk_plus.reduce import Reduce, Take
from jaxrk_plus.rkhs import FiniteVec


class Sample(eqx.Module):
    """Rows, or reduced points such as bags, with their targets, weights and folds."""

    points: Float[np.ndarray, "points d"]
    reduce: tuple[Reduce, ...]
    targets: Float[np.ndarray, "n c"]
    weights: Float[np.ndarray, " n"]
    folds: Folds | None = None

    def __len__(self) -> int:
        return len(self.weights)

    def features(self, kernel: Kernel | tuple[Kernel, ...]) -> Any:
        """Return the rows as an RKHS vector, or as one for each of several kernels."""
        if isinstance(kernel, tuple):
            return tuple(map(self.features, kernel))
        return FiniteVec(kernel, self.points, self.reduce)

    def take(self, index: Int[np.ndarray, " m"], weights: np.ndarray) -> "Sample":
        """Return the rows at `index`, with new weights."""
        folds = jax.tree.map(lambda mask: mask[:, index], self.folds)
        points, reduce = _pick(self.points, self.reduce, index)
        return Sample(points, reduce, self.targets[index], weights, folds)

    def subset(self, size: int) -> "Sample":
        """Return `size` rows that stand for all of them, with the same mean weight.

        Rows are drawn in proportion to their weight, and evenly across the classes.
        """
        if size >= len(self):
            return self
        ranked = np.sort(self.weights)[::-1]
        # The weight above which a row is certain to be drawn.
        limits = np.cumsum(ranked[::-1])[::-1][:size] / np.arange(size, 0, -1)
        certain = limits[np.argmax(ranked[:size] <= limits)]
        order = by_class(self.targets)
        reach = np.cumsum(np.minimum(self.weights[order] / certain, 1))
        index = np.sort(order[np.searchsorted(reach, np.arange(size) + 0.4321)])
        weights = np.maximum(self.weights[index], certain)
        return self.take(index, weights * self.weights.mean() / weights.mean())

    def padded(self, dtype: Any) -> "Sample":
        """Add rows of weight zero up to a common size, so that programs are reused."""
        step = max(64, 2 ** (len(self).bit_length() - 6))
        extra = -len(self) % step
        index = np.arange(len(self) + extra) % len(self)
        return in_dtype(self.take(index, np.pad(self.weights, (0, extra))), dtype)


class Rows(NamedTuple):
    """The caller's rows that have any weight, and the place of each in a `Sample`."""

    origin: Int[np.ndarray, " rows"]
    place: Int[np.ndarray, " rows"]
    targets: Float[np.ndarray, "rows c"]
    weights: Float[np.ndarray, " rows"]


def merge_rows(
    points: np.ndarray,
    reduce: Sequence[Reduce],
    targets: np.ndarray,
    weights: np.ndarray,
    rng: np.random.Generator,
) -> tuple[Sample, Rows]:
    """Merge equal inputs into one row with their total weight and their mean target."""
    used = np.flatnonzero(weights)
    keys = _fingerprints(points, reduce) if reduce else points
    _, first, inverse = np.unique(keys[used], True, True, axis=0)
    order = rng.permutation(len(first))
    rows = Rows(used, np.argsort(order)[inverse], targets[used], weights[used])
    totals = np.bincount(rows.place, rows.weights)
    sums = np.zeros((len(totals), targets.shape[1]))
    np.add.at(sums, rows.place, rows.weights[:, None] * rows.targets)
    picked = _pick(points, tuple(reduce), used[first[order]])
    return Sample(*picked, sums / totals[:, None], totals), rows


def by_class(targets: np.ndarray) -> Int[np.ndarray, " n"]:
    """Order rows by their likeliest class, and classes by where they first occur."""
    _, first, inverse = np.unique(targets.argmax(1), True, True)
    return np.argsort(first[inverse], kind="stable")


def in_dtype(tree: Any, dtype: Any) -> Any:
    """Return `tree` with its floating-point arrays as NumPy arrays of `dtype`."""
    return jax.tree.map(
        lambda a: np.array(a, dtype) if eqx.is_inexact_array(a) else a, tree
    )


def _pick(points: np.ndarray, reduce: tuple, index: np.ndarray) -> tuple[Any, tuple]:
    return (points, (*reduce, Take(index))) if reduce else (points[index], ())


def _fingerprints(points: np.ndarray, reduce: Sequence[Reduce]) -> np.ndarray:
    """Numbers that two elements share only if they weigh the same points alike."""
    distinct, inverse = np.unique(points, return_inverse=True, axis=0)
    marks: Any = np.random.default_rng(0).normal(size=(len(distinct), 4))[inverse]
    with jax.enable_x64():
        for reduction in reduce:
            marks = reduction(marks)
    return np.asarray(marks).astype(np.float32)
