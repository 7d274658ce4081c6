r"""One two-class dual, in the signed variables $\beta = y\alpha$.

It minimises $\frac12\beta^TK\beta - y^T\beta$ subject to $\sum\beta = 0$ and a box. The
slack $s = y - K\beta$ is the bias that would put each row on its margin. At the
optimum, no row whose $\beta$ can rise has more slack than one whose $\beta$ can
fall.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrk_plus.linalg import fence


class Box(NamedTuple):
    """The bounds on β. A row with no weight has both at zero."""

    low: Float[Array, " n"]
    high: Float[Array, " n"]

    @classmethod
    def of(cls, signs: Array, limits: Array) -> "Box":
        return cls(jnp.where(signs < 0, -limits, 0), jnp.where(signs > 0, limits, 0))

    def take(self, index: Int[Array, " q"]) -> "Box":
        return Box(self.low[index], self.high[index])

    def held(self, coef: Array, where: Bool[Array, " n"]) -> "Box":
        """Return the box with some variables fixed at `coef`."""
        return Box(*(jnp.where(where, coef, end) for end in self))

    def free(self, coef: Array) -> Bool[Array, " n"]:
        """Which rows lie strictly inside."""
        return (coef > self.low) & (coef < self.high)

    def feasible(self, coef: Array) -> Array:
        """Clip `coef`, and scale down its heavier sign until it sums to zero."""
        coef = jnp.clip(coef, self.low, self.high)
        up, down = jnp.maximum(coef, 0).sum(), jnp.maximum(-coef, 0).sum()
        own = jnp.where(coef > 0, up, down)
        least = jnp.minimum(up, down)
        level = own <= least * (1 + 16 * jnp.finfo(coef.dtype).eps)
        return coef * jnp.where(level, 1, least / own)

    def snapped(self, coef: Array) -> Array:
        """Put on its bound what only rounding keeps off it, lest it count as free."""
        size = jnp.minimum(self.high - self.low, jnp.abs(coef).max())
        for end in self:
            near = jnp.abs(coef - end) <= 32 * jnp.finfo(coef.dtype).eps * size
            coef = jnp.where(near, end, coef)
        return coef

    def extremes(self, coef: Array, slack: Array) -> tuple[Array, Array]:
        """Return the most slack of a row that can rise, and the least that can fall.

        Their difference is the KKT gap.
        """
        return (
            jnp.where(coef < self.high, slack, -jnp.inf).max(),
            jnp.where(coef > self.low, slack, jnp.inf).min(),
        )

    def bias(self, coef: Array, slack: Array) -> Float[Array, ""]:
        """Return the free rows' mean slack, or else the middle of what is allowed."""
        free, ends = self.free(coef), jnp.stack(self.extremes(coef, slack))
        # With one class only, the interval has one end.
        known = jnp.isfinite(ends)
        middle = jnp.where(known, ends, 0).sum() / jnp.maximum(known.sum(), 1)
        mean = fence(jnp.where(free, slack, 0).sum()) / jnp.maximum(free.sum(), 1)
        return jnp.where(free.any(), mean, middle)


class Dual(NamedTuple):
    """Where a solver ended.

    Attributes:
        coef: β.
        slack: y - Kβ, computed afresh.
        gap: The KKT gap of that slack.
        noise: Its rounding error.
        steps: The pairs of variables moved.
        converged: Whether both `gap` and `noise` are within the tolerance.
    """

    coef: Float[Array, " n"]
    slack: Float[Array, " n"]
    gap: Float[Array, ""]
    noise: Float[Array, ""]
    steps: Int[Array, ""]
    converged: Bool[Array, ""]
