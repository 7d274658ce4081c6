"""The mode of a softmax model under a Gaussian prior, by damped Newton steps."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxrk_plus.linalg import Gram, NewtonSolver, default_tol, fence, implicit_optimum
from jaxrk_plus.models.softmax import QuadraticLoss, SoftmaxCurvature, SoftmaxLoss

_MOST_CG_STEPS = 1000
_TRIAL_LENGTHS = np.append(0, 2.0 ** np.arange(-9, 2))


class Settings(eqx.Module):
    """How to solve: which preconditioner to build, how accurately, for how long."""

    invert: Callable[[Gram, SoftmaxCurvature], Callable] = eqx.field(static=True)
    tol: Float[Array, ""]
    max_iter: Int[Array, ""]

    def solver(
        self, gram: Gram, curvature: SoftmaxCurvature, tol: Array
    ) -> NewtonSolver:
        inverse = self.invert(*lax.stop_gradient((gram, curvature)))
        return NewtonSolver(inverse, tol, jnp.int32(_MOST_CG_STEPS))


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
    gram: Gram, loss: SoftmaxLoss, start: Float[Array, "n c"] | None, settings: Settings
) -> tuple[Mode, NewtonSolver]:
    """Minimise loss(Kα) + αᵀKα/2, differentiably in `gram` and `loss`.

    Returns:
        The mode, and a solver for the Newton system there.
    """
    mode = _newton(*lax.stop_gradient((gram, loss, start, settings)))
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
    gram: Gram, loss: SoftmaxLoss, start: Array | None, settings: Settings
) -> Mode:
    most_noise = 10 * default_tol(loss.counts.dtype)

    def step(mode: Mode) -> Mode:
        coef, scores = mode.coef, mode.scores
        curvature = loss.curvature(scores)
        # Rough steps far from the mode, and no finer than `tol` needs near it.
        needed = jnp.maximum(jnp.sqrt(mode.change), settings.tol / mode.change) / 3
        solver = settings.solver(gram, curvature, jnp.minimum(needed, 0.2))
        newton = solver(gram, curvature, loss.force(scores) - coef)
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
        settled = small & newton.converged
        converged = settled & (noise <= jnp.maximum(settings.tol, most_noise))
        stalled = ~converged & (settled | ~(t * change > 0))
        return Mode(coef, scores, mode.steps + 1, change, noise, converged, stalled)

    coef = scores = jnp.zeros_like(loss.counts)
    if start is not None:
        # A start from another kernel can be worse than none, so take only what helps.
        reached = gram.apply(start)
        t = _line_search(loss, coef, scores, start, reached)
        coef, scores = t * start, t * reached
    one, no = jnp.ones((), loss.counts.dtype), jnp.array(False)
    return lax.while_loop(
        lambda mode: ~mode.converged & ~mode.stalled & (mode.steps < settings.max_iter),
        step,
        Mode(coef, scores, jnp.int32(0), one, one, no, no),
    )


def _relative(difference: Array, scores: Array) -> Array:
    return jnp.max(jnp.abs(difference) / (1 + jnp.abs(scores)))


@jax.jit
def _line_search(
    loss: SoftmaxLoss, coef: Array, scores: Array, d_coef: Array, d_scores: Array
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
