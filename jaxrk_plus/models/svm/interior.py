"""The whole quadratic programme at once, by a primal-dual interior-point method."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxrk_plus.linalg import matmul
from jaxrk_plus.linalg.factor import factorise, plus_diagonal, with_rounding_jitter
from jaxrk_plus.models.svm.dual import Box

_MOST_STEPS = 100
_CENTRING = 0.2  # The share of the complementarity that a step aims to leave.


class _Point(NamedTuple):
    alpha: Array
    bias: Array
    prices: Float[Array, "2 n"]  # Of the lower and the upper bounds.


def interior_point(
    gram: Float[Array, "n n"], signs: Array, box: Box
) -> Float[Array, " n"]:
    """Return a nearly optimal β. Its cost, O(n³), does not depend on the conditioning.

    Variables that end beside a bound are put on it, which leaves a little for SMO.
    """
    limits = box.high - box.low
    used = limits > 0
    y, bounded = signs * used, jnp.stack([used, used & jnp.isfinite(limits)])
    hessian = with_rounding_jitter(y[:, None] * gram * y)[0]

    def room(alpha: Array) -> Array:
        return jnp.where(bounded, jnp.stack([alpha, limits - alpha]), 1)

    def complementarity(point: _Point) -> Array:
        return jnp.sum(room(point.alpha) * point.prices) / bounded.sum()

    def step(state: tuple[_Point, Array, Array]) -> tuple[_Point, Array, Array]:
        point, count, _ = state
        (alpha, bias, prices), gaps = point, room(point.alpha)
        aim, stiffness = (
            bounded * _CENTRING * complementarity(point) / gaps,
            prices / gaps,
        )
        force = used * (1 - matmul(hessian, alpha) - bias * y + aim[0] - aim[1])
        system = factorise(plus_diagonal(hessian, stiffness.sum(0) + ~used))
        u, v = system.solve(jnp.column_stack([force, y])).T
        d_bias = jnp.sum(y * (alpha + u)) / jnp.sum(y * v)
        d_alpha = u - d_bias * v
        d_gaps = bounded * jnp.stack([d_alpha, -d_alpha])
        d_prices = aim - prices - stiffness * d_gaps
        shrinkage = jnp.maximum(-d_gaps / gaps, -d_prices / (prices + ~bounded)).max()
        t = 0.99 / jnp.maximum(shrinkage, 0.99)
        moved = _Point(alpha + t * d_alpha, bias + t * d_bias, prices + t * d_prices)
        ok = jnp.isfinite(complementarity(moved))
        return lax.cond(ok, lambda: moved, lambda: point), count + 1, ok

    def unfinished(state: tuple[_Point, Array, Array]) -> Array:
        point, count, ok = state
        least = jnp.finfo(gram.dtype).eps ** 0.8 * point.alpha.max()
        return ok & (count < _MOST_STEPS) & (complementarity(point) > least)

    first = _Point(jnp.minimum(limits / 2, 1), 0 * y[0], bounded.astype(y.dtype))
    alpha, _, prices = lax.while_loop(
        unfinished, step, (first, jnp.int32(0), jnp.array(True))
    )[0]
    beside = room(alpha) < prices * alpha.max()
    return box.feasible(
        y * jnp.where(beside[0], 0, jnp.where(beside[1], limits, alpha))
    )
