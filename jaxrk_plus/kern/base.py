"""What every kernel is, and how kernels combine."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float
from scipy.sparse import issparse

from jaxrk_plus._arrays import cast_like, is_traced, known_equal
from jaxrk_plus.constraints import NonNegative, check_constraints, constrained, unwrap
from jaxrk_plus.kern.points import (
    Elements,
    as_points,
    common_points,
    rounding_in_float32,
)
from jaxrk_plus.kern.rows import Points, SparseRows
from jaxrk_plus.kern.sparse import in_dense_blocks
from jaxrk_plus.linalg import product


class Kernel(eqx.Module):
    """A positive-semidefinite function of two points.

    Kernels are immutable pytrees whose leaves are their parameters. `k1 + k2`,
    `k1 * k2` and `10.0 * k` are kernels too. A subclass defines `pairwise`.
    """

    __array_ufunc__: ClassVar[None] = None  # Lets a NumPy number multiply a kernel.

    def __check_init__(self) -> None:
        check_constraints(self)

    @abc.abstractmethod
    def pairwise(
        self, x: Float[Array, "n d"], y: Float[Array, "m d"]
    ) -> Float[Array, "n m"]:
        """Evaluate one tile of the Gram matrix, in the precision of `x`."""

    def paired(
        self, x: Float[Array, "n d"], y: Float[Array, "n d"]
    ) -> Float[Array, " n"]:
        """Evaluate row i of `x` against row i of `y`."""
        with jax.default_matmul_precision("highest"):
            return jax.vmap(self.pairwise)(x[:, None], y[:, None])[:, 0, 0]

    def on_products(self, dots: Array, xx: Array, yy: Array) -> Array:
        """Evaluate the kernel on RKHS elements, from their inner products and norms.

        Args:
            dots: The inner products.
            xx: The squared norms of the first elements, broadcastable against `dots`.
            yy: Those of the second.
        """
        raise TypeError(
            f"{type(self).__name__} needs the columns of points, so it cannot take "
            "RKHS elements. Use a kernel of distances or inner products alone."
        )

    def on_sparse(self, x: Points, y: Points | None, diag: bool) -> Array:
        """Evaluate the kernel where `x` or `y` is sparse; `None` is `x` again.

        By default a few rows at a time are written out for `pairwise`.
        """
        y = x if y is None else y
        if diag:
            return in_dense_blocks(self.paired, x, y)
        return in_dense_blocks(
            lambda a: in_dense_blocks(lambda b: product(self.pairwise, b, a), y).T, x
        )

    def check_points(self, points: np.ndarray) -> None:
        """Raise `ValueError` if some of `points` lie outside the kernel's domain."""

    def resolution(self) -> Any:
        """The shortest length over which the kernel varies, or `None` if unknown."""
        return None

    def __call__(
        self,
        x: ArrayLike | Elements,
        y: ArrayLike | Elements | None = None,
        diag: bool = False,
    ) -> Float[Array, "n *m"]:
        """Return the Gram matrix of the rows of `x` and `y`.

        Args:
            x: Points, shaped (n, d), dense or sparse; or a vector of n RKHS elements.
            y: Points, shaped (m, d), or a vector; `x` by default.
            diag: Whether to return only the values of row i against row i.
        """
        if isinstance(x, Elements):
            return self.on_products(*x.products(x if y is None else y, diag))
        a = read_points(self, x, "x")
        b = a if y is None or y is x else read_points(self, y, "y")
        a, b = common_points(a, b)
        if diag and len(a) != len(b):
            raise ValueError(f"diag=True pairs rows, but got {len(a)} and {len(b)}.")
        if isinstance(a, SparseRows) or isinstance(b, SparseRows):
            return eqx.filter_jit(self.on_sparse)(a, None if a is b else b, diag)
        if diag:
            return eqx.filter_jit(self.paired)(a, b)
        return product(self.pairwise, a, None if known_equal(a, b) else b)

    def __add__(self, other: "Kernel") -> "Kernel":
        return SumKernel(self, other) if isinstance(other, Kernel) else NotImplemented

    def __radd__(self, zero: Any) -> "Kernel":
        return self if isinstance(zero, int) and zero == 0 else NotImplemented  # `sum`

    def __mul__(self, other: "Kernel | ArrayLike") -> "Kernel":
        if isinstance(other, Kernel):
            return ProductKernel(self, other)
        return ScaledKernel(self, other)

    __rmul__ = __mul__

    def __repr__(self) -> str:
        names = (f.name for f in dataclasses.fields(self) if f.name[0] != "_")
        values = ((name, getattr(self, name)) for name in names)
        shown = (
            f"{name}={_show(value)}" for name, value in values if value is not None
        )
        return f"{type(self).__name__}({', '.join(shown)})"


class CompositeKernel(Kernel):
    """A kernel built from other kernels."""

    def children(self, columns: np.ndarray) -> list[tuple[Kernel, np.ndarray]]:
        """List the kernels within, in field order, each with the `columns` it sees."""
        fields = (getattr(self, field.name) for field in dataclasses.fields(self))
        return [(child, columns) for child in fields if isinstance(child, Kernel)]


class ScaledKernel(CompositeKernel):
    """`amplitude * kernel`. The amplitude is a parameter like any other."""

    kernel: Kernel
    amplitude: Float[ArrayLike, ""] = constrained(NonNegative)

    def __check_init__(self) -> None:
        if jnp.ndim(self.amplitude):
            shape = jnp.shape(self.amplitude)
            raise ValueError(f"amplitude must be one number, but got shape {shape}.")

    def pairwise(self, x: Array, y: Array) -> Array:
        return cast_like(self.amplitude, x) * self.kernel.pairwise(x, y)

    def paired(self, x: Array, y: Array) -> Array:
        return cast_like(self.amplitude, x) * self.kernel.paired(x, y)

    def on_products(self, dots: Array, xx: Array, yy: Array) -> Array:
        return cast_like(self.amplitude, dots) * self.kernel.on_products(dots, xx, yy)

    def on_sparse(self, x: Points, y: Points | None, diag: bool) -> Array:
        values = self.kernel.on_sparse(x, y, diag)
        return cast_like(self.amplitude, values) * values

    def __repr__(self) -> str:
        return f"{_show(self.amplitude)} * {self.kernel!r}"


class _BinaryKernel(CompositeKernel):
    left: Kernel
    right: Kernel
    _operation: eqx.AbstractClassVar[Any]

    def pairwise(self, x: Array, y: Array) -> Array:
        return self._operation(self.left.pairwise(x, y), self.right.pairwise(x, y))

    def paired(self, x: Array, y: Array) -> Array:
        return self._operation(self.left.paired(x, y), self.right.paired(x, y))

    def on_products(self, dots: Array, xx: Array, yy: Array) -> Array:
        left, right = (k.on_products(dots, xx, yy) for k in (self.left, self.right))
        return self._operation(left, right)

    def on_sparse(self, x: Points, y: Points | None, diag: bool) -> Array:
        left, right = (k.on_sparse(x, y, diag) for k in (self.left, self.right))
        return self._operation(left, right)


class SumKernel(_BinaryKernel):
    """`left + right`."""

    _operation: ClassVar[Any] = staticmethod(jnp.add)

    def __repr__(self) -> str:
        return f"({self.left!r} + {self.right!r})"


class ProductKernel(_BinaryKernel):
    """`left * right`."""

    _operation: ClassVar[Any] = staticmethod(jnp.multiply)

    def __repr__(self) -> str:
        return f"{self.left!r} * {self.right!r}"


def summands(kernel: Kernel) -> list[Kernel]:
    """List the kernels that `kernel` is the sum of; or itself, if it is no sum."""
    if isinstance(kernel, SumKernel):
        return summands(kernel.left) + summands(kernel.right)
    return [kernel]


def parts(kernel: Any) -> list[Kernel]:
    """List the simple kernels that `kernel` is built from."""
    return [k for k in jax.tree.leaves(kernel, _is_part) if _is_part(k)]


def part_columns(kernel: Kernel, width: int) -> list[tuple[Kernel, np.ndarray]]:
    """List the `parts` of `kernel`, each with the columns it sees out of `width`."""

    def walk(node: Kernel, columns: np.ndarray) -> list:
        if not isinstance(node, CompositeKernel):
            return [(node, columns)]
        return [pair for child in node.children(columns) for pair in walk(*child)]

    return walk(kernel, np.arange(width))


def map_part_columns(
    function: Callable[[Any, np.ndarray], Kernel], kernel: Kernel, width: int
) -> Any:
    """Like `map_parts`, but `function` also gets the columns that the part sees."""
    seen = (columns for _, columns in part_columns(kernel, width))
    return map_parts(lambda part: function(part, next(seen)), kernel)


def read_points(kernel: Kernel, value: Any, name: str) -> Any:
    """Return `value` as `Points` on the device, if `kernel` can be trusted on them."""
    if issparse(value):
        value = SparseRows.of(value, name)
    if isinstance(value, SparseRows):
        on_host = isinstance(value.table.values, np.ndarray)
        return jax.device_put(value) if on_host else value
    points = as_points(value, name)
    if not isinstance(points, jax.Array):
        dtype = jax.dtypes.canonicalize_dtype(points.dtype)
        if dtype != points.dtype and float32_error(kernel, points) > 1e-3:
            raise ValueError(
                f"{name} needs more precision than float32: rounding would move points "
                "by a visible part of the kernel's length scale. Subtract the columns' "
                "means first, or work inside `with jax.enable_x64():`."
            )
        points = points.astype(dtype, copy=False)
    if not is_traced(points):
        check_domain(kernel, np.asarray(points))
    return points if isinstance(points, jax.Array) else jax.device_put(points)


def check_domain(kernel: Kernel, points: Any) -> None:
    """Raise `ValueError` if a part of `kernel` cannot take its columns."""
    if issparse(points):  # Its extremes stand for it.
        points = np.vstack([points.min(0).toarray(), points.max(0).toarray()])
    for part, columns in part_columns(kernel, points.shape[1]):
        part.check_points(_columns_of(points, columns))


def float32_error(kernel: Kernel, points: np.ndarray) -> float:
    """How far float32 moves `points` at most, in the lengths that `kernel` resolves."""
    return max(
        rounding_in_float32(_columns_of(points, columns), part.resolution())
        for part, columns in part_columns(kernel, points.shape[1])
    )


def _columns_of(points: np.ndarray, columns: np.ndarray) -> np.ndarray:
    whole = np.array_equal(columns, np.arange(points.shape[1]))
    return points if whole else points[:, columns]


def map_parts(function: Callable[[Any], Kernel], kernel: Any) -> Any:
    """Replace each of the `parts` of `kernel` by its image under `function`."""
    return jax.tree.map(
        lambda k: function(k) if _is_part(k) else k, kernel, is_leaf=_is_part
    )


def per_column(value: Any, x: Points, name: str, default: float = 1.0) -> Array:
    """Return a parameter that has one value, or one for each column of `x`."""
    array = cast_like(default if value is None else value, x)
    if array.shape not in ((), (1,), x.shape[1:]):
        raise ValueError(
            f"{name} has shape {array.shape}, but the points have {x.shape[1]} "
            "columns. Give one number, or one per column."
        )
    return array


def isotropic(value: Any, like: Array, name: str) -> Array:
    """Return a parameter that must have one value, because elements have no columns."""
    array = cast_like(1.0 if value is None else value, like)
    if array.size != 1:
        raise ValueError(
            f"{name} has shape {array.shape}, but RKHS elements have no columns. Give "
            "one number."
        )
    return array.reshape(())


def _is_part(node: Any) -> bool:
    return isinstance(node, Kernel) and not isinstance(node, CompositeKernel)


def _show(value: Any) -> str:
    if isinstance(value, dict):
        return f"dict({', '.join(f'{k}={_show(v)}' for k, v in unwrap(value).items())})"
    if isinstance(value, np.ndarray | np.floating | jax.Array) and not is_traced(value):
        return np.array2string(
            np.asarray(value),
            separator=", ",
            threshold=8,
            max_line_width=999,
            formatter={"float": "{:.4g}".format},
        )
    return getattr(value, "__name__", None) or repr(value)
