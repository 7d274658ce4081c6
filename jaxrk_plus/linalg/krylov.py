"""Preconditioned conjugate gradients that report whether they converged."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

Linear = Callable[[Array], Array]


class Solution(NamedTuple):
    """The result of an iterative solve.

    Attributes:
        value: The last iterate.
        converged: Whether it meets the tolerance.
        steps: Iterations taken.
        residual: The norm of the residual, relative to that of the right-hand side.
    """

    value: Array
    converged: Bool[Array, ""]
    steps: Int[Array, ""]
    residual: Float[Array, ""]


def default_tol(dtype: jnp.dtype) -> float:
    """The tolerance that iterative solvers use in this precision unless told."""
    return 1e-3 if jnp.finfo(dtype).bits <= 32 else 1e-7


def cg(
    matvec: Linear,
    b: Array,
    *,
    precondition: Linear = lambda r: r,
    tol: ArrayLike | None = None,
    max_iter: ArrayLike = 1000,
) -> Solution:
    """Solve `matvec(x) = b` for a symmetric positive-definite operator.

    Derivatives, in `b` and in whatever `matvec` closes over, come from one more solve
    and not from the iterations. They are NaN if that solve fails.

    Args:
        matvec: The operator, on arrays shaped like `b`.
        b: The right-hand side. Use `jax.vmap` to treat columns as separate systems.
        precondition: A symmetric positive-definite approximation of the inverse.
        tol: Bound on the relative residual, which is recomputed at the end because
            the recurrence drifts. By default 1e-3 in float32 and 1e-7 in float64.
        max_iter: The most iterations.
    """
    limit = jnp.asarray(default_tol(b.dtype) if tol is None else tol, b.dtype)

    def solve(matvec: Linear, b: Array) -> Solution:
        run = iterate(
            lambda p, _: matvec(p), lambda z: z, precondition, b, limit / 4, max_iter
        )
        r = b - matvec(run.x)
        residual = jnp.sqrt(_ratio(_dot(r, r), _dot(b, b)))
        return Solution(run.x, run.converged & (residual <= limit), run.steps, residual)

    def value_or_nan(matvec: Linear, b: Array) -> Array:
        solution = solve(matvec, b)
        return jnp.where(solution.converged, solution.value, jnp.nan)

    found = lax.stop_gradient(solve(matvec, b))
    value = lax.custom_root(
        lambda x: matvec(x) - b,
        found.value,
        lambda _, x: x,
        lambda f, y: lax.custom_linear_solve(f, y, value_or_nan, symmetric=True),
    )
    return found._replace(value=value)


class Iterate(NamedTuple):
    """Where `iterate` ended: the solution, its image under the metric, the status."""

    x: Array
    mx: Array
    converged: Bool[Array, ""]
    steps: Int[Array, ""]


def iterate(
    operator: Callable[[Array, Array], Array],
    metric: Linear,
    precondition: Linear,
    b: Array,
    tol: ArrayLike,
    max_iter: ArrayLike,
    noise: ArrayLike = 0.0,
) -> Iterate:
    """Run conjugate gradients from zero in the inner product u·metric(v).

    Args:
        operator: Takes `p` and `metric(p)`, so one step applies `metric` only once.
        metric: Positive semidefinite. `operator` and `precondition` must be
            self-adjoint in it.
        precondition: An approximate inverse of `operator`.
        b: The right-hand side.
        tol: Bound on the preconditioned residual, relative to its start. The plain
            residual must come within three times that, because a singular metric
            cannot see its own null space.
        max_iter: The most iterations.
        noise: The rounding error in an entry of the metric. `operator` and
            `precondition` must be the identity on its null space.
    """
    plain_limit = jnp.square(3 * tol) * _dot(b, b)

    # The scalars travel in one array, because XLA compiles a kernel for each array.
    def step(state: tuple) -> tuple:
        x, mx, r, p, mp, (last_rho, limit, steps, _, _) = state
        z = precondition(r)
        mz = metric(z)
        rho, plain = _dot(r, mz), _dot(r, r)
        limit = jnp.where(steps == 0, jnp.square(tol) * rho, limit)
        blind = jnp.abs(rho) <= noise * plain
        done = (blind | (jnp.abs(rho) <= limit)) & (plain <= plain_limit)
        # What the metric cannot see is removed by one plain step; then start afresh.
        beta = jnp.where(blind, 0, _ratio(rho, last_rho))
        p, mp = z + beta * p, mz + beta * mp
        q = operator(p, mp)
        curvature = _dot(mp, q)
        sound = (rho > 0) & (curvature > 0)
        t = jnp.where(blind, ~done, jnp.where(sound, rho / curvature, 0))
        go_on = ~done & (sound | blind) & (steps + 1 < max_iter)
        scalars = jnp.stack([rho * ~blind, limit, steps + 1, done, go_on])
        return x + t * p, mx + t * mp, r - t * q, p, mp, scalars.astype(b.dtype)

    zeros = jnp.zeros_like(b)
    start = zeros, zeros, b, zeros, zeros, np.array([0, 0, 0, 0, 1], b.dtype)
    x, mx, *_, scalars = lax.while_loop(lambda state: state[-1][-1] > 0, step, start)
    return Iterate(x, mx, scalars[3] > 0, scalars[2].astype(jnp.int32))


def _dot(a: Array, b: Array) -> Array:
    return jnp.sum(a * b)


def _ratio(a: Array, b: Array) -> Array:
    return jnp.where(b == 0, 0, a / b)
