"""The periodic kernel."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxrk_plus._arrays import is_traced
from jaxrk_plus.constraints import Positive, constrained
from jaxrk_plus.kern.base import Kernel, per_column
from jaxrk_plus.linalg import squared_distances


class PeriodicKernel(Kernel):
    r"""$k(x, y) = \exp(-2\sum_j \sin^2(\pi(x_j - y_j)/p_j)/\ell_j^2)$.

    Summing over columns, not taking the sine of a Euclidean distance, keeps it
    positive definite in any dimension.

    >>> print(f"{PeriodicKernel(7.0, 1.0)([[1.0]], [[15.0]])[0, 0]:.4f}")
    1.0000

    Args:
        period: $p$, in the units of the points: one number, or one per column.
        length_scale: $\ell$, which has no unit. If it is left out, estimators choose
            it and the core uses 1.
    """

    period: Float[ArrayLike, "*d"] = constrained(Positive)
    length_scale: Float[ArrayLike, "*d"] | None = constrained(Positive, default=None)

    def __check_init__(self) -> None:
        if self.period is None:
            raise ValueError("period must be given, in the units of the points.")

    def pairwise(self, x: Array, y: Array) -> Array:
        # A Gaussian kernel on the points wound onto circles.
        period = per_column(self.period, x, "period")
        scale = per_column(self.length_scale, x, "length_scale")
        origin = jnp.fmod(lax.stop_gradient(y[0]), period)

        def wound(points: Array) -> Array:
            angle = 2 * jnp.pi * (jnp.fmod(points, period) - origin) / period
            return jnp.hstack([jnp.cos(angle) / scale, jnp.sin(angle) / scale])

        unit = jnp.ones((), x.dtype)
        return jnp.exp(-0.5 * squared_distances(wound(x), wound(y), unit))

    def resolution(self) -> Any:
        if is_traced(self):
            return None
        scale = (
            1.0 if self.length_scale is None else np.asarray(self.length_scale).min()
        )
        return np.asarray(self.period) * min(scale, 1.0) / (2 * np.pi)
