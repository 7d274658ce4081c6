"""Inner products of reduced points, computed through the tiled product."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxrk_plus.linalg import Dense, Segments, fence, product, product_diagonal
from jaxrk_plus.reduce import Reduce, Take
from jaxrk_plus.reduce.algebra import Chain, cut_at_waist, transposed_matrix
from jaxrk_plus.reduce.base import apply_all, lengths
from jaxrk_plus.reduce.gather import Gather
from jaxrk_plus.reduce.plan import Plan, Weighted, is_pointwise, plan, terms

# Paired products with no structure to use are read off blocks of this many elements.
_BLOCK = 2048


class Pairs(Protocol):
    """The part of a kernel that products need."""

    def pairwise(self, x: Array, y: Array) -> Array: ...

    def paired(self, x: Array, y: Array) -> Array: ...


class Atoms(eqx.Module):
    """The matrix k(x, y) between the unreduced elements of two vectors.

    `y` is `None` where it is `x` again, and `tile` is as for `linalg.product`.
    """

    k: Pairs
    x: Float[Array, "n d"]
    y: Float[Array, "m d"] | None
    tile: int | None = eqx.field(static=True, default=None)

    @property
    def second(self) -> Array:
        return self.x if self.y is None else self.y


@eqx.filter_jit
def inner_products(
    atoms: Atoms, left: Sequence[Reduce], right: Sequence[Reduce] | None
) -> Float[Array, "a b"]:
    """Return A·k(x, y)·Bᵀ, where `None` means the same reductions again."""

    def plans(points: Array, chain: Sequence[Reduce]) -> list[Plan]:
        return [plan(points, term) for term in terms(chain, len(points))]

    def block(a: Plan, b: Plan) -> Array:
        other = None if a.points is b.points and atoms.y is None else b.points
        core = product(
            atoms.k.pairwise, a.points, other, a.side, b.side, tile=atoms.tile
        )
        return apply_all(b.rest, apply_all(a.rest, core), 1)

    firsts = plans(atoms.x, left)
    if right is not None:
        pairs = itertools.product(firsts, plans(atoms.second, right))
        return _total(block(a, b) for a, b in pairs)
    across = [block(a, b) for a, b in itertools.combinations(firsts, 2)]
    return _total([*(block(a, a) for a in firsts), *(c + c.T for c in across)])


@eqx.filter_jit
def paired_products(
    atoms: Atoms, left: Sequence[Reduce], right: Sequence[Reduce] | None
) -> Float[Array, " a"]:
    """Return the diagonal of `inner_products`, without the rest of it."""
    firsts = terms(left, len(atoms.x), norms=True)
    if right is not None:
        pairs = itertools.product(firsts, terms(right, len(atoms.second), norms=True))
        return _total(_paired(atoms, a, b) for a, b in pairs)
    across = (2 * _paired(atoms, a, b) for a, b in itertools.combinations(firsts, 2))
    return _total([*(_squared_norms(atoms, a) for a in firsts), *across])


def _squared_norms(atoms: Atoms, chain: Chain) -> Array:
    if not chain:
        return atoms.k.paired(atoms.x, atoms.x)
    points, side, rest = plan(atoms.x, chain)
    if isinstance(side, Dense | Segments) and not rest:
        return product_diagonal(atoms.k.pairwise, points, side, tile=atoms.tile)
    if side is None and all(map(is_pointwise, rest)) and len(points) < len(atoms.x):
        return _paired(atoms, chain, chain)
    if is_pointwise(last := chain[-1]):
        once = last(_squared_norms(atoms, chain[:-1]))
        return once if isinstance(last, Gather) else last(once)
    return _paired(atoms, chain, chain)


def _paired(atoms: Atoms, left: Chain, right: Chain) -> Array:
    if all(map(is_pointwise, left + right)):
        sides = [
            functools.reduce(Weighted.after, chain, Weighted(points))
            for points, chain in ((atoms.x, left), (atoms.second, right))
        ]
        values = atoms.k.paired(sides[0].points, sides[1].points)
        factors = (side.weights[:, 0] for side in sides if side.weights is not None)
        return functools.reduce(jnp.multiply, factors, values)

    n, m = len(atoms.x), len(atoms.second)
    length = lengths(left, n)[-1]
    waists = min(lengths(left, n)), min(lengths(right, m))
    if min(waists) < min(length, 2 * _BLOCK):
        # One side is a few elements mixed together, so only those meet the other side.
        if waists[0] <= waists[1]:
            head, tail = cut_at_waist(left, n)
            core = inner_products(atoms, head, right)
        else:
            head, tail = cut_at_waist(right, m)
            core = inner_products(atoms, left, head).T
        return fence(
            jnp.sum(fence(core * transposed_matrix(tail, len(core), core.dtype)), 0)
        )
    if length <= 2 * _BLOCK:
        return jnp.diagonal(inner_products(atoms, left, right))

    @jax.checkpoint
    def block(index: Array) -> Array:
        pick = Take(index)
        return jnp.diagonal(inner_products(atoms, (*left, pick), (*right, pick)))

    index = jnp.arange(length + -length % _BLOCK).reshape(-1, _BLOCK) % length
    return lax.map(block, index).ravel()[:length]


def _total(arrays: Iterable[Array]) -> Array:
    return functools.reduce(jnp.add, arrays)
