"""Elements as mixtures: the moments of their points, and draws from them."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrk_plus.kern import DensityKernel
from jaxrk_plus.linalg import Segments, fence, matmul
from jaxrk_plus.reduce import Take
from jaxrk_plus.reduce.algebra import Chain, transposed_matrix
from jaxrk_plus.reduce.base import apply_all, lengths
from jaxrk_plus.reduce.gather import Gather
from jaxrk_plus.reduce.plan import is_pointwise, plan

_BATCH_ENTRIES = 2**22


@eqx.filter_jit
def moments(
    points: Float[Array, "n d"], chain: Chain
) -> tuple[Float[Array, "m d"], Float[Array, "m d"]]:
    """Return the weighted mean and variance of the points of each element.

    Each element is centred on its own mean, so nothing cancels however far out it is.
    """

    def statistic(x: Array, total: Callable, spread: Callable) -> tuple[Array, Array]:
        mass = total(jnp.ones_like(x[:, :1]))
        mean = total(x) / mass
        return mean, total((x - spread(mean)) ** 2) / mass

    return _for_each_element(points, chain, statistic)


@eqx.filter_jit
def effective_sizes(chain: Chain, ones: Float[Array, " n"]) -> Float[Array, " m"]:
    """Return the squared sum of each element's weights over their sum of squares."""

    def statistic(x: Array, total: Callable, _: Callable) -> Array:
        return total(x) ** 2 / total(x, power=2)

    return _for_each_element(ones[:, None], chain, statistic)[:, 0]


@eqx.filter_jit
def draw(
    key: PRNGKeyArray,
    density: DensityKernel,
    points: Float[Array, "n d"],
    weights: Float[Array, "m n"],
    count: int,
) -> Float[Array, "m count d"]:
    """Draw from each row's mixture, or give NaN if it has a negative weight."""

    def one(key: PRNGKeyArray, row: Array) -> Array:
        first, second = jax.random.split(key)
        centres = jax.random.choice(first, points, (count,), p=row)
        noise = density.sample(second, count, points.shape[1]).astype(points.dtype)
        return jnp.where(row.min() >= 0, centres + noise, jnp.nan)

    return jax.vmap(one)(jax.random.split(key, len(weights)), weights)


def _for_each_element(points: Array, chain: Chain, statistic: Callable) -> Any:
    """Compute a statistic of each element that does not depend on its scale.

    `statistic(x, total, spread)` gets points, a function for weighted sums over them,
    and one that hands each element's result back to its points.
    """
    x, side, rest = plan(points, chain)
    if (side is None or isinstance(side, Segments)) and all(map(is_pointwise, rest)):
        runs = side or Segments(
            jnp.arange(len(x)), jnp.ones_like(x[:, 0]), len(x), 1, 1
        )

        def total(values: Array, power: int = 1) -> Array:
            terms = runs.weights[:, None] ** power * values
            return jax.ops.segment_sum(terms, runs.element, len(runs), True)

        picks = [step for step in rest if isinstance(step, Gather)]
        found = statistic(x, total, lambda each: each[runs.element])
        return jax.tree.map(lambda each: apply_all(picks, each), found)

    def one(index: Array) -> Any:
        row = transposed_matrix((*chain, Take(index[None])), len(points), points.dtype)
        return statistic(
            points,
            lambda values, power=1: fence(matmul(row[:, 0] ** power, values)),
            fence,
        )

    index = jnp.arange(lengths(chain, len(points))[-1])
    return lax.map(one, index, batch_size=max(_BATCH_ENTRIES // points.size, 1))
