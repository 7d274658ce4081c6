"""The dual by decomposition: SMO on one working set after another, with shrinking."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxrk_plus.linalg import Gram, matmul
from jaxrk_plus.models.svm.dual import Box, Dual
from jaxrk_plus.models.svm.smo import smo
from jaxrk_plus.models.svm.working_set import WorkingSet

_ENTRIES, _LEAST_COLUMNS = 2**18, 128  # Of a tile of kernel values.
_REDUCTION = 0.3  # Of the gap, by one working set.
_MOST_STEPS = 16  # On one working set, for each of its variables.


class _Round(NamedTuple):
    coef: Array
    slack: Array  # Stale where a row is not active.
    active: Array
    chosen: WorkingSet
    gap: Array
    steps: Array


def decompose(
    gram: Gram,
    signs: Float[Array, " n"],
    box: Box,
    start: Float[Array, " n"],
    size: int,
    tol: Array,
    max_steps: Array,
) -> Dual:
    """Solve from a feasible `start`, on working sets of `size` rows."""
    n, usable = len(signs), box.low < box.high
    largest = jnp.where(usable, gram.diag(), 0).max()
    whole = gram.dense() if size >= n else None

    width = max(size // 4, _LEAST_COLUMNS)
    less_product = partial(
        _less_product, gram, (min(_ENTRIES // width, max(n // 4, 512)), width)
    )

    def checked(coef: Array, steps: Array) -> Dual:
        if whole is None:
            slack = less_product(signs, signs != 0, np.arange(n), coef)
        else:
            slack = signs - matmul(whole, coef)
        top, bottom = box.extremes(coef, slack)
        noise = 2 * jnp.finfo(coef.dtype).eps * (1 + largest * jnp.linalg.norm(coef))
        gap = jnp.maximum(top - bottom, 0) + 0 * slack.sum()  # NaN if any is.
        return Dual(coef, slack, gap, noise, steps, (gap <= tol) & (noise <= tol))

    def allowed(steps: Array) -> Array:
        return jnp.minimum(_MOST_STEPS * min(size, n), max_steps - steps)

    def improve(limit: Array, state: _Round) -> _Round:
        coef, slack, active, last, gap, steps = state
        live = box.held(coef, ~active)
        chosen = last.renewed(gram, live, coef, slack)
        members = chosen.members
        others, old = active.at[members].set(False), coef[members]
        new, own_slack, taken = smo(
            chosen.gram,
            live.take(members).held(old, ~chosen.known),
            old,
            slack[members],
            jnp.maximum(_REDUCTION * gap * others.any(), limit),
            allowed(steps),
        )
        coef, slack = coef.at[members].set(new), slack.at[members].set(own_slack)
        slack = less_product(slack, others, members, new - old)
        # Shrinking: set aside the rows that no other could now be paired with.
        top, bottom = live.extremes(coef, slack)
        active &= (coef < box.high) & (slack >= bottom) | (coef > box.low) & (
            slack <= top
        )
        steps += jnp.maximum(taken, 1)
        return _Round(coef, slack, active, chosen, top - bottom, steps)

    def unfinished(limit: Array, at: Dual | _Round) -> Array:
        return (at.gap > limit) & (at.steps < max_steps)

    def descend(dual: Dual) -> Dual:
        limit = jnp.maximum(0.9 * tol, dual.noise / 2)
        if whole is not None:
            coef, _, taken = smo(whole, box, *dual[:2], limit, allowed(dual.steps))
            return checked(coef, dual.steps + taken)
        last = lax.while_loop(
            # Variables that run away must come back to have their noise measured.
            lambda at: unfinished(limit, at) & (at.steps < 2 * dual.steps + 32 * n),
            partial(improve, limit),
            _Round(
                *dual[:2],
                usable,
                WorkingSet.empty(size, signs.dtype),
                dual.gap,
                dual.steps,
            ),
        )
        return checked(last.coef, last.steps)

    found = lax.while_loop(
        lambda dual: unfinished(jnp.maximum(tol, dual.noise), dual),
        descend,
        checked(start, jnp.int32(0)),
    )
    return found._replace(coef=box.snapped(found.coef))


def _less_product(
    gram: Gram,
    shape: tuple[int, int],
    slack: Array,
    wanted: Bool[Array, " n"],
    index: Any,
    coef: Array,
) -> Array:
    """Subtract K[:, index]·coef from the `wanted` rows, skipping zero weights."""
    rows, row_tiles = _tiles(wanted, shape[0])
    places, column_tiles = _tiles(coef != 0, shape[1])
    weights = coef.at[places].get(mode="fill", fill_value=0)
    columns = jnp.asarray(index).at[places].get(mode="clip")

    def subtract(tile: Array, slack: Array) -> Array:
        i, j = tile // column_tiles, tile % column_tiles
        inside = jnp.minimum(rows[i], len(slack) - 1)
        change = matmul(gram.block(inside, columns[j]), weights[j])
        return slack.at[rows[i]].add(-change, mode="drop")

    return lax.fori_loop(0, row_tiles * column_tiles, subtract, slack)


def _tiles(mask: Bool[Array, " n"], most: int) -> tuple[Int[Array, "t size"], Array]:
    """List the places where `mask` holds, padded with n, and count the tiles in use."""
    n = len(mask)
    count = -(-n // most)
    size = -(-n // count)
    rank = jnp.where(mask, jnp.cumsum(mask, dtype=jnp.int32) - 1, count * size)
    places = (
        jnp.full(count * size, n, jnp.int32)
        .at[rank]
        .set(np.arange(n, dtype=np.int32), mode="drop")
    )
    return places.reshape(count, size), -(-mask.sum(dtype=jnp.int32) // size)
