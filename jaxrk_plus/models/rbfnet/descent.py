"""Minimising inside a compiled program, at one evaluation a step so that it batches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

_MEMORY = 30
_WINDOW = 20  # Progress is judged over this many evaluations.
_FIRST_STEP, _LONGEST_STEP = 0.1, 2.0


class Limits(NamedTuple):
    """When to stop; see `jaxrk_plus.models.rbfnet.fit`."""

    tol: Float[Array, ""]
    ftol: Float[Array, ""]
    max_iter: Int[Array, ""]


class Descent(NamedTuple):
    """The best point so far, with its value and gradient."""

    x: Float[Array, " p"]
    value: Float[Array, ""]
    gradient: Float[Array, " p"]
    evaluations: Int[Array, ""]
    converged: Bool[Array, ""]


def minimise(
    objective: Callable[[Array], Array],
    start: Array,
    limits: Limits,
    floor: Array,
    optimizer: Any,
) -> Descent:
    """Descend by L-BFGS with backtracking, or by an optax `optimizer`.

    Args:
        objective: The function.
        start: The first point.
        limits: When to stop.
        floor: A value that is as good as zero.
        optimizer: `None` for L-BFGS.
    """
    memory, propose = (
        _lbfgs(start) if optimizer is None else _optax(optimizer, objective, start)
    )

    def step(state: tuple) -> tuple:
        best, trial, memory, mark = state
        value, gradient = jax.value_and_grad(objective)(trial)
        seen = best._replace(x=trial, value=value, gradient=gradient)
        trial, memory = propose(best, seen, memory)
        best = _either(value <= best.value, seen, best)

        count, due = best.evaluations + 1, best.evaluations % _WINDOW == 0
        # An optimiser that is overshooting has not settled, however still its best is.
        level = best.value if optimizer is None else value
        settled = due & (jnp.abs(mark - level) <= limits.ftol * (level + floor))
        converged = settled | (jnp.linalg.norm(best.gradient) <= limits.tol)
        best = best._replace(evaluations=count, converged=converged)
        return best, trial, memory, jnp.where(due, level, mark)

    huge = jnp.full((), jnp.inf, start.dtype)
    first = Descent(start, huge, start + huge, jnp.int32(0), jnp.array(False))
    return lax.while_loop(
        lambda s: ~s[0].converged & (s[0].evaluations < limits.max_iter),
        step,
        (first, start, memory, huge),
    )[0]


def _lbfgs(start: Array) -> tuple[Any, Callable]:
    import optax  # Slow to import.

    scaling = optax.scale_by_lbfgs(_MEMORY)
    empty = scaling.init(start)

    def propose(best: Descent, seen: Descent, memory: Any) -> tuple[Array, Any]:
        step, remembered = scaling.update(seen.gradient, memory, seen.x)
        # Without a line search the curvature may be negative; then start afresh.
        fresh = (memory.count == 0) | ~(jnp.vdot(step, seen.gradient) > 0)
        restart = empty._replace(
            count=empty.count + 1, params=seen.x, updates=seen.gradient
        )
        step, remembered = _either(fresh, (seen.gradient, restart), (step, remembered))
        length = jnp.abs(step).max() + jnp.finfo(step.dtype).tiny
        step *= jnp.where(
            fresh, _FIRST_STEP / length, jnp.minimum(_LONGEST_STEP / length, 1)
        )
        back = best.x + 0.3 * (seen.x - best.x), memory
        return _either(seen.value <= best.value, (seen.x - step, remembered), back)

    return empty, propose


def _optax(optimizer: Any, objective: Callable, start: Array) -> tuple[Any, Callable]:
    import optax

    def propose(best: Descent, seen: Descent, memory: Any) -> tuple[Array, Any]:
        step, memory = optax.with_extra_args_support(optimizer).update(
            seen.gradient,
            memory,
            seen.x,
            value=seen.value,
            grad=seen.gradient,
            value_fn=objective,
        )
        return seen.x + step, memory

    return optimizer.init(start), propose


def _either(first: Array, a: Any, b: Any) -> Any:
    return jax.tree.map(lambda u, v: jnp.where(first, u, v), a, b)
