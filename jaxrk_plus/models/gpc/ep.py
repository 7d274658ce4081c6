"""Expectation propagation for two classes, with all sites updated at once.

Each row has a site for each label. A weight of k ≥ 1 is k equal sites, and a smaller
one is a single site whose likelihood is raised to that power.
"""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxrk_plus.linalg import NewtonSolver, default_tol, implicit_optimum, row_sums
from jaxrk_plus.linalg.fixed_point import fixed_point
from jaxrk_plus.linalg.gaussian import inverse_and_log_det
from jaxrk_plus.linalg.implicit import stationary
from jaxrk_plus.models.gpc.links import SIGNS, BinaryLoss, Diagonal
from jaxrk_plus.models.gpc.priors import Prior
from jaxrk_plus.models.gpc.sites import Approximation, diagonal_inverse, log_det
from jaxrk_plus.models.softmax import QuadraticLoss

_MOST_REFINEMENTS = 20

# The precisions τ of a row's two sites, and then their shifts ν.
Sites = Float[Array, "n 4"]


def expectation_propagation(
    prior: Prior, loss: BinaryLoss, start: Sites | None, tol: Array, max_iter: Array
) -> Approximation:
    """Match each site's moments, by damped sweeps with Anderson's extrapolation."""
    problem = _Problem(prior, loss)
    zeros = jnp.zeros((len(loss.counts), 4), loss.counts.dtype)
    floor = zeros.at[:, 2:].set(-jnp.inf)
    found, marginals = fixed_point(
        problem.sweep, zeros if start is None else start, floor, tol, max_iter
    )
    failure = jnp.where(found.converged, 0, jnp.nan)
    return Approximation(
        stationary(_log_evidence, problem, (found.value, marginals)) + failure,
        lax.stop_gradient(found.value),
        *problem.mean(found.value),
        problem.totals(found.value)[0],
        found.converged,
        found.steps,
    )


class _Normal(NamedTuple):
    mean: Array
    variance: Array


class _Problem(eqx.Module):
    prior: Prior
    loss: BinaryLoss

    @property
    def copies(self) -> Array:
        counts = self.loss.counts
        return jnp.where((counts > 0) & (counts < 1), 1, counts)

    def totals(self, sites: Sites) -> tuple[Array, Array]:
        """Return each row's precision and shift."""
        precision, shift = (row_sums(self.copies * a) for a in jnp.hsplit(sites, 2))
        return precision, shift

    def sweep(self, sites: Sites) -> tuple[Sites, Sites, _Normal]:
        """Return the matched sites, the weights of their changes, and the marginals."""
        precision, shift = self.totals(sites)
        inverse = inverse_and_log_det(self.prior.system(precision[:, 0]))[0]
        marginal = _Normal(
            self.prior.posterior_mean(inverse, precision[:, 0], shift),
            jnp.maximum(self.prior.variances(inverse, precision[:, 0]), 0)[:, None],
        )
        cavity = self.cavity(sites, marginal)
        _, slope, bend = self.tilted(cavity)
        bend, used = jnp.maximum(bend, 0), self.loss.counts > 0
        scale = used / (1 - cavity.variance * bend)
        matched = jnp.hstack([scale * bend, scale * (slope + cavity.mean * bend)])
        units = [self.copies * marginal.variance**power for power in (1, 0.5)]
        return matched, lax.stop_gradient(jnp.hstack(units)), marginal

    def cavity(self, sites: Sites, marginal: _Normal) -> _Normal:
        precision, shift = jnp.hsplit(sites, 2)
        scale = 1 / (1 - precision * marginal.variance)
        mean = scale * (marginal.mean - shift * marginal.variance)
        return _Normal(mean, scale * marginal.variance)

    def tilted(self, cavity: _Normal) -> tuple[Array, Array, Array]:
        counts = self.loss.counts
        power = jnp.where((counts > 0) & (counts < 1), counts, 1)
        value, slope, bend = self.loss.link.averaged(
            SIGNS * cavity.mean, cavity.variance, power
        )
        return value, SIGNS * slope, bend

    def mean(self, sites: Sites) -> tuple[Array, Array]:
        """Return α and Kα, with derivatives that cost no cubic work."""
        precision, shift = self.totals(sites)
        model = QuadraticLoss(jnp.zeros_like(shift), shift, Diagonal(precision))
        inverse = diagonal_inverse(*lax.stop_gradient((self.prior, model.hessian)))
        solver = NewtonSolver(inverse, default_tol(shift.dtype), _MOST_REFINEMENTS)
        run = solver(*lax.stop_gradient((self.prior, model.hessian, shift)))
        return implicit_optimum(self.prior, model, solver, run.x, run.mx, run.converged)


def _log_evidence(problem: _Problem, solution: tuple[Sites, _Normal]) -> Array:
    """Rasmussen and Williams' equation 3.65, in a form that lets precisions vanish."""
    sites, marginal = solution
    (precision, shift), (tau, nu) = problem.totals(sites), jnp.hsplit(sites, 2)
    joint = jnp.sum(shift * problem.mean(sites)[1]) - log_det(problem.prior, precision)
    mean, variance = cavity = problem.cavity(sites, marginal)
    square = (tau * mean**2 - 2 * mean * nu - nu**2 * variance) / (1 + tau * variance)
    each = problem.tilted(cavity)[0] + (jnp.log1p(tau * variance) + square) / 2
    return joint / 2 + jnp.sum(problem.copies * each)
