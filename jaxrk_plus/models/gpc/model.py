"""Checking a classification problem, and running one kind of inference on it."""

from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxrk_plus._arrays import as_count, as_finite, as_setting
from jaxrk_plus.linalg import default_tol, require_memory
from jaxrk_plus.models.folds import Folds, as_folds
from jaxrk_plus.models.gpc.ep import expectation_propagation
from jaxrk_plus.models.gpc.laplace import laplace
from jaxrk_plus.models.gpc.links import BinaryLoss, Diagonal, Link, Logit, Probit
from jaxrk_plus.models.gpc.mcmc import KEPT, sample_posterior
from jaxrk_plus.models.gpc.posterior import (
    GaussianPosterior,
    Posterior,
    SampledPosterior,
)
from jaxrk_plus.models.gpc.priors import ExactPrior, InducingPrior, Prior
from jaxrk_plus.models.gpc.sites import Approximation, Covariance
from jaxrk_plus.models.nystrom.centers import as_centers
from jaxrk_plus.models.softmax import SoftmaxLoss
from jaxrk_plus.models.targets import signed_class_counts
from jaxrk_plus.rkhs import Vec
from jaxrk_plus.rkhs.base import checked_vector

Inference = Literal["laplace", "ep", "mcmc"]
LinkName = Literal["logit", "probit", "softmax"]

_LINKS: dict[str, Link | None] = {"logit": Logit(), "probit": Probit(), "softmax": None}
_MOST_R_HAT = 1.1


def fit(
    features: Vec,
    y: ArrayLike,
    *,
    inference: Inference = "laplace",
    link: LinkName | None = None,
    n_classes: int | None = None,
    sample_weight: ArrayLike | None = None,
    inducing: int | ArrayLike | Vec | None = None,
    key: PRNGKeyArray | None = None,
    tol: ArrayLike | None = None,
    max_iter: ArrayLike = 200,
    start: Float[ArrayLike, "n k"] | None = None,
    n_chains: int = 8,
    n_steps: int = 2048,
) -> Posterior:
    """Return the posterior. Except for MCMC, it is differentiable in every array.

    Args:
        features: A vector of n elements.
        y: Labels -1 and 1, or class numbers from 0; or probabilities, shaped (n, c).
        inference: `"laplace"`, `"mcmc"` or, for two classes, `"ep"`.
        link: `"logit"`, which is `"softmax"` for over two classes, or `"probit"`. By
            default it is probit for EP, and otherwise logit.
        n_classes: The number of classes, if `y` misses the last class, or is traced
            and has over two.
        sample_weight: A weight of k equals k copies of the row; 0 leaves it out.
        inducing: m inducing points, as points or a vector, or a number of rows to draw.
            They take the cost from O(n³) to O(nm²). By default the prior is exact.
        key: The source of randomness, for MCMC or for drawing inducing points.
        tol: Stop when a Newton step moves no score u by over `tol`·(1 + |u|), or a
            sweep moves no row's marginal by about that share of its deviation. By
            default 1e-3 in float32 and 1e-7 in float64.
        max_iter: The most Newton steps or sweeps.
        start: The `state` that `approximate` gave for the same rows.
        n_chains: The number of Markov chains.
        n_steps: The steps for which each anneals, and then for which it samples.
    """
    problem = _problem(
        features,
        y,
        inference,
        link,
        n_classes,
        sample_weight,
        inducing,
        key,
        tol,
        max_iter,
        start,
    )
    if inference != "mcmc":
        return _fit(problem)
    if key is None:
        raise ValueError("MCMC needs a key, such as key=jax.random.key(0).")
    steps = jnp.int32(as_count(n_steps, "n_steps", KEPT))
    chains, keys = as_count(n_chains, "n_chains", 2), jax.random.fold_in(key, 1)
    return _sampled(keys, problem, chains, steps)


def approximate(features: Vec, y: ArrayLike, **options: Any) -> Approximation:
    """Return the evidence with a warm start for next time. Options are as for `fit`."""
    return _approximate(_differentiable(features, y, **options))


def log_evidence(features: Vec, y: ArrayLike, **options: Any) -> Float[Array, ""]:
    """Return Laplace's or EP's estimate of log p(y), or NaN if it did not converge.

    The gradient is one reverse pass, however many parameters there are. Arguments are
    as for `fit`, whose result holds the estimate of MCMC.
    """
    return approximate(features, y, **options).log_evidence


def cv_loss(
    features: Vec,
    y: ArrayLike,
    folds: Folds | ArrayLike = 5,
    *,
    key: PRNGKeyArray | None = None,
    **options: Any,
) -> Float[Array, ""]:
    """Return minus the folds' joint log probabilities, per held-out row.

    Each is a difference of two evidences.

    Args:
        features: As for `fit`.
        y: As for `fit`.
        folds: A `Folds`, a fold label for each row, or a number of random folds.
        key: The source of random folds.
        **options: Any option of `fit`.
    """
    problem = _differentiable(features, y, key=key, **options)
    return _cv_loss(problem, as_folds(folds, len(features), key))


def link_for(inference: str, link: str | None, classes: int) -> str:
    """Return the likelihood that these settings mean, or raise if there is none."""
    if inference not in ("laplace", "ep", "mcmc"):
        raise ValueError(
            f"inference must be 'laplace', 'ep' or 'mcmc', but got {inference!r}."
        )
    if link is not None and link not in _LINKS:
        raise ValueError(f"link must be one of {list(_LINKS)}, but got {link!r}.")
    name = link or ("probit" if inference == "ep" else "logit")
    softmax = classes > 2 or name == "softmax"
    if softmax and (inference == "ep" or name == "probit"):
        raise ValueError(
            "Only binary classification is supported by EP and by the probit link. For "
            f"softmax on {classes} classes, use link=None and inference='laplace' "
            "or 'mcmc'."
        )
    return "softmax" if softmax else name


def require_room(
    n: int, m: int | None, functions: int, sampled: bool, dtype: Any
) -> None:
    """Raise `MemoryError` if n rows and m inducing points, if any, cannot fit."""
    size = m or n
    entries = (2 * functions + 3) * size**2 + 3 * n * (m or 0)
    if sampled:
        entries += functions**2 * size * (3 * size + 2 * n) + 8192 * functions * n
    require_memory(
        entries,
        dtype,
        f"A Gaussian process classifier on {n} rows",
        "Set inducing to a smaller number of points.",
    )


class _Problem(NamedTuple):
    features: Vec
    inducing: Vec | None
    counts: Array
    link: Link | None
    method: Any
    start: Array | None
    tol: Array
    max_iter: Array

    def prior(self) -> Prior:
        if self.inducing is None:
            return ExactPrior.of(self.features)
        return InducingPrior.of(self.features, self.inducing)

    def loss(self) -> BinaryLoss | SoftmaxLoss:
        if self.link is None:
            return SoftmaxLoss(self.counts)
        return BinaryLoss(self.counts, self.link)

    def solve(self, prior: Prior) -> Approximation:
        return self.method(prior, self.loss(), self.start, self.tol, self.max_iter)


def _problem(
    features: Vec,
    y: ArrayLike,
    inference: str = "laplace",
    link: str | None = None,
    n_classes: int | None = None,
    sample_weight: ArrayLike | None = None,
    inducing: Any = None,
    key: PRNGKeyArray | None = None,
    tol: ArrayLike | None = None,
    max_iter: ArrayLike = 200,
    start: ArrayLike | None = None,
) -> _Problem:
    n, dtype = len(checked_vector(features, "features")), features.dtype
    counts = signed_class_counts(y, n, n_classes, sample_weight).astype(dtype)
    chosen = _LINKS[link_for(inference, link, counts.shape[1])]
    if inducing is not None:
        inducing = as_centers(features, inducing, sample_weight, key, "inducing")
    functions = 1 if chosen else counts.shape[1]
    m = None if inducing is None else len(inducing)
    require_room(n, m, functions, inference == "mcmc", dtype)

    by_ep = chosen is not None and inference != "laplace"
    state = None if start is None else as_finite(start, "start").astype(dtype)
    if state is not None and state.shape != (shape := (n, 4 if by_ep else functions)):
        raise ValueError(f"start must have shape {shape}, not {state.shape}.")
    return _Problem(
        features,
        inducing,
        counts,
        chosen,
        expectation_propagation if by_ep else laplace,
        state,
        as_setting(default_tol(dtype) if tol is None else tol, "tol", dtype),
        as_setting(max_iter, "max_iter", jnp.int32),
    )


def _differentiable(features: Vec, y: ArrayLike, **options: Any) -> _Problem:
    if options.get("inference") == "mcmc":
        raise ValueError(
            "MCMC gives no criterion to differentiate. Use inference='ep' or "
            "'laplace', or read fit(..., inference='mcmc').log_evidence."
        )
    return _problem(features, y, **options)


@eqx.filter_jit
def _approximate(problem: _Problem) -> Approximation:
    return problem.solve(problem.prior())


@eqx.filter_jit
def _cv_loss(problem: _Problem, folds: Folds) -> Array:
    prior = problem.prior()

    @jax.checkpoint
    def evidence(rows: Array) -> Array:
        own = problem._replace(counts=problem.counts * rows[:, None])
        return own.solve(prior).log_evidence

    values = lax.map(evidence, jnp.vstack([folds.train, folds.train | folds.test]))
    without, both = values.reshape(2, -1).sum(1)
    return (without - both) / jnp.sum(folds.test * problem.counts.sum(1))


@eqx.filter_jit
def _fit(problem: _Problem) -> GaussianPosterior:
    prior = problem.prior()
    found = problem.solve(prior)
    covariance = Covariance.of(prior, found.precision)
    return GaussianPosterior(
        features=prior.basis,
        coef=prior.on_basis(found.coef),
        bias=jnp.zeros_like(found.coef[0]),
        log_evidence=found.log_evidence,
        converged=found.converged & covariance.ok,
        steps=found.steps,
        _link=problem.link,
        _covariance=covariance,
    )


@eqx.filter_jit
def _sampled(
    key: PRNGKeyArray, problem: _Problem, chains: int, steps: Array
) -> SampledPosterior:
    basis = problem.features if problem.inducing is None else problem.inducing
    prior, loss = InducingPrior.of(problem.features, basis), problem.loss()
    found = problem.solve(prior)
    curvature = (
        Diagonal(found.precision) if problem.link else loss.curvature(found.scores)
    )
    result = sample_posterior(key, prior, loss, found.coef, curvature, chains, steps)
    return SampledPosterior(
        features=basis,
        coef=prior.factor.unwhiten(result.draws.mean(0)),
        bias=jnp.zeros_like(found.coef[0]),
        log_evidence=result.log_evidence,
        converged=jnp.all(result.r_hat < _MOST_R_HAT),
        steps=2 * steps,
        log_evidence_error=result.log_evidence_error,
        r_hat=result.r_hat,
        effective_size=result.effective_size,
        _link=problem.link,
        _prior=prior.for_queries(),
        _weights=result.draws,
    )
