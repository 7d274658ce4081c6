"""k-means, with distances in a kernel's length scales."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrk_plus.kern.base import part_columns
from jaxrk_plus.linalg import fence, matmul
from jaxrk_plus.rkhs import FiniteVec, Vec

_ROUNDS = 8


def is_plain(features: Vec) -> bool:
    """Whether each element is a kernel at one dense point."""
    return (
        isinstance(features, FiniteVec)
        and not features.reduce
        and isinstance(features.insp_pts, jax.Array | np.ndarray)
    )


def column_units(features: Any) -> Float[Array, " d"]:
    """Return the length scale of each column, or 1 where the kernel has none."""
    unit = jnp.ones(features.n_columns, features.dtype)
    for part, columns in part_columns(
        lax.stop_gradient(features.k), features.n_columns
    ):
        if (scale := getattr(part, "length_scale", None)) is not None and len(columns):
            unit = unit.at[columns].set(jnp.asarray(scale, features.dtype))
    return unit


def spread_seeds(
    key: PRNGKeyArray, points: Float[Array, "n d"], weights: Array, count: int
) -> Int[Array, " count"]:
    """Draw rows by k-means++ (Arthur and Vassilvitskii, 2007). Any leading ones do."""

    def pick(nearest: Array, draw: Array) -> tuple[Array, Array]:
        reach = jnp.cumsum(weights * (nearest + 1e-20))
        row = jnp.argmax(reach > draw * reach[-1])
        return jnp.minimum(nearest, fence(jnp.sum((points - points[row]) ** 2, 1))), row

    far = jnp.full(len(points), 1e20, points.dtype)
    return lax.scan(pick, far, jax.random.uniform(key, (count,), jnp.float32))[1]


def lloyd(
    points: Float[Array, "n d"],
    weights: Array,
    centers: Float[Array, "m d"],
    used: Bool[Array, " m"] | bool = True,
) -> Float[Array, "m d"]:
    """Move the `used` centres towards the means of their nearest points."""
    weighted = weights[:, None] * jnp.column_stack(
        [points, jnp.ones(len(points), points.dtype)]
    )

    def step(_: Array, centers: Array) -> Array:
        halves = jnp.where(used, fence(jnp.sum(centers**2, 1)) / 2, jnp.inf)
        nearest = lax.map(
            lambda point: jnp.argmin(halves - matmul(centers, point)),
            points,
            batch_size=1024,
        )
        sums = jax.ops.segment_sum(weighted, nearest, len(centers))
        return jnp.where(sums[:, -1:] > 0, sums[:, :-1] / sums[:, -1:], centers)

    return lax.fori_loop(0, _ROUNDS, step, centers)
