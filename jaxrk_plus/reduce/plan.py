"""Fitting a chain of reductions around the tiled product."""

from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrk_plus._arrays import cast_like
from jaxrk_plus.linalg import Dense, Segments, Side
from jaxrk_plus.reduce.base import Reduce, lengths
from jaxrk_plus.reduce.groups import GroupReduce
from jaxrk_plus.reduce.linear import DiagonalReduce, Prefactors, Take

# Up to this many outputs, a dense matrix is quicker than summing groups.
_NARROW = 32


class Plan(NamedTuple):
    """A chain of reductions, as `side` on `points`, followed by `rest`."""

    points: Float[Array, "n d"]
    side: Side | None
    rest: Sequence[Reduce]


def plan(points: Float[Array, "n d"], reductions: Sequence[Reduce]) -> Plan:
    """Move as much as pays of `reductions` inside the tiles.

    Whatever shrinks the result must act there, or the full Gram matrix would be formed.
    """
    rest, weights = list(reductions), None
    while rest and isinstance(rest[0], Take | DiagonalReduce):
        step = rest.pop(0)
        if isinstance(step, Take):
            points = step.apply(points)
        elif weights is None:
            weights = jnp.ones((len(points), 1), points.dtype)
        weights = None if weights is None else step.apply(weights)

    length = lengths(rest, len(points))[-1]
    if rest and isinstance(rest[0], GroupReduce) and length > _NARROW:
        order, runs = rest[0].runs(len(points))
        scale = cast_like(runs.weights, points)
        if weights is not None:
            scale *= (weights if order is None else order.apply(weights))[:, 0]
        side: Segments = eqx.tree_at(lambda s: s.weights, runs, scale)
        return Plan(points if order is None else order.apply(points), side, rest[1:])
    if weights is not None:
        rest.insert(0, Prefactors(weights[:, 0]))
    if length < len(points):
        return Plan(points, Dense(transposed_matrix(rest, points)), ())
    return Plan(points, None, rest)


def transposed_matrix(reductions: Sequence[Reduce], points: Array) -> Array:
    """Return Aᵀ for the whole chain on `points`, never forming anything n × n."""
    sizes = lengths(reductions, len(points))
    matrix = reductions[-1].linmap(sizes[-2], points.dtype).T
    for reduction, n in reversed(list(zip(reductions[:-1], sizes, strict=False))):
        matrix = reduction.transposed(matrix, n)
    return matrix
