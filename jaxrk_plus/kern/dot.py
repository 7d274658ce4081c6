"""Kernels of the inner product of two points."""

import abc
from numbers import Integral

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxrk_plus._arrays import cast_like
from jaxrk_plus.constraints import Frozen, NonNegative, Positive, constrained
from jaxrk_plus.kern.base import Kernel, isotropic, per_column
from jaxrk_plus.kern.rows import Points
from jaxrk_plus.kern.sparse import sparse_products
from jaxrk_plus.linalg import fence, matmul


class DotProductKernel(Kernel):
    r"""A kernel of the inner product $u^\top v$, where $u = (x - o)/\ell$.

    Args:
        length_scale: $\ell$: one number, or one per column. If it is left out,
            estimators standardise the columns and the core uses 1.
        origin: $o$, zero by default. It is never tuned.
    """

    length_scale: Float[ArrayLike, "*d"] | None = constrained(
        Positive, default=None, kw_only=True
    )
    origin: Float[ArrayLike, "*d"] | None = constrained(
        Frozen, default=None, kw_only=True
    )

    @abc.abstractmethod
    def profile(self, dot: Array) -> Array:
        """Return the kernel's value at each inner product."""

    def pairwise(self, x: Array, y: Array) -> Array:
        u, v = self._scaled(x), self._scaled(y)
        return self._value(matmul(u, v.T), _dots(u, u)[:, None], _dots(v, v))

    def paired(self, x: Array, y: Array) -> Array:
        u, v = self._scaled(x), self._scaled(y)
        return self._value(_dots(u, v), _dots(u, u), _dots(v, v))

    def on_products(self, dots: Array, xx: Array, yy: Array) -> Array:
        if self.origin is not None:
            raise ValueError(
                "RKHS elements take no origin. Subtract an element instead."
            )
        unit = isotropic(self.length_scale, dots, "length_scale") ** 2
        return self._value(dots / unit, xx / unit, yy / unit)

    def on_sparse(self, x: Points, y: Points | None, diag: bool) -> Array:
        scale = per_column(self.length_scale, x, "length_scale")
        origin = None if self.origin is None else per_column(self.origin, x, "origin")
        return self._value(*sparse_products(x, y, scale, origin, diag))

    def _value(self, dots: Array, xx: Array, yy: Array) -> Array:
        return self.profile(dots)

    def _scaled(self, x: Array) -> Array:
        origin = per_column(self.origin, x, "origin", default=0.0)
        return (x - origin) / per_column(self.length_scale, x, "length_scale")


class LinearKernel(DotProductKernel):
    r"""$k(x, y) = x^\top y$.

    >>> float(LinearKernel()([[1, 2]], [[3, 4]])[0, 0])
    11.0
    """

    def profile(self, dot: Array) -> Array:
        return dot


class PolynomialKernel(DotProductKernel):
    r"""$k(x, y) = (x^\top y + c)^p$.

    >>> float(PolynomialKernel(2, 1.0)([[1, 2]], [[3, 4]])[0, 0])
    144.0

    Args:
        degree: $p$, a positive integer.
        offset: $c \ge 0$.
    """

    degree: int = eqx.field(default=3, static=True)
    offset: Float[ArrayLike, ""] = constrained(NonNegative, default=1.0)

    def __check_init__(self) -> None:
        if not isinstance(self.degree, Integral) or self.degree < 1:
            raise ValueError(f"degree must be a positive integer, not {self.degree}.")

    def profile(self, dot: Array) -> Array:
        return (dot + cast_like(self.offset, dot)) ** int(self.degree)


class ArcSineKernel(DotProductKernel):
    r"""The kernel of a wide network with one hidden layer (Williams, 1998).

    $$k(x, y) = \arcsin\frac{x^\top y + w}
    {\sqrt{(\|x\|^2 + w + \frac12)(\|y\|^2 + w + \frac12)}}$$

    >>> print(f"{ArcSineKernel(0.5)([[0.0]])[0, 0]:.4f}")
    0.5236

    Args:
        offset: $w \ge 0$.
    """

    offset: Float[ArrayLike, ""] = constrained(NonNegative, default=1.0)

    def profile(self, dot: Array) -> Array:
        most = 1 - jnp.finfo(dot.dtype).eps
        return jnp.arcsin(jnp.clip(dot, -most, most))

    def _value(self, dots: Array, xx: Array, yy: Array) -> Array:
        offset = cast_like(self.offset, dots)
        first, second = (fence(lax.rsqrt(n + offset + 0.5)) for n in (xx, yy))
        return self.profile((dots + offset) * first * second)


def _dots(u: Array, v: Array) -> Array:
    return fence((u * v).sum(1))
