"""Fitted classifiers: latent moments, draws and class probabilities."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import logsumexp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxrk_plus._arrays import as_count
from jaxrk_plus.linalg import einsum, fence, matmul, require_memory, safe_power
from jaxrk_plus.linalg.gaussian import square_root
from jaxrk_plus.linalg.tiles import in_blocks
from jaxrk_plus.models.gpc.links import Link
from jaxrk_plus.models.gpc.predictive import even_normals, softmax_log_proba
from jaxrk_plus.models.gpc.priors import InducingPrior
from jaxrk_plus.models.gpc.sites import Covariance
from jaxrk_plus.rkhs import Expansion, Vec
from jaxrk_plus.rkhs.expansion import as_queries

_QUERIES = 256  # How many are answered at a time.


class Posterior(Expansion):
    """A fitted classifier. Call it on points or on a vector for the latent means.

    Two classes share one latent function, which is positive for the second, and results
    have no axis for classes. Softmax has one function for each class.

    Attributes:
        log_evidence: The estimate of log p(y).
        converged: Whether inference converged.
        steps: The Newton steps, EP sweeps or sampling steps taken.
    """

    features: Vec
    log_evidence: Float[Array, ""]
    converged: Bool[Array, ""]
    steps: Int[Array, ""]
    _link: Link | None

    def __call__(self, inputs: Any) -> Float[Array, "m *c"]:
        means = super().__call__(inputs)
        return means[:, 0] if self._link else means

    def predict(
        self, inputs: ArrayLike | Vec, diag: bool = True
    ) -> tuple[Float[Array, "m *c"], Float[Array, "m ..."]]:
        """Return the mean and the variance of the latent functions.

        Args:
            inputs: m points, or a vector.
            diag: Whether to give variances, shaped like the means, or covariances,
                shaped (m, m) or for softmax (m, c, m, c).
        """
        queries = as_queries(self.features, inputs)
        if diag:
            spread = _in_blocks(self._variance, queries)
            return self(queries), spread[:, 0] if self._link else spread
        spread = self._joint(self._with_room(queries))
        return self(queries), spread[:, 0, :, 0] if self._link else spread

    def predict_proba(self, inputs: ArrayLike | Vec) -> Float[Array, "m c"]:
        """Return each class's probability, averaged over the latent functions."""
        return jnp.exp(self.predict_log_proba(inputs))

    def predict_log_proba(self, inputs: ArrayLike | Vec) -> Float[Array, "m c"]:
        """Return the logarithm of `predict_proba`, which does not underflow."""
        return _in_blocks(self._log_proba, as_queries(self.features, inputs))

    def sample(
        self, key: PRNGKeyArray, inputs: ArrayLike | Vec, count: int = 1
    ) -> Float[Array, "count m *c"]:
        """Draw `count` latent functions, jointly over `inputs`."""
        queries = self._with_room(as_queries(self.features, inputs))
        draws = self._draws(key, queries, as_count(count, "count"))
        return draws[..., 0] if self._link else draws

    @abc.abstractmethod
    def _variance(self, queries: Vec) -> Float[Array, "m c"]: ...

    @abc.abstractmethod
    def _joint(self, queries: Vec) -> Float[Array, "m c m c"]: ...

    @abc.abstractmethod
    def _log_proba(self, queries: Vec) -> Float[Array, "m c"]: ...

    @abc.abstractmethod
    def _draws(self, key: PRNGKeyArray, queries: Vec, count: int) -> Array: ...

    def _with_room(self, queries: Vec) -> Vec:
        require_memory(
            4 * (len(queries) * len(self.bias)) ** 2,
            self.coef.dtype,
            f"The joint distribution at {len(queries)} inputs",
            "Ask for variances, or fewer inputs.",
        )
        return queries


@eqx.filter_jit
def _in_blocks(answer: Any, queries: Vec) -> Array:
    return in_blocks(answer, queries, _QUERIES)


class GaussianPosterior(Posterior):
    """The result of Laplace's method or EP. If not `converged`, derivatives are NaN."""

    _covariance: Covariance

    def _variance(self, queries: Vec) -> Array:
        return jnp.linalg.diagonal(self._covariance.marginal(queries))

    @eqx.filter_jit
    def _joint(self, queries: Vec) -> Array:
        return self._covariance.joint(queries)

    def _log_proba(self, queries: Vec) -> Array:
        mean, covariance = self(queries), self._covariance.marginal(queries)
        if self._link:
            return self._link.log_proba(mean, covariance[:, 0, 0])
        return softmax_log_proba(mean, covariance)

    def _draws(self, key: PRNGKeyArray, queries: Vec, count: int) -> Array:
        mean = Expansion.__call__(self, queries)
        root = square_root(self._joint(queries).reshape(mean.size, mean.size))
        noise = jax.random.normal(key, (count, mean.size), root.dtype)
        return mean + matmul(noise, root).reshape(count, *mean.shape)


class SampledPosterior(Posterior):
    """The result of MCMC: a mixture of the processes given each draw. No derivatives.

    Attributes:
        converged: Whether every `r_hat` is below 1.1.
        log_evidence_error: The standard error of `log_evidence`. Near 1, a single
            chain decides the estimate, which is then likely to be low.
        r_hat: Split R̂ of each latent value at the training rows.
        effective_size: How many independent draws each of those is worth.
    """

    log_evidence_error: Float[Array, ""]
    r_hat: Float[Array, "n c"]
    effective_size: Float[Array, "n c"]
    _prior: InducingPrior
    _weights: Float[Array, "s m c"]

    def _variance(self, queries: Vec) -> Array:
        means, variance = self._given_draws(queries)
        return means.var(0) + variance[:, None]

    def _joint(self, queries: Vec) -> Array:
        means = self._given_draws(queries)[0]
        centred, eye = means - means.mean(0), jnp.eye(len(self.bias), dtype=means.dtype)
        among = einsum("spc,sqd->pcqd", centred, centred) / len(means)
        return among + einsum("pq,cd->pcqd", self._left_over(queries), eye)

    def _log_proba(self, queries: Vec) -> Array:
        means, variance = self._given_draws(queries)
        if link := self._link:
            each = lax.map(lambda mean: link.log_proba(mean[:, 0], variance), means)
        else:
            noise = even_normals(len(means), len(self.bias)).astype(means.dtype)
            scatter = safe_power(variance, 0.5)[:, None] * noise[:, None]
            each = jax.nn.log_softmax(means + scatter)
        return logsumexp(each, 0) - jnp.log(len(means))

    def _draws(self, key: PRNGKeyArray, queries: Vec, count: int) -> Array:
        first, second = jax.random.split(key)
        means = jax.random.choice(first, self._given_draws(queries)[0], (count,))
        noise = jax.random.normal(second, means.shape, means.dtype)
        return means + matmul(square_root(self._left_over(queries)), noise)

    def _given_draws(self, queries: Vec) -> tuple[Array, Array]:
        cross = self._prior.cross(queries)
        variance = jnp.maximum(queries.diag_inner() - fence(jnp.sum(cross**2, 0)), 0)
        return einsum("mq,smc->sqc", cross, self._weights), variance

    def _left_over(self, queries: Vec) -> Array:
        cross = self._prior.cross(queries)
        return queries.inner() - matmul(cross.T, cross)
