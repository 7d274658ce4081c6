"""Elliptical slice sampling of the posterior, and annealing for its evidence.

The posterior is written as a Gaussian approximation times what that leaves over.
Annealing starts from the approximation, and most ellipses follow it, which needs far
fewer steps than the prior would. The others follow the prior, whose tails are the
posterior's. In the limit, no result depends on the approximation.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import logsumexp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrk_plus.linalg import einsum, fence, matmul
from jaxrk_plus.linalg.factor import factorise
from jaxrk_plus.linalg.krylov import Linear
from jaxrk_plus.models.gpc.diagnostics import effective_size, split_r_hat
from jaxrk_plus.models.gpc.links import BinaryLoss
from jaxrk_plus.models.gpc.priors import InducingPrior
from jaxrk_plus.models.softmax import SoftmaxLoss

KEPT = 128  # Draws kept from each chain.
_MOST_SHRINKS = 100


class Chains(NamedTuple):
    """What sampling found.

    Attributes:
        draws: The latent functions' weights on the whitened basis.
        log_evidence: The logarithm of the chains' mean annealing weight.
        log_evidence_error: Its standard error.
        r_hat: Split R̂ of the latent value at each training row.
        effective_size: How many independent draws each of those is worth.
    """

    draws: Float[Array, "s m c"]
    log_evidence: Float[Array, ""]
    log_evidence_error: Float[Array, ""]
    r_hat: Float[Array, "n c"]
    effective_size: Float[Array, "n c"]


class _Point(NamedTuple):
    weights: Array  # On the whitened basis, where the prior is standard normal.
    scores: Array  # Of the training rows.


def sample_posterior(
    key: PRNGKeyArray,
    prior: InducingPrior,
    loss: BinaryLoss | SoftmaxLoss,
    coef: Float[Array, "n c"],
    curvature: Linear,
    chains: int,
    steps: Array,
) -> Chains:
    """Anneal each chain for `steps` steps, then sample for as many more.

    Args:
        key: The source of randomness.
        prior: The prior.
        loss: Minus the log likelihood.
        coef: The weights of the rows in the approximation's mean.
        curvature: The Hessian of its sites.
        chains: The number of chains.
        steps: The number of steps.
    """
    values, centre = prior.matrix, matmul(prior.matrix, coef)
    system = factorise(_precision(values, curvature, coef.shape[1]))
    root = system.whiten(jnp.eye(centre.size, dtype=coef.dtype))

    def at(weights: Array) -> _Point:
        weights = weights.reshape(centre.shape)
        return _Point(weights, matmul(weights.T, values).T)

    middle = at(centre)

    def terms(scores: Array) -> tuple[Array, Array]:
        """The log of the sites, and of the posterior over the approximation."""
        shift = scores - middle.scores
        sites = fence(jnp.sum(shift * (coef - curvature(shift) / 2)))
        return sites, -fence(loss.value(scores)) - sites

    def move(
        key: PRNGKeyArray, old: _Point, now: tuple, heat: Array, wide: Array
    ) -> _Point:
        first, second = jax.random.split(key)
        z = jax.random.normal(first, (centre.size,), coef.dtype)
        other = at(lax.cond(wide, lambda: z, lambda: matmul(z, root)))

        def on_ellipse(angle: Array, origin: Array, start: Array, side: Array) -> Array:
            origin *= ~wide
            return origin + (start - origin) * jnp.cos(angle) + side * jnp.sin(angle)

        def rise(angle: Array) -> Array:
            sites, excess = terms(
                on_ellipse(angle, middle.scores, old.scores, other.scores)
            )
            return wide * (sites - now[0]) + heat * (excess - now[1])

        angle = _slice_angle(second, rise, coef.dtype)
        return jax.tree.map(partial(on_ellipse, angle), middle, old, other)

    def run(key: PRNGKeyArray) -> tuple:
        def step(t: Array, state: tuple) -> tuple:
            old, log_weight, kept = state
            before, heat = (
                jnp.minimum(s / steps, 1).astype(coef.dtype) for s in (t, t + 1)
            )
            now = terms(old.scores)
            new = move(jax.random.fold_in(key, t + 1), old, now, heat, t % 8 == 7)
            log_weight += (heat - before) * now[1]
            # Each place ends up with the last draw of its share of the steps.
            place = jnp.maximum(t - steps, 0) * KEPT // steps
            return new, log_weight, kept.at[place].set(new.weights)

        z = jax.random.normal(jax.random.fold_in(key, 0), (centre.size,), coef.dtype)
        kept = jnp.zeros((KEPT, *centre.shape), coef.dtype)
        start = at(centre.ravel() + matmul(z, root)), jnp.zeros((), coef.dtype), kept
        return lax.fori_loop(0, 2 * steps, step, start)[1:]

    log_weights, draws = jax.vmap(run)(jax.random.split(key, chains))
    latent = einsum("mn,ktmc->ktnc", values, draws)
    log_mean = logsumexp(log_weights) - jnp.log(chains)
    return Chains(
        draws.reshape(-1, *centre.shape),
        log_mean - (jnp.sum(centre**2) + system.log_det()) / 2,
        jnp.exp(log_weights - log_mean).std(ddof=1) / chains**0.5,
        split_r_hat(latent),
        effective_size(latent),
    )


def _precision(values: Float[Array, "m n"], curvature: Linear, c: int) -> Array:
    """Return the approximation's precision for all m·c weights."""
    (m, n), units = values.shape, jnp.eye(c, dtype=values.dtype)
    blocks = jax.vmap(lambda unit: curvature(jnp.broadcast_to(unit, (n, c))).T)(units)
    pairs = lax.map(lambda w: matmul(values * w, values.T), blocks.reshape(-1, n))
    hessian = pairs.reshape(c, c, m, m).transpose(2, 0, 3, 1).reshape(m * c, m * c)
    return hessian + jnp.eye(m * c, dtype=values.dtype)


def _slice_angle(key: PRNGKeyArray, rise: Callable, dtype: Any) -> Array:
    """Draw an angle in the slice through 0 (Murray, Adams and MacKay, 2010)."""
    uniform = jax.random.uniform(key, (_MOST_SHRINKS + 2,), dtype)
    level = jnp.log(uniform[-1])

    def shrink(state: tuple) -> tuple:
        low, high, count, _, _ = state
        angle = low + (high - low) * uniform[count]
        low, high = jnp.where(angle < 0, angle, low), jnp.where(angle < 0, high, angle)
        return low, high, count + 1, angle, rise(angle) > level

    high = 2 * jnp.pi * uniform[-2]
    *_, angle, accepted = lax.while_loop(
        lambda state: ~state[4] & (state[2] < _MOST_SHRINKS),
        shrink,
        (high - 2 * jnp.pi, high, 0, high, False),
    )
    return angle * accepted
