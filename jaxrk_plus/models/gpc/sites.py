"""A prior times Gaussian sites: its determinant, its mean and its covariance.

`precision` has one column for two classes. For softmax it has one for each class, and
the classes are coupled by a shift of all their scores that is integrated out
(Rasmussen and Williams, algorithms 3.3 and 3.4).
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxrk_plus.linalg import Cholesky, einsum, fence, matmul
from jaxrk_plus.linalg.factor import factorise
from jaxrk_plus.linalg.gaussian import inverse_and_log_det
from jaxrk_plus.models.gpc.priors import Prior
from jaxrk_plus.rkhs import Vec


class Approximation(NamedTuple):
    """A Gaussian in place of the posterior.

    Attributes:
        log_evidence: Its estimate of log p(y); NaN unless `converged`.
        state: What to `start` from next time.
        coef: The weights α of the training rows in the mean.
        scores: Kα, the mean at the training rows.
        precision: The sites' precisions.
        converged: Whether `tol` was met.
        steps: Newton steps or EP sweeps taken.
    """

    log_evidence: Float[Array, ""]
    state: Float[Array, "n k"]
    coef: Float[Array, "n c"]
    scores: Float[Array, "n c"]
    precision: Float[Array, "n c"]
    converged: Bool[Array, ""]
    steps: Int[Array, ""]


class DiagonalInverse(eqx.Module):
    """Applies (I + DK)⁻¹, for one score a row."""

    prior: Prior
    system: Cholesky
    precision: Float[Array, " n"]

    def __call__(self, b: Float[Array, "n 1"]) -> Float[Array, "n 1"]:
        return self.prior.solve(self.system, self.precision, b)


def diagonal_inverse(prior: Prior, curvature: Any) -> DiagonalInverse:
    """Factorise the Newton matrix of a two-class model, from its `Diagonal`."""
    precision = curvature.precision[:, 0]
    return DiagonalInverse(prior, factorise(prior.system(precision)), precision)


def log_det(prior: Prior, precision: Float[Array, "n c"]) -> Float[Array, ""]:
    """Return log det(I + WK), where W is the Hessian that the sites stand for."""
    if precision.shape[1] == 1:
        return inverse_and_log_det(prior.system(precision[:, 0]))[1]

    def add_class(gains: Array, own: Array) -> tuple[Array, Array]:
        inverse, value = inverse_and_log_det(prior.system(own))
        return gains + prior.gain_matrix(inverse, own), value

    loose, normaliser = prior.offset(precision.sum(1))
    coupling, values = lax.scan(add_class, loose, precision.T)
    return values.sum() + inverse_and_log_det(coupling)[1] - normaliser


class Covariance(eqx.Module):
    """The covariance of the latent functions at new inputs."""

    prior: Prior
    precision: Float[Array, "c n"]
    systems: Cholesky
    coupling: Cholesky | None

    @classmethod
    def of(cls, prior: Prior, precision: Float[Array, "n c"]) -> "Covariance":
        def add_class(gains: Array, own: Array) -> tuple[Array, Cholesky]:
            system = factorise(prior.system(own))
            return gains + prior.gain_matrix(system.inverse(), own), system

        kept = prior.for_queries()
        if precision.shape[1] == 1:
            system = factorise(prior.system(precision[:, 0]))
            one = Cholesky(system.upper[None], system.ok[None])
            return cls(kept, precision.T, one, None)
        loose = prior.offset(precision.sum(1))[0]
        coupling, systems = lax.scan(add_class, loose, precision.T)
        return cls(kept, precision.T, systems, factorise(coupling))

    @property
    def ok(self) -> Bool[Array, ""]:
        """Whether every factorisation succeeded."""
        return self.systems.ok.all() & (self.coupling is None or self.coupling.ok)

    def marginal(self, queries: Vec) -> Float[Array, "q c c"]:
        """Return the covariance among the classes, at each query."""
        cross, gains, shared = self._terms(queries)
        explained = fence(jnp.sum(fence(cross * gains), 1)).T
        own = jnp.maximum(queries.diag_inner()[:, None] - explained, 0)
        blocks = own[:, None] * jnp.eye(len(gains), dtype=own.dtype)
        return blocks + einsum("cmq,dmq->qcd", shared, shared)

    def joint(self, queries: Vec) -> Float[Array, "q c q c"]:
        """Return the covariance among all queries and classes."""
        cross, gains, shared = self._terms(queries)
        own = queries.inner() - matmul(cross.T, gains)
        blocks = einsum("cpq,cd->pcqd", own, jnp.eye(len(own), dtype=own.dtype))
        return blocks + einsum("cmp,dmq->pcqd", shared, shared)

    def _terms(self, queries: Vec) -> tuple[Array, Array, Array]:
        cross = self.prior.cross(queries)

        def of_class(own: tuple) -> tuple[Array, Array]:
            gain = self.prior.gain(own[0], own[1], cross)
            return gain, self.coupling.whiten(gain) if self.coupling else gain[:0]

        gains, shared = lax.map(of_class, (self.systems, self.precision))
        return cross, gains, shared
