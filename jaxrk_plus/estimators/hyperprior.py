"""The hyperprior that estimators add to their criterion by default."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrk_plus.constraints import NonNegative, constraints_of
from jaxrk_plus.estimators.candidate import Candidate
from jaxrk_plus.estimators.criterion import Expectations
from jaxrk_plus.estimators.sample import Sample
from jaxrk_plus.rkhs.gram import as_vectors
from jaxrk_plus.tuning import gamma_penalty, log_normal_penalty

DAMPING = 0.5  # The likeliest damping.
_SIGNAL_SHAPE = 0.1  # Nearly flat towards zero, so noise gives no signal.
_SIGNAL_RATE = 1 / 60
_DAMPING_SPREAD = 0.5
_LOOSE = 2.0  # The deviation of a log parameter from where it started.


def default_penalty(
    candidate: Candidate,
    start: Candidate,
    kernel: Any,
    sample: Sample,
    expected: Expectations,
) -> Float[Array, ""]:
    """Return minus the log prior of `candidate`, whose plain form is `kernel`.

    It keeps tuning from chasing noise, and from running away on separable data.
    """
    penalty = ((candidate.damping - DAMPING) / _DAMPING_SPREAD) ** 2 / 2
    copies = zip(*map(jax.tree.leaves, candidate.kernels), strict=True)
    free = start.free_names()
    for (name, first, rule), values in zip(
        constraints_of(start.kernels[0]), copies, strict=True
    ):
        if name in free and isinstance(rule, NonNegative):
            at_zero = first == 0
            ratios = (jnp.stack(values) + at_zero) / (first + at_zero)
            shared = jnp.exp(jnp.log(ratios).mean())
            if not name.endswith("amplitude"):
                penalty += log_normal_penalty(shared, 1.0, _LOOSE)
            if ratios.size > 1:
                penalty += log_normal_penalty(ratios, shared, expected.tie)
    if any(name.endswith("amplitude") for name in free):
        kernels = kernel if isinstance(kernel, tuple) else (kernel,)
        mean = sum(signal(k, sample) for k in kernels) / len(kernels)
        penalty += gamma_penalty(mean / expected.unit, _SIGNAL_SHAPE, _SIGNAL_RATE)
    return penalty


def precision_barrier(kernel: Any, sample: Sample, leeway: Any) -> Float[Array, ""]:
    """Zero, until the kernel is larger than the `leeway` that a fit can bear."""
    variances = [v.diag_inner() for v in as_vectors(sample.features(kernel))]
    size = jnp.mean(sample.weights * jnp.stack(variances))
    return jnp.log(jnp.maximum(size / jnp.where(leeway > 0, leeway, jnp.inf), 1)) ** 2


def measured_signal(kernel: Any, sample: Sample) -> float:
    """Return the `signal` of a few of the rows, or 1 if there is none."""
    few = replace(sample, folds=None).subset(256).padded(np.float64)
    with jax.enable_x64():
        return float(signal(kernel, few)) or 1.0


@eqx.filter_jit
def signal(kernel: Any, sample: Sample) -> Float[Array, ""]:
    """How much scores vary among the rows under the prior, times their mean count.

    That belongs here because a classifier sees only its product with the amplitude.
    """
    if not sample.layout.plain:
        variances = sample.features(kernel).diag_inner()
    else:
        # A wide kernel is mostly a constant, which is no signal. The rows are shuffled,
        # so neighbours make random pairs.
        x, y = sample.points, jnp.roll(sample.points, 1, 0)
        values = kernel.paired(jnp.vstack([x, y, x]), jnp.vstack([x, y, y]))
        shares = np.array([[0.5], [0.5], [-0.9999]], values.dtype)
        variances = shares * values.reshape(3, -1)
    return jnp.sum(sample.counts * variances) / jnp.sign(sample.weights).sum()
