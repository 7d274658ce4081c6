r"""Kernels of the scaled distance $s = \|(x - y)/\ell\|$."""

import abc
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxrk_plus._arrays import cast_like, is_traced
from jaxrk_plus.constraints import Positive, Real, constrained
from jaxrk_plus.kern.base import Kernel, isotropic, per_column
from jaxrk_plus.kern.rows import Points
from jaxrk_plus.kern.sparse import look_equal, sparse_products
from jaxrk_plus.linalg import fence, squared_distances, squared_distances_from_products


class StationaryKernel(Kernel):
    r"""A kernel that depends only on $s^2 = \|(x - y)/\ell\|^2$.

    A subclass defines `profile` and inherits fast, accurate distances.

    Args:
        length_scale: $\ell$, in the units of the points: one number, or one per
            column. If it is left out, estimators choose it and the core uses 1.
    """

    length_scale: Float[ArrayLike, "*d"] | None = constrained(Positive, default=None)

    @abc.abstractmethod
    def profile(self, squared: Array) -> Array:
        """Return the kernel's value at each squared scaled distance."""

    @property
    def has_cusp(self) -> bool:
        """Whether the profile falls from zero like $s$, not like $s^2$."""
        return False

    def pairwise(self, x: Array, y: Array) -> Array:
        scale = per_column(self.length_scale, x, "length_scale")
        return self.profile(squared_distances(x, y, scale, cusp=self.has_cusp))

    def paired(self, x: Array, y: Array) -> Array:
        scale = per_column(self.length_scale, x, "length_scale")
        return self.profile(fence(jnp.sum(((x - y) / scale) ** 2, 1)))

    def on_products(self, dots: Array, xx: Array, yy: Array) -> Array:
        scale = isotropic(self.length_scale, dots, "length_scale")
        return self.profile(squared_distances_from_products(dots, xx, yy) / scale**2)

    def on_sparse(self, x: Points, y: Points | None, diag: bool) -> Array:
        scale = per_column(self.length_scale, x, "length_scale")
        dots, xx, yy = sparse_products(x, y, scale, None, diag)
        if diag and y is None:
            return self.profile(jnp.zeros_like(dots))
        squared = squared_distances_from_products(dots, xx, yy)
        # Centring would fill the rows, so near ones far from zero cannot be told apart.
        noise = jnp.finfo(dots.dtype).eps * (xx + yy)
        lost = (noise > 1e-3) & (squared < 100 + 100 * noise)
        lost &= (squared > 0) | ~look_equal(x, y, scale, diag)
        return jnp.where(lost, jnp.nan, self.profile(squared))

    def resolution(self) -> Any:
        if self.length_scale is None:
            return 1.0
        return None if is_traced(self.length_scale) else np.asarray(self.length_scale)


class GaussianKernel(StationaryKernel):
    r"""$k(x, y) = \exp(-s^2/2)$ with $s = \|(x - y)/\ell\|$.

    >>> print(f"{GaussianKernel(2.0)([[0.0]], [[2.0]])[0, 0]:.4f}")
    0.6065
    """

    def profile(self, squared: Array) -> Array:
        return jnp.exp(-0.5 * squared)


class LaplaceKernel(StationaryKernel):
    r"""$k(x, y) = \exp(-s)$ with the Euclidean distance $s = \|(x - y)/\ell\|$.

    It has a cusp where two points meet; its gradient there is taken as zero.

    >>> print(f"{LaplaceKernel(1.0)([[0.0, 0.0]], [[3.0, 4.0]])[0, 0]:.4f}")
    0.0067
    """

    @property
    def has_cusp(self) -> bool:
        return True

    def profile(self, squared: Array) -> Array:
        return _matern(0.5, squared)


class MaternKernel(StationaryKernel):
    r"""The Matérn kernel of smoothness $\nu$, with $t = \sqrt{2\nu}\,\|(x-y)/\ell\|$.

    It is $e^{-t}$, $(1 + t)e^{-t}$ and $(1 + t + t^2/3)e^{-t}$ for `nu` 0.5, 1.5 and
    2.5.

    >>> print(f"{MaternKernel(1.0, nu=1.5)([[0.0, 0.0]], [[1.0, 1.0]])[0, 0]:.4f}")
    0.2978
    """

    nu: float = eqx.field(default=1.5, static=True)

    def __check_init__(self) -> None:
        if self.nu not in (0.5, 1.5, 2.5):
            raise ValueError(f"nu must be 0.5, 1.5 or 2.5, but got {self.nu}.")

    @property
    def has_cusp(self) -> bool:
        return self.nu == 0.5

    def profile(self, squared: Array) -> Array:
        return _matern(self.nu, squared)


class SpikeKernel(StationaryKernel):
    r"""`spike` where $s \le 1$, with $s = \|(x - y)/\ell\|$, and `non_spike` beyond.

    It is generally indefinite, so it suits smoothing and counting, but not models.

    >>> SpikeKernel(1.5)([[0.0]], [[1.0], [2.0]]).tolist()
    [[1.0, 0.0]]
    """

    spike: Float[ArrayLike, ""] = constrained(Real, default=1.0)
    non_spike: Float[ArrayLike, ""] = constrained(Real, default=0.0)

    def profile(self, squared: Array) -> Array:
        near, far = cast_like(self.spike, squared), cast_like(self.non_spike, squared)
        # A point on the threshold is inside, however its distance was rounded.
        return jnp.where(squared <= 1 + 1024 * jnp.finfo(squared.dtype).eps, near, far)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _matern(nu: float, squared: Array) -> Array:
    t = jnp.sqrt(2 * nu * squared)
    return (1 if nu == 0.5 else 1 + t if nu == 1.5 else 1 + t + t * t / 3) * jnp.exp(-t)


@_matern.defjvp
def _matern_jvp(nu: float, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # The slope of one order is the order below, so no square root is differentiated
    # at zero and the curvature at coincident points comes out right.
    (squared,) = primals
    value = _matern(nu, squared)
    if nu == 0.5:
        apart = squared > 0
        slope = (
            -value / 2 * jnp.where(apart, lax.rsqrt(jnp.where(apart, squared, 1)), 0)
        )
    else:
        slope = -nu / (2 * nu - 2) * _matern(nu - 1, squared * nu / (nu - 1))
    return value, slope * tangents[0]
