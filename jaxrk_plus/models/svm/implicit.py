"""Derivatives of a solved dual, from its KKT conditions.

A variable on a bound moves with the bound. The free ones move so that their rows stay
on the margin and the sum stays zero, which is one linear system in the free rows.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxrk_plus.linalg import Gram, default_tol
from jaxrk_plus.linalg.factor import factorise, plus_diagonal, with_rounding_jitter
from jaxrk_plus.linalg.implicit import tangent_of
from jaxrk_plus.linalg.krylov import Linear, iterate
from jaxrk_plus.models.svm.dual import Box, Dual
from jaxrk_plus.models.svm.schemes import Problems

_MOST_FACTORED = 2048
_MOST_CG_STEPS = 2000


Stack = Float[Array, "p m"]


@eqx.filter_custom_jvp
def implicit_duals(
    gram: Gram, limits: Stack, problems: Problems, duals: Dual
) -> tuple[Stack, Stack]:
    """Return each dual's β and slack, differentiable in `gram` and `limits`.

    Derivatives are NaN unless it converged. This takes all problems at once because,
    inside a loop, jax 0.10 would drop the rule from a second derivative.
    """
    return duals.coef, duals.slack


@implicit_duals.def_jvp
def _implicit_duals_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    gram, limits, problems, duals = primals
    solved = implicit_duals(*primals)

    @jax.checkpoint
    def change(inputs: tuple) -> tuple[Array, Array]:
        problem, limits, d_limits, (coef, slack), ok = inputs
        own, box = problem.part_of(gram), Box.of(problem.signs, limits)
        free = box.free(coef)
        # A row with no weight yet would go to its bound if it lies inside the margin.
        inside = problem.signs * (slack - box.bias(coef, slack)) > 0
        capped = jnp.where(limits > 0, ~free & (coef != 0), inside)
        d_coef = jnp.zeros_like(coef)
        if d_limits is not None:
            d_coef = jnp.where(capped, problem.signs * d_limits, 0)
        d_slack = -tangent_of(
            lambda g: problem.part_of(g) @ coef, gram, tangents[0], coef
        )

        solve = _solver(own, free, ok)
        wanted = solve(jnp.where(free, d_slack - own @ d_coef, 0))
        per_bias = solve(free.astype(coef.dtype))
        total = jnp.where(free.any(), per_bias.sum(), 1)
        d_coef += wanted - per_bias * (jnp.sum(wanted + d_coef) / total)
        return d_coef, d_slack - own @ d_coef

    return solved, lax.map(
        change, (problems, limits, tangents[1], solved, duals.converged)
    )


def _solver(gram: Gram, free: Bool[Array, " n"], ok: Array) -> Linear:
    """Solve with the free rows' Gram matrix, plus a constant that the bias absorbs."""
    n, diagonal = len(free), lax.stop_gradient(gram.diag())
    offset = jnp.where(free, diagonal, 0).max()
    offset += offset == 0
    # Free rows may be linearly dependent, and then β is not unique but the scores are.
    ridge = 64 * jnp.finfo(diagonal.dtype).eps * offset

    def matvec(x: Array) -> Array:
        own = free * x
        return jnp.where(free, gram @ own + offset * own.sum() + ridge * own, x)

    # Usually the free rows are few, and then this preconditioner is exact.
    count = min(n, max(n // 2, 256), _MOST_FACTORED)
    index = lax.top_k(free.astype(jnp.float32), count)[1]
    own, block = free[index], lax.stop_gradient(gram).block(index, index)
    corner = plus_diagonal(own[:, None] * (block + offset) * own, ~own * offset)
    system = factorise(with_rounding_jitter(corner)[0])

    def precondition(r: Array) -> Array:
        return (r / offset).at[index].set(system.solve(r[index, None])[:, 0])

    def solve(matvec: Linear, b: Array) -> Array:
        tol: Any = default_tol(b.dtype)
        run = iterate(
            lambda p, _: matvec(p),
            lambda z: z,
            precondition,
            free * b,
            tol,
            _MOST_CG_STEPS,
        )
        return jnp.where(ok & run.converged, jnp.where(free, run.x, b), jnp.nan)

    return lambda b: lax.custom_linear_solve(matvec, b, solve, symmetric=True)
