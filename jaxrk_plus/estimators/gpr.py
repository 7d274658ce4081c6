"""Gaussian process regression as an estimator."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlogy
from jaxtyping import Array
from sklearn.utils import check_random_state

from jaxrk_plus._arrays import as_count, in_dtype
from jaxrk_plus.estimators.base import Job
from jaxrk_plus.estimators.candidate import Candidate
from jaxrk_plus.estimators.criterion import Criterion, Expectations
from jaxrk_plus.estimators.evidence import EvidenceEstimator, rehearsed
from jaxrk_plus.estimators.regressor import KernelRegressor
from jaxrk_plus.estimators.sample import Sample
from jaxrk_plus.estimators.search import Search, Stage
from jaxrk_plus.kern import Kernel
from jaxrk_plus.models import gpr

_FIRST_NOISE = 0.1  # As a share of the targets' variance.
_MOST_ROWS = 4096


class GPRegressor(KernelRegressor, EvidenceEstimator):
    """Exact Gaussian process regression that tunes its kernel and its noise.

    >>> x = np.linspace(0, 6, 40)[:, None]
    >>> y = np.sin(x[:, 0]) + 0.05 * np.cos(50 * x[:, 0] ** 2)
    >>> mean, deviation = GPRegressor().fit(x, y).predict([[1.57]], return_std=True)
    >>> print(f"{mean[0]:.1f}", deviation[0] < 0.05)
    1.0 True

    Args:
        kernel: `GaussianKernel()` by default. A kernel with no length scale works on
            standardised columns; one with a length scale sees the raw columns.
            `"precomputed"` takes kernel matrices in place of rows.
        noise: The variance of the noise. Like the kernel's amplitude, it is in the
            units of the standardised targets. By default it is tuned.
        normalize_y: Whether to standardise each output. If not, the prior mean is zero.
        tune: `"auto"` tunes what you left unsaid, and keeps what you set. `True` also
            tunes what you set. `False` tunes nothing.
        ard: Whether to tune one length scale for each column.
        criterion: `"evidence"`; `"loo"`, the density of each row given the others; or
            `"cv"`, that of each fold. `"auto"` is `"cv"` if `fit` gets `groups` or `cv`
            is a splitter, and `"evidence"` otherwise.
        hyperprior: `"auto"`; `None` for the bare criterion; or a JAX function from the
            kernel to minus its log prior.
        cv: A number of random folds, or any scikit-learn splitter.
        tune_rows: The most rows to tune on; by default 4,096. The final fit uses all.
        dtype: `"float32"`, or by default `"float64"`.
        tol: Tuning stops when the log density is set to gain less; by default, 0.1.
        max_iter: The most evaluations in each stage of tuning.
        random_state: The seed of the folds, and of the rows that are tuned on.
        verbose: Whether to show progress; by default, for long fits on a terminal.

    Attributes:
        kernel_: The kernel used, on the raw columns.
        noise_: The noise variance used.
        log_evidence_: The log marginal likelihood of the standardised targets.
        kernel_weights_: For a sum of kernels, the share of each in the variance.
        cv_loss_: Minus the criterion's log density for each row tuned on, or NaN if
            nothing was tuned.
        history_: Lists of the `loss`, `rows` and `kernel` of each tuning step.
        converged_: Whether tuning met `tol`. If not, `fit` warns.
        n_iter_: The evaluations that tuning took, or 1 if there was none.
    """

    def __init__(
        self,
        kernel: Kernel | str | None = None,
        *,
        noise: float | None = None,
        normalize_y: bool = True,
        tune: bool | str = "auto",
        ard: bool = False,
        criterion: str = "auto",
        hyperprior: str | Callable | None = "auto",
        cv: Any = 5,
        tune_rows: int | None = None,
        dtype: str | None = None,
        tol: float | None = None,
        max_iter: int = 300,
        random_state: Any = 0,
        verbose: bool | str = "auto",
    ) -> None:
        self.kernel = kernel
        self.noise = noise
        self.normalize_y = normalize_y
        self.tune = tune
        self.ard = ard
        self.criterion = criterion
        self.hyperprior = hyperprior
        self.cv = cv
        self.tune_rows = tune_rows
        self.dtype = dtype
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.verbose = verbose

    def predict(
        self,
        X: Any,
        return_std: bool = False,
        return_cov: bool = False,
        *,
        with_noise: bool = False,
    ) -> Any:
        """Return the posterior mean and, if asked, the spread of the latent function.

        Args:
            X: The inputs.
            return_std: Whether to return each prediction's deviation too.
            return_cov: Whether to return their covariance too, shaped (m, m) or
                (m, m, outputs).
            with_noise: Whether the spread is to be that of new observations.
        """
        if return_std and return_cov:
            raise ValueError("Ask for return_std or return_cov, but not for both.")
        mean = super().predict(X)
        if not (return_std or return_cov):
            return mean
        query = _Spread(bool(return_std), bool(with_noise))
        spread = self._scores(X, query, jointly=bool(return_cov))
        spread = (
            np.sqrt(spread) * self._y_scale if return_std else spread * self._y_scale**2
        )
        return mean, self._shaped(spread)

    def sample_y(
        self,
        X: Any,
        n_samples: int = 1,
        random_state: Any = 0,
        *,
        with_noise: bool = False,
    ) -> np.ndarray:
        """Draw functions from the posterior, along a last axis of `n_samples`."""
        seed = np.array(check_random_state(random_state).randint(2**31))
        query = _Draws(seed, as_count(n_samples, "n_samples"), bool(with_noise))
        draws = self._scores(X, query, jointly=True) * self._y_scale + self._y_shift
        return np.moveaxis(self._shaped(draws), 1, -1)

    def _standardizes(self) -> bool:
        return self.normalize_y

    def _expectations(self, sample: Sample) -> Expectations:
        gpr.require_room(len(sample), self._precisions(0.0, len(sample))[0])
        return Expectations(np.mean(sample.targets**2) or 1.0, 1.0, tie=2.0)

    def _settings(self, sample: Sample) -> dict[str, tuple[float, bool]]:
        if self.noise is not None:
            return {"noise": (self.noise, True)}
        return {"noise": (_FIRST_NOISE * self._all_noise(sample), False)}

    def _all_noise(self, sample: Sample) -> float:
        """The noise that would explain the targets by itself."""
        return self._expectations(sample).unit * np.exp(np.log(sample.weights).mean())

    def _precisions(self, rounding: float, rows: int) -> list[Any]:
        # An evidence is a sum over all rows, which float32 gets wrong by whole nats.
        return super()._precisions(rounding, rows)[-1:]

    def _stages(
        self, candidate: Candidate, sample: Sample, refine: Callable | None
    ) -> list[Stage]:
        # With constant targets there is nothing to learn, and no bound on the evidence.
        if not (refine or candidate.tunes_anything()) or not np.any(sample.targets):
            return []
        return rehearsed(
            min(len(sample), self._most_tuned(sample) or _MOST_ROWS), refine
        )

    def _kept(self, model: Any) -> gpr.GaussianProcess:
        return model

    def _criterion(self, sample: Sample, dtype: Any) -> Criterion:
        return _Density(
            self._by, self.hyperprior == "auto", self.tol or 0.1, self.max_iter
        )

    def _loss_by_chance(self, sample: Sample) -> float:
        variance = self._all_noise(sample)
        return sample.targets.shape[1] * (
            np.log(2 * np.pi * np.e * variance) / 2 - 0.05
        )

    def _compile(self, job: Job) -> None:
        with jax.enable_x64(job.precisions[0] == np.float64):
            program: Any = _posterior
            program.lower(*_inputs(job)).compile()

    def _solve(self, job: Job) -> tuple[Any, Any]:
        (dtype,), self.noise_ = job.precisions, float(job.settings["noise"])
        with jax.enable_x64(dtype == np.float64):
            model = jax.device_get(_posterior(*_inputs(job)))
        if not model.converged:
            raise np.linalg.LinAlgError(self._failure())
        self.log_evidence_ = float(model.log_evidence)
        return model, dtype

    def _failure(self) -> str:
        return (
            "The kernel matrix plus the noise is not positive definite. Raise noise, "
            "use dtype=None, or check the kernel with jaxrk_plus.kern.check_kernel."
        )

    def _outcome(self, model: Any, search: Search) -> tuple[int, str | None]:
        return max(len(search.history["loss"]), 1), (
            None if search.converged else "Raise max_iter."
        )


def _inputs(job: Job) -> tuple:
    (dtype,) = job.precisions
    return *in_dtype((job.kernel, job.settings["noise"]), dtype), job.sample.padded(
        dtype
    )


@eqx.filter_jit
def _posterior(kernel: Kernel, noise: Array, sample: Sample) -> gpr.GaussianProcess:
    model = gpr.fit(
        sample.features(kernel),
        sample.targets,
        noise=noise,
        sample_weight=sample.weights,
    )
    return replace(
        model, log_evidence=model.log_evidence + _scatter(sample, noise).sum()
    )


def _scatter(sample: Sample, noise: Array) -> Array:
    """What merged rows add to a log density by differing from their mean."""
    assert sample.repeats is not None
    scatter = sample.repeats.scatter * (sample.weights > 0)
    return -scatter / (2 * jnp.where(scatter > 0, noise, 1))


class _Density(Criterion):
    """Minus a log density of the targets, for each distinct row.

    Exact copies of a row would show that there is no noise at all. With
    `discount_copies`, they make the row more precise but say nothing of the noise.
    """

    by: str = eqx.field(static=True)
    discount_copies: bool = eqx.field(static=True)
    gain: float = eqx.field(static=True)
    max_iter: int = eqx.field(static=True)

    def __call__(
        self, features: Any, settings: dict, sample: Sample, start: Array
    ) -> tuple[Array, Array]:
        assert sample.repeats is not None
        noise, weights, y = settings["noise"], sample.weights, sample.targets
        options = {"noise": noise, "sample_weight": weights, "tol": self.gain}
        uses: Any = weights > 0
        if self.by == "evidence":
            density = gpr.log_evidence(features, y, **options)
        elif self.by == "loo":
            density = -weights.sum() * gpr.loo_loss(features, y, **options)
        else:
            assert sample.folds is not None
            uses = uses * sample.folds.test.sum(0)
            loss = gpr.cv_loss(features, y, sample.folds, **options)
            density = -jnp.sum(uses * weights) * loss
        density += jnp.sum(uses * _scatter(sample, noise))
        observations = weights
        if self.discount_copies:
            observations = sample.repeats.observations
            copies = jnp.sum(uses * (weights - observations))
            density += y.shape[1] * xlogy(copies, 2 * jnp.pi * noise) / 2
        return -density / jnp.sum(uses * observations), start

    def stopping(self, sample: Sample) -> dict[str, Any]:
        atol = max(self.gain / len(sample), 100 * np.finfo(sample.weights.dtype).eps)
        return {"tol": 0.0, "atol": atol, "max_iter": self.max_iter}

    def noise(self, settings: dict, loss: float, sample: Sample) -> float:
        return float(settings["noise"])

    def leeway(self, settings: dict) -> Any:
        return settings["noise"] * (1e10 if jax.enable_x64.value else 1e4)


class _Spread(eqx.Module):
    diag: bool
    with_noise: bool

    def __call__(self, model: gpr.GaussianProcess, queries: Any) -> Array:
        return model.predict(queries, self.diag, with_noise=self.with_noise)[1]


class _Draws(eqx.Module):
    seed: np.ndarray
    count: int
    with_noise: bool

    def __call__(self, model: gpr.GaussianProcess, queries: Any) -> Array:
        key = jax.random.key(self.seed)
        return model.sample(
            key, queries, self.count, with_noise=self.with_noise
        ).swapaxes(0, 1)
