"""The mean of a softmax under a normal distribution."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import entr, logsumexp
from jaxtyping import Array, Float

from jaxrk_plus.linalg import matmul, row_sums
from jaxrk_plus.linalg.factor import factorise
from jaxrk_plus.models.gpc.links import Logit
from jaxrk_plus.models.softmax import log_softmax, softmax

_POINTS = 512
_PEAK_STEPS = 20


@functools.cache
def even_normals(count: int, width: int) -> Float[np.ndarray, "count width"]:
    """Return fixed points that cover a standard normal more evenly than draws do."""
    from scipy.stats import qmc  # Slow to import.

    sampler = qmc.MultivariateNormalQMC(np.zeros(width), seed=0)
    return sampler.random(1 << (count - 1).bit_length())[:count]


def softmax_log_proba(
    mean: Float[Array, "m c"], covariance: Float[Array, "m c c"]
) -> Float[Array, "m c"]:
    """Return log E[softmax(f)] for each row's normal f.

    Each class has its own importance sampler, centred on the peak of its integrand, so
    a tiny probability has a small relative error too.
    """
    if mean.shape[1] == 2:
        variance = covariance[:, 0, 0] + covariance[:, 1, 1] - 2 * covariance[:, 0, 1]
        return Logit().log_proba(mean[:, 1] - mean[:, 0], variance)
    rows = max(1, 2**19 // (_POINTS * mean.shape[1] ** 2))
    one_row = jax.checkpoint(lambda moments: _one_row(*moments))
    return log_softmax(lax.map(one_row, (mean, covariance), batch_size=rows))


def _one_row(mean: Array, covariance: Array) -> Array:
    # The likeliest classes get the best-covered coordinates, whatever their labels.
    order = jnp.argsort(-mean)
    mean, covariance = mean[order], covariance[order][:, order]
    # Only differences matter.
    spread = covariance[1:, 1:] - covariance[1:, :1] - covariance[:1, 1:]
    spread += covariance[0, 0]
    noise = 64 * jnp.finfo(mean.dtype).eps * (1 + jnp.trace(covariance))
    lower = factorise(spread + noise * jnp.eye(len(spread), dtype=mean.dtype)).factor
    root = jnp.pad(lower, ((1, 0), (0, 0)))

    shifts = lax.stop_gradient(_peaks(mean, root))
    z = even_normals(_POINTS, len(spread)).astype(mean.dtype).T
    centres, draws = mean + matmul(shifts, root.T), matmul(root, z)
    own = jnp.diagonal(centres)[:, None] + draws
    logs = own - logsumexp(centres.T[:, :, None] + draws[:, None], 0)
    logs -= matmul(shifts, z) + row_sums(shifts**2) / 2
    return logsumexp(logs, 1)[jnp.argsort(order)]


def _peaks(mean: Array, root: Array) -> Float[Array, "c c-1"]:
    """For each class c, find about where softmax(mean + root·z)[c]·N(z) is highest.

    These are Frank-Wolfe steps on the dual, whose unknown is the softmax at the peak.
    """
    eye = jnp.eye(len(mean), dtype=mean.dtype)

    def step(_: Array, p: Array) -> Array:
        scores = mean + matmul(matmul(eye - p, root), root.T)
        q = softmax(scores)
        gap = row_sums(scores * (q - p) + entr(q) - entr(p))
        stiffness = row_sums(matmul(q - p, root) ** 2)
        return p + jnp.clip(gap / (stiffness + 1e-30), 0, 1) * (q - p)

    return matmul(eye - lax.fori_loop(0, _PEAK_STEPS, step, eye), root)
