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

from jaxrk_plus._arrays import cast_like, is_traced, known_equal
from jaxrk_plus.constraints import NonNegative, check_constraints, constrained, unwrap
from jaxrk_plus.kern.points import as_points, common_points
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

    def resolution(self) -> Any:
        """The shortest length over which the kernel varies, or `None` if unknown."""
        return None

    def __call__(
        self, x: ArrayLike, y: ArrayLike | None = None, diag: bool = False
    ) -> Float[Array, "n *m"]:
        """Return the Gram matrix of the rows of `x` and `y`.

        Args:
            x: Points, shaped (n, d).
            y: Points, shaped (m, d); `x` by default.
            diag: Whether to return only the values of row i against row i.
        """
        x = as_points(x, "x", self.resolution())
        y = x if y is None else as_points(y, "y", self.resolution())
        x, y = common_points(x, y)
        if not diag:
            return product(self.pairwise, x, None if known_equal(x, y) else y)
        if len(x) != len(y):
            raise ValueError(f"diag=True pairs rows, but got {len(x)} and {len(y)}.")
        return eqx.filter_jit(self.paired)(x, y)

    def __add__(self, other: "Kernel") -> "Kernel":
        return SumKernel(self, other) if isinstance(other, Kernel) else NotImplemented

    def __mul__(self, other: "Kernel | ArrayLike") -> "Kernel":
        if isinstance(other, Kernel):
            return ProductKernel(self, other)
        return ScaledKernel(self, other)

    __rmul__ = __mul__

    def __repr__(self) -> str:
        values = ((f.name, getattr(self, f.name)) for f in dataclasses.fields(self))
        shown = (
            f"{name}={_show(value)}" for name, value in values if value is not None
        )
        return f"{type(self).__name__}({', '.join(shown)})"


class CompositeKernel(Kernel):
    """A kernel built from other kernels on the same points."""

    def resolution(self) -> Any:
        known = [r for part in parts(self) if (r := part.resolution()) is not None]
        if len(sizes := {np.size(r) for r in known} - {1}) > 1:
            raise ValueError(
                f"The kernel's parts expect {sorted(sizes)} columns at once."
            )
        return np.min(np.broadcast_arrays(*known), 0) if known else None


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


def parts(kernel: Any) -> list[Kernel]:
    """List the kernels that `kernel` adds, multiplies or scales."""
    return [k for k in jax.tree.leaves(kernel, _is_part) if _is_part(k)]


def map_parts(function: Callable[[Any], Kernel], kernel: Any) -> Any:
    """Replace each of the `parts` of `kernel` by its image under `function`."""
    return jax.tree.map(
        lambda k: function(k) if _is_part(k) else k, kernel, is_leaf=_is_part
    )


def per_column(value: Any, x: Array, name: str, default: float = 1.0) -> Array:
    """Return a parameter that has one value, or one for each column of `x`."""
    array = cast_like(default if value is None else value, x)
    if array.shape not in ((), (1,), x.shape[1:]):
        raise ValueError(
            f"{name} has shape {array.shape}, but the points have {x.shape[1]} "
            "columns. Give one number, or one per column."
        )
    return array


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
