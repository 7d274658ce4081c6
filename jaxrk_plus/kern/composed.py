"""Kernels that show their points to another kernel in part, or in another space."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrk_plus._arrays import cast_like
from jaxrk_plus.kern.base import CompositeKernel, Kernel
from jaxrk_plus.kern.dot import LinearKernel
from jaxrk_plus.kern.rows import Points, SparseRows
from jaxrk_plus.kern.sparse import in_dense_blocks
from jaxrk_plus.kern.stationary import GaussianKernel


class ColumnKernel(CompositeKernel):
    """`kernel` on some of the columns. Multiply or add several to split the columns.

    >>> k = ColumnKernel(LinearKernel(), [0, 1]) * ColumnKernel(LinearKernel(), 2)
    >>> float(k([[1, 2, 3]])[0, 0])
    45.0

    Args:
        kernel: The kernel, whose own columns are those listed.
        columns: A column's number, or several, such as `range(2, 5)`.
    """

    kernel: Kernel
    columns: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, kernel: Kernel, columns: Any) -> None:
        numbers = np.atleast_1d(columns)
        if numbers.ndim != 1 or numbers.dtype.kind not in "iu" or not len(numbers):
            raise ValueError(
                f"columns must be column numbers, such as range(3), not {columns!r}."
            )
        self.kernel = checked_kernel(kernel, "kernel")
        self.columns = tuple(numbers.tolist())

    def pairwise(self, x: Array, y: Array) -> Array:
        return self.kernel.pairwise(self._picked(x), self._picked(y))

    def paired(self, x: Array, y: Array) -> Array:
        return self.kernel.paired(self._picked(x), self._picked(y))

    def on_sparse(self, x: Points, y: Points | None, diag: bool) -> Array:
        columns = self._picked(np.arange(x.shape[1]))
        if len(set(columns)) < len(columns):
            return super().on_sparse(x, y, diag)

        def picked(rows: Any) -> Any:
            if not isinstance(rows, SparseRows):
                return rows[:, columns]
            some = rows.with_columns(columns)
            return in_dense_blocks(jnp.asarray, some) if len(columns) <= 256 else some

        return self.kernel(picked(x), None if y is None else picked(y), diag)

    def children(self, columns: np.ndarray) -> list[tuple[Kernel, np.ndarray]]:
        return [(self.kernel, self._picked(columns))]

    def _picked(self, x: Any) -> Any:
        width = x.shape[-1]
        if outside := [j for j in self.columns if not -width <= j < width]:
            raise ValueError(
                f"The kernel uses column {outside[0]}, but the points have {width} "
                "columns."
            )
        return x[..., np.array(self.columns)]


class FeatureMapKernel(Kernel):
    r"""$k(f(x), f(y))$, which is $f(x)^\top f(y)$ by default.

    >>> float(FeatureMapKernel(lambda x: x**2)([[1, 2]], [[3, 4]])[0, 0])
    73.0

    Args:
        feature_map: $f$: a JAX function from one point, shaped (d,), to its features.
            If it is a pytree, such as an Equinox network, its arrays are parameters of
            the kernel.
        kernel: $k$, on the features.
    """

    params: Any
    kernel: Kernel
    _structure: Any = eqx.field(static=True)

    def __init__(self, feature_map: Callable, kernel: Kernel | None = None) -> None:
        if not callable(feature_map):
            raise TypeError(f"feature_map must be a function, not {feature_map!r}.")
        self.params, rest = eqx.partition(feature_map, eqx.is_array)
        self.kernel = (
            LinearKernel() if kernel is None else checked_kernel(kernel, "kernel")
        )
        leaves, structure = jax.tree.flatten(rest)
        self._structure = tuple(leaves), structure

    @property
    def feature_map(self) -> Callable:
        """$f$, with the current parameters."""
        leaves, structure = self._structure
        return eqx.combine(self.params, structure.unflatten(leaves))

    def features(self, x: Array) -> Array:
        """Return the features of each row of `x`, in its precision."""
        function = jax.tree.map(
            lambda leaf: cast_like(leaf, x) if eqx.is_inexact_array(leaf) else leaf,
            self.feature_map,
        )
        with jax.default_matmul_precision("highest"):
            return jax.vmap(lambda point: cast_like(function(point), x).ravel())(x)

    def pairwise(self, x: Array, y: Array) -> Array:
        return self.kernel.pairwise(self.features(x), self.features(y))

    def paired(self, x: Array, y: Array) -> Array:
        return self.kernel.paired(self.features(x), self.features(y))

    def __repr__(self) -> str:
        name = getattr(self.feature_map, "__name__", type(self.feature_map).__name__)
        return f"FeatureMapKernel({name}, {self.kernel!r})"


class NestedKernel(CompositeKernel):
    """`outer` on the embeddings that `inner` makes: a kernel for bags of points.

    Give it to `jaxrk_plus.rkhs.embed_bags`, or to an estimator with a list of bags. On
    plain points it treats each as a bag of one.

    Args:
        inner: The kernel on points.
        outer: A kernel of distances or inner products, with one length scale;
            `GaussianKernel()` by default.
    """

    inner: Kernel
    outer: Kernel

    def __init__(self, inner: Kernel, outer: Kernel | None = None) -> None:
        self.inner = checked_kernel(inner, "inner")
        self.outer = (
            GaussianKernel() if outer is None else checked_kernel(outer, "outer")
        )
        check_takes_elements(self.outer)

    def pairwise(self, x: Array, y: Array) -> Array:
        xx, yy = self.inner.paired(x, x), self.inner.paired(y, y)
        return self.outer.on_products(self.inner.pairwise(x, y), xx[:, None], yy)

    def paired(self, x: Array, y: Array) -> Array:
        pairs = (x, y), (x, x), (y, y)
        return self.outer.on_products(*(self.inner.paired(*pair) for pair in pairs))

    def children(self, columns: np.ndarray) -> list[tuple[Kernel, np.ndarray]]:
        return [(self.inner, columns), (self.outer, columns[:0])]


def checked_kernel(kernel: Any, name: str) -> Kernel:
    """Return `kernel`, or raise `TypeError` if it is not one."""
    if not isinstance(kernel, Kernel):
        raise TypeError(
            f"{name} must be a Kernel, but got {kernel!r}. Wrap a function in "
            "FunctionKernel."
        )
    return kernel


def check_takes_elements(kernel: Kernel) -> None:
    """Raise unless `kernel` depends only on distances and inner products."""
    number = jax.ShapeDtypeStruct((), np.float32)
    eqx.filter_eval_shape(kernel.on_products, number, number, number)
