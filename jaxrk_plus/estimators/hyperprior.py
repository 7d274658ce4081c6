"""The hyperprior that estimators add to their criterion by default."""

from collections import defaultdict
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
from jaxrk_plus.estimators.layout import Precomputed
from jaxrk_plus.estimators.sample import Sample
from jaxrk_plus.kern.base import Kernel, SumKernel, summands
from jaxrk_plus.rkhs.gram import as_vectors
from jaxrk_plus.tuning import gamma_penalty, log_normal_penalty, sparsity_penalty

DAMPING = 0.5  # The likeliest damping.
_SIGNAL_SHAPE = 0.1  # Nearly flat towards zero, so noise gives no signal.
_SIGNAL_RATE = 1 / 60
_DAMPING_SPREAD = 0.5
_LOOSE = 2.0  # The deviation of a log parameter from where it started.
_MOST_PAIRS = 1024
_MANY_TERMS = 5  # A sum of so many is a choice among kernels.
_TERM_TIE = 0.7  # The deviation among the logarithms of their like parameters.
_FAINT = 1e-3  # Of the first signal: a term that is as good as left out.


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
    free, groups = start.free_names(), defaultdict(list)
    many = len(summands(start.kernels[0])) >= _MANY_TERMS
    for (name, first, rule), values in zip(
        constraints_of(start.kernels[0]), copies, strict=True
    ):
        if name in free and isinstance(rule, NonNegative):
            at_zero = first == 0
            ratios = (jnp.stack(values) + at_zero) / (first + at_zero)
            shared = _geometric_mean(ratios)
            if not name.endswith("amplitude"):
                # Among many candidates, some useless one would narrow onto chance.
                groups[name.rpartition(".")[2] if many else name].append(shared)
            if ratios.size > 1:
                penalty += log_normal_penalty(ratios, shared, expected.tie)
    for group in map(jnp.stack, groups.values()):
        penalty += log_normal_penalty(_geometric_mean(group), 1.0, _LOOSE)
        if len(group) > 1:
            penalty += log_normal_penalty(group, _geometric_mean(group), _TERM_TIE)
    if any(name.endswith("amplitude") for name in free):
        kernels = kernel if isinstance(kernel, tuple) else (kernel,)
        terms = [summands(k) if sample.layout.plain else [k] for k in kernels]
        sizes = jnp.array(_signals(terms, sample)).mean(0)
        if len(sizes) >= _MANY_TERMS and expected.start is not None:
            penalty += sparsity_penalty(sizes, _FAINT * expected.start * expected.unit)
        penalty += gamma_penalty(
            sizes.sum() / expected.unit, _SIGNAL_SHAPE, _SIGNAL_RATE
        )
    return penalty


def _geometric_mean(values: Array) -> Float[Array, ""]:
    return jnp.exp(jnp.log(values).mean())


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
    # A wide kernel is mostly a constant, which is no signal. The rows are shuffled, so
    # neighbours make random pairs.
    shares = np.array([[0.5], [0.5], [-0.9999]], sample.weights.dtype)
    counts, used = sample.counts, jnp.sign(sample.weights)
    if sample.layout.plain and eqx.is_array(sample.points):
        x, y = sample.points, jnp.roll(sample.points, 1, 0)
        values = kernel.paired(jnp.vstack([x, y, x]), jnp.vstack([x, y, y]))
        variances = shares * values.reshape(3, -1)
    elif sample.layout.plain or isinstance(sample.layout, Precomputed):
        rows = np.arange(min(len(sample), _MOST_PAIRS))
        vector, counts, used = sample.features(kernel), counts[rows], used[rows]
        own, before = vector.diag_inner(), np.roll(rows, 1)
        across = vector[rows].diag_inner(vector[before])
        variances = shares * jnp.stack([own[rows], own[before], across])
    else:
        variances = sample.features(kernel).diag_inner()
    return jnp.sum(counts * variances) / used.sum()


def shares_of_terms(kernel: Any, sample: Sample) -> Float[np.ndarray, " k"] | None:
    """Return each term's share of the `signal`, if `kernel` is a sum on a table."""
    if not (isinstance(kernel, SumKernel) and sample.layout.plain):
        return None
    few = replace(sample, folds=None).subset(_MOST_PAIRS).padded(np.float64)
    with jax.enable_x64():
        sizes = np.array(_signals(summands(kernel), few))
    return sizes / (sizes.sum() or 1)


@eqx.filter_jit
def _signals(kernels: list, sample: Sample) -> list:
    return jax.tree.map(
        lambda k: signal(k, sample), kernels, is_leaf=lambda k: isinstance(k, Kernel)
    )
