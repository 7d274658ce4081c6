r"""Gaussian process regression (Rasmussen and Williams, chapters 2 and 5).

Each column of $y$ is $f + \varepsilon$, where $f$ has mean zero and covariance $K$,
and $\varepsilon$ has variance `noise`. It is exact: O(n³) time and O(n²) memory.

>>> import jax, numpy as np
>>> from jaxrk_plus.kern import GaussianKernel
>>> from jaxrk_plus.rkhs import FiniteVec
>>> x = np.linspace(0, 6, 30)[:, None]
>>> y = np.sin(x[:, 0])
>>> model = fit(FiniteVec(GaussianKernel(1.0), x), y, noise=1e-3)
>>> mean, variance = model.predict([[1], [99]])
>>> print(f"{mean[0]:.2f} {variance[0]:.2f} {variance[1]:.2f}")
0.84 0.00 1.00
>>> def evidence(length_scale):
...     return log_evidence(FiniteVec(GaussianKernel(length_scale), x), y, noise=1e-3)
>>> bool(jax.grad(evidence)(1.0) > 0)
True
"""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import xlogy
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxrk_plus._arrays import as_count, as_setting, as_weights
from jaxrk_plus.linalg import Cholesky, matmul, require_memory, safe_power
from jaxrk_plus.linalg.factor import factorise
from jaxrk_plus.linalg.gaussian import log_normal, solve_with_diagonal, square_root
from jaxrk_plus.linalg.tiles import in_blocks
from jaxrk_plus.models.folds import Folds, as_folds
from jaxrk_plus.models.targets import as_outputs, standardization
from jaxrk_plus.rkhs import Expansion, Vec
from jaxrk_plus.rkhs.base import checked_vector
from jaxrk_plus.rkhs.expansion import as_queries

__all__ = ["GaussianProcess", "cv_loss", "fit", "log_evidence", "loo_loss"]

_LOG_2PI = math.log(2 * math.pi)
_QUERIES = 1024  # How many variances are found at a time.


class GaussianProcess(Expansion):
    """The posterior. Call it on points or on a vector for the means.

    Results are in the units of `y`, and have no axis for outputs if `y` had none.

    Attributes:
        log_evidence: As the function `log_evidence` gives it.
        noise: The noise variance, in the units of the standardised `y`.
        scale: What each column of `y` was divided by.
        converged: Whether the factorisation succeeded. If not, all results are NaN:
            raise `noise` or use float64.
        steps: 1, as the solve is direct.
    """

    features: Vec
    log_evidence: Float[Array, ""]
    noise: Float[Array, ""]
    scale: Float[Array, " c"]
    converged: Bool[Array, ""]
    steps: Int[Array, ""]
    _system: Cholesky
    _root_weights: Float[Array, " n"]
    _flat: bool = eqx.field(static=True)

    def __call__(self, inputs: Any) -> Float[Array, "m *c"]:
        return self._shaped(super().__call__(inputs))

    def predict(
        self, inputs: ArrayLike | Vec, diag: bool = True, *, with_noise: bool = False
    ) -> tuple[Float[Array, "m *c"], Float[Array, "m ..."]]:
        """Return the mean and the variance of the latent function.

        Args:
            inputs: m points, or a vector.
            diag: Whether to give variances, shaped (m, c), or covariances, (m, m, c).
            with_noise: Whether to describe new observations instead.
        """
        queries = as_queries(self.features, inputs)
        spread = (_variance if diag else _covariance)(self, queries, with_noise)
        return self(queries), self._shaped(spread[..., None] * self.scale**2)

    def log_density(self, inputs: ArrayLike | Vec, y: ArrayLike) -> Float[Array, ""]:
        """Return the joint log density of new observations `y`, noise included."""
        queries = as_queries(self.features, inputs)
        observed = as_outputs(y, len(queries), len(self.scale)).astype(self.coef.dtype)
        errors = (observed - super().__call__(queries)) / self.scale
        constant = len(errors) * jnp.sum(jnp.log(self.scale) + _LOG_2PI / 2)
        return log_normal(_covariance(self, queries, True), errors) - constant

    def sample(
        self,
        key: PRNGKeyArray,
        inputs: ArrayLike | Vec,
        count: int = 1,
        *,
        with_noise: bool = False,
    ) -> Float[Array, "count m *c"]:
        """Draw `count` functions from the posterior, jointly over `inputs`."""
        queries = as_queries(self.features, inputs)
        root = square_root(_covariance(self, queries, with_noise))
        shape = as_count(count, "count"), len(queries), len(self.scale)
        draws = matmul(root, jax.random.normal(key, shape, root.dtype))
        return self(queries) + self._shaped(draws * self.scale)

    def _shaped(self, values: Array) -> Array:
        return values[..., 0] if self._flat else values

    def _whitened(self, queries: Vec) -> Array:
        cross = self.features.inner(queries).astype(self.coef.dtype)
        return self._system.whiten(self._root_weights[:, None] * cross)


@eqx.filter_jit
def _variance(model: GaussianProcess, queries: Vec, with_noise: bool) -> Array:
    def explained(part: Vec) -> Array:
        return jnp.sum(model._whitened(part) ** 2, 0)

    known = in_blocks(explained, queries, _QUERIES)
    return jnp.maximum(queries.diag_inner() - known, 0) + with_noise * model.noise


@eqx.filter_jit
def _covariance(model: GaussianProcess, queries: Vec, with_noise: bool) -> Array:
    m, job = len(queries), f"The joint distribution at {len(queries)} inputs"
    require_memory(
        4 * m**2, model.coef.dtype, job, "Ask for variances, or fewer inputs."
    )
    whitened = model._whitened(queries)
    latent = queries.inner() - matmul(whitened.T, whitened)
    return latent + with_noise * model.noise * jnp.eye(m, dtype=latent.dtype)


def fit(
    features: Vec,
    y: ArrayLike,
    *,
    noise: ArrayLike,
    sample_weight: ArrayLike | None = None,
    normalize_y: bool = False,
    tol: ArrayLike | None = None,
    max_iter: ArrayLike | None = None,
) -> GaussianProcess:
    """Return the posterior, differentiable in the features, `y`, `noise` and weights.

    Args:
        features: A vector of n elements.
        y: Targets, shaped (n,) or (n, c). The columns share the kernel and the noise.
        noise: The variance of the noise. It is not scaled by n.
        sample_weight: A weight of k equals k copies of the row; 0 leaves it out.
        normalize_y: Whether to standardise each column of `y` first.
        tol: The error, in nats, that `log_evidence` and `cv_loss` may make to halve the
            time of a gradient in float64. The fit itself is exact.
        max_iter: Unused by a direct solve; taken so that models are interchangeable.
    """
    problem = _problem(features, y, noise, sample_weight, normalize_y)
    return _fit(problem, np.ndim(y) == 1)


def log_evidence(features: Vec, y: ArrayLike, **options: Any) -> Float[Array, ""]:
    r"""Return the sum over columns of $\log N(y; 0, K + \sigma^2 I)$; NaN on failure.

    With `normalize_y` it is that of the standardised columns. The gradient costs one
    inverse, however many parameters there are. Arguments are as for `fit`.
    """
    return _log_evidence(_problem(features, y, **options))


def loo_loss(features: Vec, y: ArrayLike, **options: Any) -> Float[Array, ""]:
    """Return minus the mean log density of each row given the others, noise included.

    It is in the units of `y`, and has a closed form. `normalize_y` uses all the rows.
    Arguments are as for `fit`.
    """
    return _loo_loss(_problem(features, y, **options))


def cv_loss(
    features: Vec,
    y: ArrayLike,
    folds: Folds | ArrayLike = 5,
    *,
    key: PRNGKeyArray | None = None,
    **options: Any,
) -> Float[Array, ""]:
    """Return minus the folds' joint log densities, per held-out row, noise included.

    It is in the units of `y`. `normalize_y` uses each fold's own training rows.

    Args:
        features: As for `fit`.
        y: As for `fit`.
        folds: A `Folds`, a fold label for each row, or a number of random folds.
        key: The source of random folds.
        **options: Any option of `fit`.
    """
    return _cv_loss(
        _problem(features, y, **options), as_folds(folds, len(features), key)
    )


class _Problem(NamedTuple):
    """A row of weight w is an observation √w·y of √w·f, and w - 1 more of the noise."""

    features: Vec
    y: Array
    noise: Array
    weights: Array
    normalize_y: bool
    tol: Array | None

    def units(self, weights: Array) -> tuple[Array, Array]:
        if self.normalize_y:
            return standardization(self.y, weights)
        return jnp.zeros_like(self.y[0]), jnp.ones_like(self.y[0])

    def system(self, gram: Array, weights: Array, units: tuple) -> tuple[Array, Array]:
        root, diagonal = safe_power(weights, 0.5), jnp.where(weights > 0, self.noise, 1)
        covariance = root[:, None] * root * gram + jnp.diag(diagonal)
        return covariance, root[:, None] * (self.y - units[0]) / units[1]

    def constant(self, weights: Array) -> Array:
        extra = weights.sum() - jnp.count_nonzero(weights)
        terms = xlogy(extra, self.noise) + weights.sum() * _LOG_2PI
        return jnp.where(weights.min() >= 0, -self.y.shape[1] * terms / 2, jnp.nan)

    def evidence(self, gram: Array, weights: Array, units: tuple) -> Array:
        covariance, y = self.system(gram, weights, units)
        rough = None
        if self.tol is not None and len(y) > 512 and y.dtype == np.float64:
            # Rounding the diagonal acts as a change in the noise, for every row.
            size = jnp.diagonal(covariance).mean()
            error = np.finfo(np.float32).eps * y.size * size
            rough = (error < self.tol * self.noise) & (jnp.abs(jnp.log10(size)) < 8)
        return log_normal(covariance, y, rough) + self.constant(weights)


def _problem(
    features: Vec,
    y: ArrayLike,
    noise: ArrayLike,
    sample_weight: ArrayLike | None = None,
    normalize_y: bool = False,
    tol: ArrayLike | None = None,
    max_iter: ArrayLike | None = None,
) -> _Problem:
    n, dtype = len(checked_vector(features, "features")), features.dtype
    require_room(n, dtype)
    return _Problem(
        features,
        as_outputs(y, n).astype(dtype),
        as_setting(noise, "noise", dtype),
        as_weights(sample_weight, n, "sample_weight").astype(dtype),
        bool(normalize_y),
        None if tol is None else as_setting(tol, "tol", dtype),
    )


def require_room(n: int, dtype: Any) -> None:
    """Raise `MemoryError` if a Gaussian process on n rows cannot fit."""
    job = f"An exact Gaussian process on {n} rows"
    require_memory(3.5 * n**2, dtype, job, "Fit it on a subset of the rows.")


@eqx.filter_jit
def _fit(problem: _Problem, flat: bool) -> GaussianProcess:
    weights = problem.weights
    shift, scale = units = problem.units(weights)
    covariance, y = problem.system(problem.features.inner(), weights, units)
    system, root = factorise(covariance), safe_power(weights, 0.5)
    coef, constant = system.solve(y), problem.constant(weights)
    fit = jnp.sum(coef * y) + y.shape[1] * system.log_det()
    return GaussianProcess(
        features=problem.features,
        coef=root[:, None] * coef * scale,
        bias=shift,
        log_evidence=constant - fit / 2,
        noise=problem.noise,
        scale=scale,
        converged=system.ok & (weights.min() >= 0),
        steps=jnp.ones((), jnp.int32),
        _system=system,
        _root_weights=root,
        _flat=flat,
    )


@eqx.filter_jit
def _log_evidence(problem: _Problem) -> Array:
    weights = problem.weights
    return problem.evidence(problem.features.inner(), weights, problem.units(weights))


@eqx.filter_jit
def _loo_loss(problem: _Problem) -> Array:
    weights, units = problem.weights, problem.units(problem.weights)
    coef, precision = solve_with_diagonal(
        *problem.system(problem.features.inner(), weights, units)
    )
    terms = jnp.log(precision)[:, None] - coef**2 / precision[:, None]
    total = terms.sum() / 2 + problem.constant(weights)
    return jnp.log(units[1]).sum() - total / weights.sum()


@eqx.filter_jit
def _cv_loss(problem: _Problem, folds: Folds) -> Array:
    gram = problem.features.inner()

    @jax.checkpoint
    def log_density(fold: Folds) -> Array:
        train, test = fold.train * problem.weights, fold.test * problem.weights
        units = problem.units(train)
        both = lax.map(
            lambda w: problem.evidence(gram, w, units), jnp.stack([train + test, train])
        )
        return both[0] - both[1] - test.sum() * jnp.log(units[1]).sum()

    return -lax.map(log_density, folds).sum() / jnp.sum(folds.test * problem.weights)
