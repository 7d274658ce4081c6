"""The mode of a likelihood times a Gaussian prior, by damped Newton steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxrk_plus.linalg import Gram, NewtonSolver, default_tol, fence, implicit_optimum
from jaxrk_plus.linalg.krylov import Linear
from jaxrk_plus.models.softmax import Likelihood, QuadraticLoss, SoftmaxLoss

_MOST_CG_STEPS = np.int32(1000)
_QUICK_SOLVE = 3  # A preconditioner is kept while solves take no more steps.
_TRIAL_LENGTHS = np.append(0, 2.0 ** np.arange(-9, 2))


class Settings(eqx.Module):
    """How to solve: which preconditioner to build, how accurately, for how long."""

    invert: Callable[[Any, Any], Callable] = eqx.field(static=True)
    tol: Float[Array, ""]
    max_iter: Int[Array, ""]

    def solver(self, gram: Gram, curvature: Linear, tol: Array) -> NewtonSolver:
        inverse = self.invert(*lax.stop_gradient((gram, curvature)))
        return NewtonSolver(inverse, tol, _MOST_CG_STEPS)


class Mode(NamedTuple):
    """Where Newton's method stands.

    Attributes:
        coef: The coefficients α.
        scores: Kα.
        steps: Newton steps taken.
        change: How far the last step moved any score u, relative to 1 + |u|.
        noise: The rounding error in the scores, on the same scale.
        converged: Whether both are small enough.
        stalled: Whether more steps cannot help.
    """

    coef: Float[Array, "n c"]
    scores: Float[Array, "n c"]
    steps: Int[Array, ""]
    change: Float[Array, ""]
    noise: Float[Array, ""]
    converged: Bool[Array, ""]
    stalled: Bool[Array, ""]


def find_mode(
    gram: Gram,
    loss: Likelihood,
    start: Float[Array, "n c"] | None,
    settings: Settings,
    near: Float[Array, "n c"] | None = None,
) -> tuple[Mode, NewtonSolver]:
    """Minimise loss(Kα) + αᵀKα/2, differentiably in `gram` and `loss`.

    Args:
        gram: K.
        loss: The loss.
        start: Coefficients to start from.
        settings: How to solve.
        near: Scores at which the first step expands the loss. With an exact solve they
            are a better warm start, as a new kernel moves them less than it moves α.

    Returns:
        The mode, and a solver for the Newton system there.
    """
    mode = _newton(*lax.stop_gradient((gram, loss, start, settings, near)))
    solver = settings.solver(gram, loss.curvature(mode.scores), settings.tol)
    coef, scores = implicit_optimum(gram, loss, solver, *mode[:2], mode.converged)
    return mode._replace(coef=coef, scores=scores), solver


def step_without(
    gram: Gram, loss: SoftmaxLoss, mode: Mode, solver: NewtonSolver, kept: Array
) -> tuple[Float[Array, "n c"], Bool[Array, ""]]:
    """Take one Newton step from `mode`, on the `kept` rows alone (Seeger, 2008).

    Returns:
        The scores of all rows after the step, and whether the solve converged.
    """
    own = loss.on(kept)
    force = own.force(mode.scores)
    model = QuadraticLoss(mode.scores, force, own.curvature(mode.scores))
    step = solver(*lax.stop_gradient((gram, model.hessian, force - mode.coef)))
    moved = mode.coef + step.x, mode.scores + step.mx
    return (
        implicit_optimum(gram, model, solver, *moved, step.converged)[1],
        step.converged,
    )


def _newton(
    gram: Gram,
    loss: Likelihood,
    start: Array | None,
    settings: Settings,
    near: Array | None,
) -> Mode:
    origin = loss.origin()
    most_noise = 10 * default_tol(origin.dtype)

    def centre(mode: Mode) -> Array:
        return mode.scores if near is None else jnp.where(mode.steps, mode.scores, near)

    def step(mode: Mode, inverse: Linear) -> tuple[Mode, Array]:
        coef, scores, at = mode.coef, mode.scores, centre(mode)
        curvature, force = loss.curvature(at), loss.force(at)
        if near is not None:
            force += curvature(at - scores)
        # Rough steps far from the mode, and no finer than `tol` needs near it.
        needed = jnp.maximum(jnp.sqrt(mode.change), settings.tol / mode.change) / 3
        solver = NewtonSolver(inverse, jnp.minimum(needed, 0.2), _MOST_CG_STEPS)
        newton = solver(gram, curvature, force - coef)
        change = _relative(newton.mx, scores)
        small = change <= settings.tol
        t = jnp.where(small, 1, _line_search(loss, coef, scores, newton.x, newton.mx))
        coef += t * newton.x
        scores += t * newton.mx
        # Recomputing the scores measures their rounding error. It also corrects it,
        # until the steps are so small that they would only chase fresh noise.
        fresh = gram.apply(coef)
        noise = _relative(fresh - scores, scores)
        scores = jnp.where(noise < change / 30, fresh, scores)
        real = near is None or mode.steps > 0  # A step from `near` proves nothing.
        settled = real & small & newton.converged
        converged = settled & (noise <= jnp.maximum(settings.tol, most_noise))
        stalled = real & ~converged & (settled | ~(t * change > 0))
        moved = Mode(coef, scores, mode.steps + 1, change, noise, converged, stalled)
        return moved, newton.steps

    def unfinished(mode: Mode) -> Array:
        return ~mode.converged & ~mode.stalled & (mode.steps < settings.max_iter)

    def with_one_inverse(mode: Mode) -> Mode:
        inverse = settings.invert(gram, loss.curvature(centre(mode)))
        return lax.while_loop(
            lambda state: unfinished(state[0]) & (state[1] <= _QUICK_SOLVE),
            lambda state: step(state[0], inverse),
            (mode, jnp.int32(0)),
        )[0]

    coef = scores = origin
    if start is not None:
        # A start from another kernel can be worse than none, so take only what helps.
        reached = gram.apply(start)
        t = _line_search(loss, coef, scores, start, reached)
        coef, scores = t * start, t * reached
    one, no = jnp.ones((), origin.dtype), jnp.array(False)
    first = Mode(coef, scores, jnp.int32(0), one, one, no, no)
    return lax.while_loop(unfinished, with_one_inverse, first)


def _relative(difference: Array, scores: Array) -> Array:
    return jnp.max(jnp.abs(difference) / (1 + jnp.abs(scores)))


@jax.jit
def _line_search(
    loss: Likelihood, coef: Array, scores: Array, d_coef: Array, d_scores: Array
) -> Array:
    """Find where the objective's slope, which outlasts its value in float32, is zero.

    The objective is convex, and each trial length is twice the last, so interpolating
    between two of them is sure to lower it.
    """

    def slope(t: Array) -> Array:
        force = loss.force(scores + t * d_scores)
        return fence(jnp.sum(d_scores * (coef + t * d_coef - force)))

    lengths = _TRIAL_LENGTHS.astype(coef.dtype)
    slopes = jax.vmap(slope)(jnp.asarray(lengths))
    before, after = slopes[:-1], slopes[1:]
    share = jnp.where(after < 0, 1, before / (before - after))
    return jnp.sum(jnp.where(before < 0, share * np.diff(lengths), 0))
