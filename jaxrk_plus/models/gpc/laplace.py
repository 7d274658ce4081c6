"""Laplace's approximation: the Gaussian with the posterior's mode and curvature."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxrk_plus.models.gpc.links import BinaryLoss
from jaxrk_plus.models.gpc.priors import Prior
from jaxrk_plus.models.gpc.sites import Approximation, diagonal_inverse, log_det
from jaxrk_plus.models.mode import Settings, find_mode
from jaxrk_plus.models.preconditioners import landmark_inverse, no_inverse
from jaxrk_plus.models.softmax import SoftmaxLoss

_PLAIN_ROWS = 1024  # Up to here a preconditioner costs more than it saves.


def laplace(
    prior: Prior,
    loss: BinaryLoss | SoftmaxLoss,
    start: Float[Array, "n c"] | None,
    tol: Array,
    max_iter: Array,
) -> Approximation:
    """Find the mode, from the scores `start` of an earlier one if there are any."""
    if isinstance(loss, BinaryLoss):
        settings = Settings(diagonal_inverse, tol, max_iter)
        mode, _ = find_mode(prior, loss, None, settings, start)
        precision = loss.curvature(mode.scores).precision
    else:
        invert = no_inverse if len(prior) <= _PLAIN_ROWS else landmark_inverse
        coef = None if start is None else loss.force(start)
        mode, _ = find_mode(prior, loss, coef, Settings(invert, tol, max_iter))
        precision = prior.softmax_sites(loss.curvature(mode.scores))
    cost = jnp.sum(mode.coef * mode.scores) + log_det(prior, precision)
    value = -loss.value(mode.scores) - cost / 2 + jnp.where(mode.converged, 0, jnp.nan)
    return Approximation(
        value,
        lax.stop_gradient(mode.scores),
        mode.coef,
        mode.scores,
        precision,
        mode.converged,
        mode.steps,
    )
