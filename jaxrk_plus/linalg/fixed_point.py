"""Damped fixed-point iteration with Anderson's extrapolation, and its derivatives."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrk_plus.linalg.krylov import Solution, default_tol
from jaxrk_plus.linalg.precision import einsum

_MEMORY = 6
_DAMPING = 0.7

# Gives the next value, a weight for each entry's change, and anything else it found.
Update = Callable[[Array], tuple[Array, Array, Any]]


def fixed_point(
    update: Update, start: Array, floor: Array, tol: Array, max_iter: Array
) -> tuple[Solution, Any]:
    """Solve x = update(x)[0], differentiably in whatever `update` closes over.

    Args:
        update: The map.
        start: The first x.
        floor: The least that each entry may be. `update` must respect it too.
        tol: Stop when no weighted change is larger.
        max_iter: The most updates.

    Returns:
        The solution, and the last of what `update` returns there. Derivatives are NaN
        unless it converged.
    """
    found, extra = _anderson(
        lambda x: lax.stop_gradient(update(x)),
        lax.stop_gradient(start),
        floor,
        tol,
        max_iter,
    )

    def solve(matvec: Callable, b: Array) -> Array:
        limit = default_tol(b.dtype)
        size = jnp.linalg.norm(b) + jnp.finfo(b.dtype).tiny
        x = (
            size
            * jax.scipy.sparse.linalg.gmres(
                matvec, b / size, tol=limit / 10, restart=10, maxiter=30
            )[0]
        )
        ok = found.converged & (jnp.linalg.norm(matvec(x) - b) <= limit * size)
        return jnp.where(ok, x, jnp.nan)

    value = lax.custom_root(
        lambda x: update(x)[0] - x,
        found.value,
        lambda _, x: x,
        lambda f, y: lax.custom_linear_solve(f, y, solve, solve),
    )
    return found._replace(value=value), jax.tree.map(_known, update(value)[2], extra)


@jax.custom_jvp
def _known(recomputed: Array, known: Array) -> Array:
    """Return `known`, so that its equal is computed only for a derivative."""
    return known


@_known.defjvp
def _known_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return _known(*primals), tangents[0]


class _State(NamedTuple):
    proposal: Array
    points: Array  # The latest first.
    changes: Array
    known: Array  # How many of them to extrapolate from.
    damping: Array
    size: Array
    found: Solution
    extra: Any


def _anderson(
    update: Update, start: Array, floor: Array, tol: Array, max_iter: Array
) -> tuple[Solution, Any]:
    def step(state: _State) -> _State:
        x = state.proposal
        target, weights, extra = update(x)
        change = target - x
        size, residual = (
            jnp.linalg.norm(weights * change),
            jnp.abs(weights * change).max(),
        )
        # After a rise, forget the past and take shorter steps for a while.
        rose = size > state.size
        known = jnp.where(rose, 0, state.known)
        damping = jnp.clip(state.damping * jnp.where(rose, 0.6, 1.2), 0.05, _DAMPING)

        used = (jnp.arange(_MEMORY) < known).reshape(-1, *[1] * x.ndim)
        moves, drifts = used * (x - state.points), used * (change - state.changes)
        mix = _least_squares(
            (weights * drifts).reshape(_MEMORY, -1), (weights * change).ravel()
        )
        plain = x + damping * change
        bold = plain - einsum("k,k...->...", mix, moves + damping * drifts)
        allowed = jnp.all(bold >= floor, -1, keepdims=True)
        return _State(
            jnp.where(allowed, bold, plain),
            jnp.concatenate([x[None], state.points[:-1]]),
            jnp.concatenate([change[None], state.changes[:-1]]),
            jnp.where(residual < 1, known + 1, 0),
            damping,
            size,
            Solution(x, residual <= tol, state.found.steps + 1, residual),
            extra,
        )

    past, large = jnp.zeros((_MEMORY, *start.shape), start.dtype), jnp.full(
        (), jnp.inf, start.dtype
    )
    first = _State(
        start,
        past,
        past,
        jnp.int32(0),
        jnp.full((), _DAMPING, start.dtype),
        large,
        Solution(start, jnp.array(False), jnp.int32(0), large),
        jax.tree.map(jnp.zeros_like, jax.eval_shape(update, start)[2]),
    )
    last = lax.while_loop(
        lambda s: (s.found.residual > tol) & (s.found.steps < max_iter), step, first
    )
    return last.found, last.extra


def _least_squares(rows: Array, target: Array) -> Array:
    gram = einsum("in,jn->ij", rows, rows)
    ridge = jnp.finfo(gram.dtype).eps ** 0.6 * jnp.diagonal(gram)
    system = gram + jnp.diag(jnp.where(ridge > 0, ridge, 1))
    return jnp.linalg.solve(system, einsum("in,n->i", rows, target))
