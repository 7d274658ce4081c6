"""Distances between points or between RKHS elements."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxrk_plus._arrays import cast_like, is_traced
from jaxrk_plus.kern import StationaryKernel
from jaxrk_plus.kern.points import as_points
from jaxrk_plus.linalg import safe_power
from jaxrk_plus.rkhs.base import Vec

_MOST_ROWS = 2048


class _Distance(StationaryKernel):
    """Not a kernel, but computed just like one."""

    power: float = eqx.field(static=True, default=1.0)

    @property
    def has_cusp(self) -> bool:
        return True

    def profile(self, squared: Array) -> Array:
        return squared if self.power == 2 else safe_power(squared, self.power / 2)


def distances(
    a: ArrayLike | Vec, b: ArrayLike | Vec | None = None, *, power: float = 1.0
) -> Float[Array, "n m"]:
    """Return the distance, to a `power`, from each row of `a` to each row of `b`.

    Both are points, or both are vectors; between mean embeddings it is the MMD.

    >>> distances([[0, 0]], [[3, 4]]).tolist()
    [[5.0]]
    """
    if not power > 0:
        raise ValueError(f"power must be positive, but got {power}.")
    if isinstance(a, Vec):
        return _Distance(power=power)(a, b)
    sets = [as_points(a, "a")] + ([] if b is None else [as_points(b, "b")])
    xp: Any = jnp if is_traced(sets) else np
    # In units of the points' own extent, the fast route is accurate at any scale.
    extent = xp.max(xp.array([abs(s - sets[0][:1]).max() for s in sets]))
    unit = jax.lax.stop_gradient(extent + (extent == 0)) * sets[0].shape[1] ** 0.5
    values = _Distance(unit, power)(*sets)
    return values * cast_like(unit, values) ** power


def median_distance(
    data: ArrayLike | Vec, *, per_column: bool = False
) -> Float[Array, "*d"]:
    """Return the median distance between distinct rows: a common first length scale.

    Above 2,048 rows it is that of a fixed random choice of so many.

    >>> float(median_distance([[0], [1], [5]]))
    4.0

    Args:
        data: Points, or a vector.
        per_column: Whether to give the median within each column of the points.
    """
    rows: Any = (
        data if isinstance(data, Vec) and not per_column else as_points(data, "data")
    )
    if len(rows) < 2:
        raise ValueError(f"data must have two or more rows, but has {len(rows)}.")
    if len(rows) > _MOST_ROWS:
        rows = rows[np.random.default_rng(0).choice(len(rows), _MOST_ROWS, False)]
    pairs = np.triu_indices(len(rows), 1)

    def median(part: Any) -> Array:
        matrix: Any = distances(part)
        if is_traced(matrix):
            return jnp.median(matrix[pairs])
        return jnp.asarray(np.median(np.asarray(matrix)[pairs]))  # Selects; XLA sorts.

    if per_column:
        return jnp.stack([median(rows[:, j, None]) for j in range(rows.shape[1])])
    return median(rows)
