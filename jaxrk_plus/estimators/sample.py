"""Training rows in one canonical form: distinct, weighted and shuffled.

Merging copies is what makes a weight of k the same as k copies, keeps copies out of
each other's folds, and makes the order of the caller's rows irrelevant.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, Int

from jaxrk_plus._arrays import bucket, in_dtype
from jaxrk_plus.estimators.layout import Layout, Points, as_pytree
from jaxrk_plus.kern import Kernel
from jaxrk_plus.models import Folds


class Repeats(NamedTuple):
    """What merging rows with real targets would lose.

    Attributes:
        scatter: The weighted sum of the squared differences from the mean target.
        observations: How many rows were merged; or 1 if all their targets were equal,
            and they are taken for copies.
    """

    scatter: Float[np.ndarray, " n"]
    observations: Float[np.ndarray, " n"]


class Sample(eqx.Module):
    """Inputs with their targets, weights and folds. Real targets have `repeats`."""

    points: Points
    layout: Layout
    targets: Float[np.ndarray, "n c"]
    weights: Float[np.ndarray, " n"]
    repeats: Repeats | None = None
    folds: Folds | None = None

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def counts(self) -> Any:
        """How much each row counts. A real target's weight is only its precision."""
        return self.weights if self.repeats is None else (self.weights > 0) * 1.0

    def features(self, kernel: Kernel | tuple[Kernel, ...]) -> Any:
        """Return the rows as an RKHS vector, or as one for each of several kernels."""
        if isinstance(kernel, tuple):
            return tuple(map(self.features, kernel))
        return self.layout.vector(kernel, self.points)

    def take(self, index: Int[np.ndarray, " m"], weights: np.ndarray) -> "Sample":
        """Return the rows at `index`, with new weights."""
        return self._with(self.layout.take(self.points, index), index, weights)

    def subset(self, size: int) -> "Sample":
        """Return `size` rows that stand for all of them, with the same mean weight.

        Classes are drawn evenly, and their rows in proportion to their weight. A real
        target keeps its own weight, which is its precision.
        """
        if size >= len(self):
            return self
        if self.repeats is not None:
            return self.take(np.arange(size), self.weights[:size])
        ranked = np.sort(self.weights)[::-1]
        # The weight above which a row is certain to be drawn.
        limits = np.cumsum(ranked[::-1])[::-1][:size] / np.arange(size, 0, -1)
        certain = limits[np.argmax(ranked[:size] <= limits)]
        shares = np.minimum(self.weights / certain, 1)
        index = np.sort(
            at_marks(by_class(self.targets), shares, np.arange(size) + 0.4321)
        )
        weights = np.maximum(self.weights[index], certain)
        return self.take(index, weights * self.weights.mean() / weights.mean())

    def padded(self, dtype: Any) -> "Sample":
        """Add rows of weight zero up to a common size, so that programs are reused."""
        n = len(self)
        size = bucket(n)
        inputs, weights = self.layout.padded(self.points, n, size), np.pad(
            self.weights, (0, size - n)
        )
        inputs = as_pytree(inputs[0]), inputs[1]
        return in_dtype(self._with(inputs, np.arange(size) % n, weights), dtype)

    def _with(self, inputs: tuple, index: np.ndarray, weights: np.ndarray) -> "Sample":
        repeats, folds = jax.tree.map(
            lambda a: a[..., index], (self.repeats, self.folds)
        )
        return Sample(
            inputs[0], inputs[1], self.targets[index], weights, repeats, folds
        )


class Rows(NamedTuple):
    """The caller's rows that have any weight, and the place of each in a `Sample`."""

    origin: Int[np.ndarray, " rows"]
    place: Int[np.ndarray, " rows"]
    targets: Float[np.ndarray, "rows c"]
    weights: Float[np.ndarray, " rows"]


def merge_rows(
    points: np.ndarray,
    layout: Layout,
    targets: np.ndarray,
    weights: np.ndarray,
    rng: np.random.Generator,
) -> tuple[Sample, Rows]:
    """Merge equal inputs into one row with their total weight and their mean target."""
    used = np.flatnonzero(weights)
    first, inverse = _distinct(layout.keys(points)[used].astype(float, copy=False))
    order = rng.permutation(len(first))
    rows = Rows(used, np.argsort(order)[inverse], targets[used], weights[used])
    totals = np.bincount(rows.place, rows.weights)
    sums = np.column_stack(
        [np.bincount(rows.place, rows.weights * t) for t in rows.targets.T]
    )
    return (
        Sample(
            *layout.take(points, used[first[order]]), sums / totals[:, None], totals
        ),
        rows,
    )


def _distinct(rows: Float[np.ndarray, "n d"]) -> tuple[np.ndarray, np.ndarray]:
    """Return `np.unique`'s index and inverse, in a third of its time. It spoils `rows`.

    Each row becomes one string of bytes that sorts as its numbers would.
    """
    bits = np.ascontiguousarray(np.add(rows, 0.0, out=rows)).view(np.int64)  # No -0.
    for part in np.array_split(bits, 1 + bits.size // 2**15):
        part ^= part >> 63 | np.iinfo(np.int64).min
        part.byteswap(inplace=True)
    words = bits.view(f"S{8 * bits.shape[1]}")[:, 0]
    order = words.argsort(kind="stable")
    ranked = words[order]
    new, inverse = np.append(True, ranked[1:] != ranked[:-1]), np.empty_like(order)
    inverse[order] = np.cumsum(new) - 1
    return order[new], inverse


def repeats_of(sample: Sample, rows: Rows) -> Repeats:
    """Measure how the real targets of `rows` differ where `sample` has merged them."""
    if len(rows.place) == len(sample):
        return Repeats(np.zeros(len(sample)), np.ones(len(sample)))
    distinct = np.unique(np.column_stack([rows.place, rows.targets]), axis=0)
    counts = np.bincount(distinct[:, 0].astype(int))
    squares = ((rows.targets - sample.targets[rows.place]) ** 2).sum(1)
    return Repeats(
        np.bincount(rows.place, rows.weights * squares) * (counts > 1),
        np.where(counts > 1, np.bincount(rows.place), 1.0),
    )


def at_marks(order: np.ndarray, lengths: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """Lay the rows end to end in `order`, and return those that `marks` fall on."""
    return order[np.searchsorted(np.cumsum(lengths[order]), marks)]


def by_class(targets: np.ndarray) -> Int[np.ndarray, " n"]:
    """Order rows by their likeliest class, and classes by where they first occur."""
    _, first, inverse = np.unique(targets.argmax(1), True, True)
    return np.argsort(first[inverse], kind="stable")
