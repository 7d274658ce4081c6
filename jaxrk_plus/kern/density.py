"""Kernels that are probability densities, so that elements are mixtures."""

import abc
import math
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxrk_plus._arrays import as_real, cast_like, is_traced
from jaxrk_plus.constraints import Interval, constrained
from jaxrk_plus.kern.base import Kernel, ScaledKernel, per_column
from jaxrk_plus.kern.stationary import GaussianKernel, LaplaceKernel, StationaryKernel


class DensityKernel(StationaryKernel):
    r"""A kernel for which $k(x, \cdot)$ is the density of $x$ plus noise of mean 0."""

    @abc.abstractmethod
    def log_height(self, like: Float[Array, "n d"]) -> Float[Array, ""]:
        """Return the logarithm of the factor that makes `profile` integrate to one."""

    @abc.abstractmethod
    def var(self, d: int | None = None) -> Float[Array, " d"]:
        """Return the noise's variance in each of d columns.

        By default d is the number of length scales.
        """

    @abc.abstractmethod
    def sample(
        self, key: PRNGKeyArray, n: int, d: int | None = None
    ) -> Float[Array, "n d"]:
        """Draw the noise n times."""

    def std(self, d: int | None = None) -> Float[Array, " d"]:
        """Return the square root of `var`."""
        return jnp.sqrt(self.var(d))

    def check_points(self, points: np.ndarray) -> None:
        height = self.log_height(jnp.zeros((1, max(points.shape[1], 1))))
        if not is_traced(height) and abs(height) > -0.8 * np.log(
            np.finfo(points.dtype).tiny
        ):
            raise ValueError(
                f"The density's height, exp({height:.0f}), is out of range in "
                f"{points.dtype}. Rescale the columns, work inside `with "
                "jax.enable_x64():`, or use GaussianKernel, whose height is 1."
            )

    def pairwise(self, x: Array, y: Array) -> Array:
        return jnp.exp(self.log_height(x)) * super().pairwise(x, y)

    def paired(self, x: Array, y: Array) -> Array:
        return jnp.exp(self.log_height(x)) * super().paired(x, y)

    def on_products(self, dots: Array, xx: Array, yy: Array) -> Array:
        unit_height = super().on_products(dots, xx, yy)
        return unit_height * jnp.exp(self.log_height(jnp.zeros((1, 1), dots.dtype)))


class GenGaussKernel(DensityKernel):
    r"""The generalised Gaussian density $c\exp(-s^\beta)$, with $s = \|(x-y)/\ell\|$.

    In $d$ columns, $c = \beta\,\Gamma(d/2)/(2\pi^{d/2}\,\Gamma(d/\beta)\prod_j\ell_j)$.
    On RKHS elements, $d$ counts as 1.

    >>> normal = GenGaussKernel.gaussian(2.0)
    >>> print(f"{normal([[0.0]])[0, 0]:.4f} {normal.std()[0]:.1f}")
    0.1995 2.0

    Args:
        length_scale: $\ell$: one number, or one per column.
        shape: $\beta$, in (0, 2]. Tuning leaves a shape of exactly 2 alone.
    """

    shape: Float[ArrayLike, ""] = constrained(partial(Interval, low=0, high=2))
    _cusp: bool = eqx.field(static=True, default=True)

    def __init__(self, length_scale: ArrayLike, shape: ArrayLike) -> None:
        if length_scale is None:
            raise ValueError("length_scale must be given, in the units of the points.")
        known = None if is_traced(shape) else np.asarray(shape)
        if jnp.ndim(shape) or (known is not None and not 0 < known <= 2):
            raise ValueError(f"shape must be one number in (0, 2], but got {shape}.")
        self.length_scale, self.shape = length_scale, shape
        self._cusp = bool(known != 2)

    @classmethod
    def gaussian(cls, deviation: ArrayLike) -> "GenGaussKernel":
        """The normal density with this standard deviation."""
        return cls(math.sqrt(2) * as_real(deviation, "deviation"), 2.0)

    @classmethod
    def laplace(cls, length_scale: ArrayLike) -> "GenGaussKernel":
        """The density proportional to `LaplaceKernel(length_scale)`."""
        return cls(length_scale, 1.0)

    @property
    def has_cusp(self) -> bool:
        return self._cusp

    def profile(self, squared: Array) -> Array:
        shape, apart = cast_like(self.shape, squared), squared > 0
        power = jnp.exp(shape / 2 * jnp.log(jnp.where(apart, squared, 1)))
        # Only the normal density has a curvature where two points meet.
        return jnp.exp(-jnp.where(apart, power, squared * (shape == 2)))

    def log_height(self, like: Array) -> Array:
        d, shape = like.shape[1], cast_like(self.shape, like)
        scale = per_column(self.length_scale, like, "length_scale")
        sphere = math.log(2) + d / 2 * math.log(math.pi) - math.lgamma(d / 2)
        return jnp.log(shape) - gammaln(d / shape) - sphere - d * jnp.log(scale).mean()

    def var(self, d: int | None = None) -> Array:
        scale = self._scales(d)
        d, shape = len(scale), cast_like(self.shape, scale)
        return scale**2 * jnp.exp(gammaln((d + 2) / shape) - gammaln(d / shape)) / d

    def sample(self, key: PRNGKeyArray, n: int, d: int | None = None) -> Array:
        scale, (first, second) = self._scales(d), jax.random.split(key)
        d, shape = len(scale), cast_like(self.shape, scale)
        direction = jax.random.normal(first, (n, d), scale.dtype)
        direction /= jnp.linalg.norm(direction, axis=1, keepdims=True)
        radius = jax.random.gamma(second, d / shape, (n, 1), scale.dtype) ** (1 / shape)
        return scale * radius * direction

    def _scales(self, d: int | None) -> Array:
        scale = jnp.asarray(self.length_scale)
        like = jnp.ones((1, d or scale.size), scale.dtype)
        return like[0] * per_column(scale, like, "length_scale")


def as_density(kernel: Kernel) -> DensityKernel:
    """Return the density that `kernel` is a multiple of."""
    if isinstance(kernel, ScaledKernel):
        return as_density(kernel.kernel)
    if isinstance(kernel, DensityKernel):
        return kernel
    if isinstance(kernel, GaussianKernel | LaplaceKernel):
        scale = 1.0 if kernel.length_scale is None else kernel.length_scale
        if isinstance(kernel, GaussianKernel):
            return GenGaussKernel.gaussian(scale)
        return GenGaussKernel.laplace(scale)
    raise TypeError(
        f"{kernel!r} is not a density, so its elements have no moments or samples. Use "
        "GenGaussKernel, GaussianKernel or LaplaceKernel."
    )
