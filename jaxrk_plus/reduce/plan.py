"""Fitting a chain of reductions around the tiled product."""

from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrk_plus._arrays import cast_like
from jaxrk_plus.linalg import Dense, Segments, Side
from jaxrk_plus.reduce.algebra import Added, Chain, cut_at_waist, transposed_matrix
from jaxrk_plus.reduce.base import Reduce, lengths
from jaxrk_plus.reduce.gather import Gather, Repeat, Take
from jaxrk_plus.reduce.groups import BalancedRed, GroupReduce, Mean
from jaxrk_plus.reduce.linear import (
    Center,
    DiagonalReduce,
    LinearReduce,
    NoReduce,
    Prefactors,
    Scale,
)

# Up to this many outputs, a dense matrix is quicker than summing groups.
NARROW = 32


class Plan(NamedTuple):
    """A chain of reductions, as `side` on `points`, followed by `rest`."""

    points: Float[Array, "n d"]
    side: Side | None
    rest: Sequence[Reduce]


class Weighted(NamedTuple):
    """Points, each with a weight or all with none."""

    points: Float[Array, "n d"]
    weights: Float[Array, "n 1"] | None = None

    def after(self, step: Reduce) -> "Weighted":
        """Apply a reduction that only picks or weighs."""
        points, weights = self
        if isinstance(step, Gather):
            points = step.apply(points)
        elif weights is None:
            weights = jnp.ones((len(points), 1), points.dtype)
        return Weighted(points, None if weights is None else step.apply(weights))


def is_pointwise(step: Reduce) -> bool:
    """Whether each output of `step` is a multiple of one input."""
    return isinstance(step, Gather | DiagonalReduce)


def terms(reductions: Sequence[Reduce], n: int, *, norms: bool = False) -> list[Chain]:
    """Write a chain as a sum of chains, where that keeps it from becoming dense.

    Args:
        reductions: The chain.
        n: The number of elements it maps from.
        norms: Whether only paired inner products are wanted. A square result could
            be centred afterwards, but they cannot.
    """
    sizes = lengths(reductions, n)
    for i, step in enumerate(reductions):
        before, after = reductions[:i], reductions[i + 1 :]
        if min(sizes) <= NARROW or any(isinstance(s, LinearReduce) for s in after):
            continue
        if not (norms or min(sizes[i + 1 :]) < sizes[i]):
            continue
        if isinstance(step, Center):
            step = Added(((), (Mean(), Scale(-1), Repeat(sizes[i]))))
        if isinstance(step, Added):
            chains = ((*before, *chain, *after) for chain in step.chains)
            return [t for chain in chains for t in terms(chain, n, norms=norms)]
    return [tuple(reductions)]


def plan(points: Float[Array, "n d"], reductions: Sequence[Reduce]) -> Plan:
    """Move as much as pays of `reductions` inside the tiles.

    Whatever shrinks the result must act there, or the full Gram matrix would be formed.
    """
    rest, current = _spelled_out(reductions, len(points)), Weighted(points)
    while rest and is_pointwise(rest[0]):
        n, *later = lengths(rest, len(current.points))
        # Repeating points pays only on the way to summing many groups of them.
        feeds_groups = any(isinstance(s, _Runs) for s in rest) and min(later) > NARROW
        if later[0] > n and not feeds_groups:
            break
        current = current.after(rest.pop(0))

    points, weights = current
    length = min(lengths(rest, len(points)))
    if rest and isinstance(first := rest[0], _Runs) and length > NARROW:
        scale = cast_like(first.segments.weights, points)
        scale = scale if weights is None else scale * weights[:, 0]
        side = eqx.tree_at(lambda s: s.weights, first.segments, scale)
        return Plan(points, side, rest[1:])
    if weights is not None:
        rest.insert(0, Prefactors(weights[:, 0]))
    if length < len(points):
        head, tail = cut_at_waist(rest, len(points))
        return Plan(
            points, Dense(transposed_matrix(head, len(points), points.dtype)), tail
        )
    return Plan(points, None, rest)


class _Runs(GroupReduce):
    """Groups whose members are already in order."""

    segments: Segments

    def new_len(self, n: int) -> int:
        return len(self.segments)

    def runs(self, n: int) -> tuple[None, Segments]:
        return None, self.segments

    def only(self, chosen: Take) -> list[Reduce]:
        """Return a chain for some of the runs that touches no other run's points."""
        runs, width = self.segments, self.segments.longest
        # Going through floats turns an index that is out of range into NaN weights.
        valid = chosen.apply(jnp.ones((len(runs), 1), runs.weights.dtype))
        wanted = chosen.index[:, None] % len(runs)
        first = jnp.searchsorted(runs.element, wanted)
        inside = first + jnp.arange(width) < jnp.searchsorted(runs.element, wanted + 1)
        members = first + inside * jnp.arange(width)
        return [
            Take(members.ravel()),
            Prefactors((valid * inside * runs.weights[members]).ravel()),
            _Runs(BalancedRed(width).runs(members.size)[1]),
        ]


def _spelled_out(reductions: Sequence[Reduce], n: int) -> list[Reduce]:
    """Separate each group's ordering from its runs, and make picks early and once."""
    steps: list[Reduce] = []

    def add(step: Reduce) -> None:
        sizes, last = lengths(steps, n), steps[-1] if steps else None
        if isinstance(step, Gather):
            step = Take(step.sources(sizes[-1]))
            if isinstance(last, Take):
                steps[-1] = Take(step.apply(jnp.asarray(last.index)))
                return
            if isinstance(last, NoReduce | Scale | Prefactors):
                steps.pop()
                add(step)
                if isinstance(last, Prefactors):
                    last = Prefactors(step.apply(jnp.asarray(last.prefactors)))
                steps.append(last)
                return
            if isinstance(last, _Runs) and (
                len(step.index) * last.segments.longest < sizes[-2]
            ):
                steps.pop()
                steps.extend(last.only(step))
                return
        steps.append(step)

    for reduction, size in zip(reductions, lengths(reductions, n), strict=False):
        if isinstance(reduction, GroupReduce):
            order, runs = reduction.runs(size)
            if order is not None:
                add(order)
            add(_Runs(runs))
        else:
            add(reduction)
    return steps
