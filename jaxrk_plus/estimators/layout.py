"""How rows of numbers make up the inputs: one each, in bags, or as any RKHS vector.

An estimator sees every kind of input as one kernel, one table of points and a layout.
So scaling the columns and tuning the kernel need no code for each kind.
"""

import abc
import itertools
import operator
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import issparse

from jaxrk_plus._arrays import in_dtype
from jaxrk_plus.kern import (
    ColumnKernel,
    Kernel,
    NestedKernel,
    ProductKernel,
    ScaledKernel,
    SumKernel,
)
from jaxrk_plus.kern.rows import Rows, SparseRows
from jaxrk_plus.reduce import SparseReduce, Take
from jaxrk_plus.reduce.algebra import Chain
from jaxrk_plus.reduce.base import apply_all
from jaxrk_plus.rkhs import CombVec, FiniteVec, Vec, precomputed
from jaxrk_plus.rkhs.bags import nested_levels

Points = Any  # A NumPy array, or a SciPy CSR array.


class Layout(eqx.Module):
    """A vector without its kernel and its points."""

    reduce: Chain = ()

    @abc.abstractmethod
    def vector(self, kernel: Kernel, points: Any) -> Vec:
        """Put the kernel and the points back."""

    @abc.abstractmethod
    def _atom_keys(self, points: Points) -> np.ndarray:
        """Rows that are equal only for equal atoms."""

    @property
    def plain(self) -> bool:
        """Whether each point is one input."""
        return False

    def keys(self, points: Points) -> np.ndarray:
        """Return rows that two inputs share only if they are equal."""
        atoms = self._atom_keys(points)
        if not self.reduce:
            return atoms
        distinct, inverse = np.unique(atoms, return_inverse=True, axis=0)
        marks = np.random.default_rng(0).normal(size=(len(distinct), 4))[inverse]
        with jax.enable_x64():
            return np.asarray(apply_all(self.reduce, marks)).astype(np.float32)

    def take(
        self, points: Points, index: Int[np.ndarray, " m"]
    ) -> tuple[Points, "Layout"]:
        """Return the inputs at `index`."""
        return points, replace(self, reduce=(*self.reduce, Take(index)))

    def padded(self, points: Points, count: int, size: int) -> tuple[Points, "Layout"]:
        """Follow the `count` inputs with any others, up to `size` in all."""
        return self.take(points, np.arange(size) % count)


class Flat(Layout):
    """A kernel at the points, or at the first `rows` of them if a table is shared."""

    rows: int | None = eqx.field(static=True, default=None)

    @property
    def plain(self) -> bool:
        return not self.reduce and self.rows is None

    def vector(self, kernel: Kernel, points: Any) -> Vec:
        if self.rows is None:
            return FiniteVec(kernel, points, self.reduce)
        column, rescale = _unscaled(kernel)
        own = points[: self.rows, np.array(column.columns)]
        return FiniteVec(rescale(column.kernel), own, self.reduce)

    def take(self, points: Points, index: np.ndarray) -> tuple[Points, Layout]:
        return (points[index], self) if self.plain else super().take(points, index)

    def _atom_keys(self, points: Points) -> np.ndarray:
        return _ranks(points) if issparse(points) else points[: self.rows]


class Precomputed(Flat):
    """Points that are the numbers of rows of a kernel matrix."""

    table: Float[np.ndarray, "n n"] = eqx.field(kw_only=True)

    @property
    def plain(self) -> bool:
        return False

    def vector(self, kernel: Kernel, points: Any) -> Vec:
        return precomputed(self.table, kernel)[points[:, 0].astype(np.int32)].compact()

    def take(self, points: Points, index: np.ndarray) -> tuple[Points, Layout]:
        return points[index], self

    def _atom_keys(self, points: Points) -> np.ndarray:
        return self.table[points[:, 0].astype(int)]


class Bags(Flat):
    """The means of consecutive runs of the points."""

    @classmethod
    def of(cls, sizes: np.ndarray) -> "Bags":
        return cls((SparseReduce.from_sizes(sizes),))

    @property
    def sizes(self) -> Int[np.ndarray, " m"]:
        return np.bincount(self.reduce[0].element)  # type: ignore[attr-defined]

    def take(self, points: Points, index: np.ndarray) -> tuple[Points, Layout]:
        sizes = self.sizes[index]
        shifts = np.cumsum(self.sizes)[index] - np.cumsum(sizes)
        return points[np.arange(sizes.sum()) + np.repeat(shifts, sizes)], Bags.of(sizes)

    def padded(self, points: Points, count: int, size: int) -> tuple[Points, Layout]:
        if size == count:
            return points, self
        # The extra bags also bring the number of points up to a common one.
        least = len(points) + size - count
        total = least + -least % max(64, 2 ** (least.bit_length() - 3))
        extra = np.diff(np.linspace(len(points), total, size - count + 1).astype(int))
        return points[np.arange(total) % len(points)], Bags.of(
            np.append(self.sizes, extra)
        )


class Nested(Layout):
    """The outer kernel of a `NestedKernel`, at the elements that `inner` makes."""

    inner: Layout = eqx.field(kw_only=True)

    def vector(self, kernel: Kernel, points: Any) -> Vec:
        inner, outer = nested_levels(kernel)  # type: ignore[misc]
        return FiniteVec(outer, self.inner.vector(inner, points), self.reduce)

    def take(self, points: Points, index: np.ndarray) -> tuple[Points, Layout]:
        if self.reduce:
            return super().take(points, index)
        points, inner = self.inner.take(points, index)
        return points, Nested(inner=inner)

    def padded(self, points: Points, count: int, size: int) -> tuple[Points, Layout]:
        if self.reduce:
            return super().padded(points, count, size)
        points, inner = self.inner.padded(points, count, size)
        return points, Nested(inner=inner)

    def _atom_keys(self, points: Points) -> np.ndarray:
        return self.inner.keys(points)


class Paired(Layout):
    """A `CombVec`, for a sum or a product of two kernels on columns of their own."""

    halves: tuple[Layout, Layout] = eqx.field(kw_only=True)
    split: int = eqx.field(kw_only=True, static=True)

    def vector(self, kernel: Kernel, points: Any) -> Vec:
        pair, rescale = _unscaled(kernel)
        added = isinstance(pair, SumKernel)
        return CombVec(
            self.halves[0].vector(rescale(pair.left), points),
            self.halves[1].vector(rescale(pair.right) if added else pair.right, points),
            operator.add if added else operator.mul,
            self.reduce,
        )

    def _atom_keys(self, points: Points) -> np.ndarray:
        first, second = self.halves
        return np.hstack(
            [first.keys(points[:, : self.split]), second.keys(points[:, self.split :])]
        )


def kernel_of(vector: Any, column: int | None = None) -> Kernel:
    """Return the one kernel that describes `vector`'s space.

    Args:
        vector: The vector.
        column: Where its columns start, if it is only a part of a `CombVec`.
    """
    if isinstance(vector, CombVec):
        if vector.operation not in (operator.add, operator.mul):
            raise ValueError(
                "Estimators take a CombVec of jnp.add or jnp.multiply only."
            )
        start = column or 0
        halves = kernel_of(vector.vR, start), kernel_of(
            vector.vL, start + vector.vR.n_columns
        )
        return (SumKernel if vector.operation is operator.add else ProductKernel)(
            *halves
        )
    if isinstance(vector.insp_pts, Vec):
        return NestedKernel(kernel_of(vector.insp_pts, column), vector.k)
    if column is None:
        return vector.k
    return ColumnKernel(vector.k, range(column, column + vector.n_columns))


def in_space_of(features: Any, points: Any, layout: Layout) -> Vec:
    """Return new inputs as a vector in the space of `features`."""
    if layout.plain:
        return features.embed(points)
    if isinstance(layout, Bags) and isinstance(features.insp_pts, Vec):
        layout = Nested(inner=layout)
    return layout.vector(kernel_of(features), points)


def as_pytree(points: Points, coarse: bool = False) -> Any:
    """Return the points in a form that `jit` takes."""
    return SparseRows.of(points, coarse=coarse) if issparse(points) else points


def take_apart(vector: Any, shared: bool = False) -> tuple[Points, Layout]:
    """Return the points of `vector`, and the layout that makes it from `kernel_of` it.

    The halves of a `CombVec` stand side by side, and the shorter one is repeated.
    """
    reduce = in_dtype(vector.reduce, np.float64)
    if isinstance(vector, CombVec):
        (a, first), (b, second) = (take_apart(v, True) for v in (vector.vR, vector.vL))
        rows = np.arange(max(len(a), len(b)))
        points = np.hstack([a[rows % len(a)], b[rows % len(b)]])
        return points, Paired(reduce, halves=(first, second), split=a.shape[1])
    if isinstance(vector.insp_pts, Vec):
        points, inner = take_apart(vector.insp_pts, shared)
        return points, Nested(reduce, inner=inner)
    if isinstance(rows := vector.insp_pts, Rows):
        if shared or not isinstance(rows, SparseRows):
            raise ValueError(
                "Estimators take no precomputed vector, and no CombVec of sparse rows. "
                "Use kernel='precomputed', or one sparse table with ColumnKernels."
            )
        return rows.to_scipy().astype(float), Flat(reduce)
    return np.asarray(vector.insp_pts, float), Flat(
        reduce, vector.n_atoms if shared else None
    )


def _ranks(points: Any) -> Float[np.ndarray, "n 1"]:
    """Number the distinct rows of a sparse table in the order that dense ones sort."""
    # Where two rows first differ, a positive entry beats none, which beats a negative.
    bits = points.data.astype(float).view(np.int64)
    place = (points.shape[1] - points.indices) * np.sign(points.data).astype(np.int64)
    words = np.column_stack([place, bits ^ (bits >> 63) & np.iinfo(np.int64).max])
    text = (words ^ np.iinfo(np.int64).min).astype(">i8").tobytes()
    spans = itertools.pairwise((16 * points.indptr.astype(np.int64)).tolist())
    rows = np.array([text[a:b] + b"\x80" for a, b in spans], object)
    return np.unique(rows, return_inverse=True)[1][:, None].astype(float)


def _unscaled(kernel: Any) -> tuple[Any, Any]:
    """Return `kernel` without its amplitude, and a function that puts it on another."""
    if isinstance(kernel, ScaledKernel):
        return kernel.kernel, lambda other: ScaledKernel(other, kernel.amplitude)
    return kernel, lambda other: other
