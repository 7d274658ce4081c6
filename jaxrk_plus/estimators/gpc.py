"""Gaussian process classification as an estimator."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from sklearn.utils import Tags, check_random_state

from jaxrk_plus._arrays import as_count, in_dtype
from jaxrk_plus.estimators.base import Job
from jaxrk_plus.estimators.candidate import Candidate
from jaxrk_plus.estimators.classifier import KernelClassifier
from jaxrk_plus.estimators.criterion import Criterion, Expectations
from jaxrk_plus.estimators.evidence import EvidenceEstimator, rehearsed
from jaxrk_plus.estimators.sample import Sample
from jaxrk_plus.estimators.search import Search, Stage
from jaxrk_plus.kern import Kernel
from jaxrk_plus.linalg import default_tol
from jaxrk_plus.models import gpc, nystrom
from jaxrk_plus.models.gpc.model import link_for, require_room

_MOST_ENTRIES = 2**26  # In the factors of all latent functions together.
_MOST_EXACT, _MOST_INDUCING = 4096, 2048


class GPClassifier(KernelClassifier, EvidenceEstimator):
    """A Gaussian process classifier that tunes its kernel by the evidence.

    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> model = GPClassifier().fit(X[::2], y[::2])
    >>> model.score(X[1::2], y[1::2]) > 0.9, model.link_
    (True, 'softmax')

    Args:
        kernel: `GaussianKernel()` by default. A kernel with no length scale works on
            standardised columns; one with a length scale sees the raw columns.
        inference: `"laplace"`; `"ep"`, for two classes; or `"mcmc"`, which tunes by EP
            or, for softmax, by Laplace's method, and then samples.
        link: `"logit"`, which is `"softmax"` for over two classes, or `"probit"`. By
            default it is probit for EP, and otherwise logit.
        inducing: A number of inducing points, or `None` for the exact prior. `"auto"`
            is exact up to 4,096 distinct rows and uses 2,048 points beyond. For c
            classes, neither number exceeds 8,192 / √c.
        tune: `"auto"` tunes what you left unsaid, the amplitude included, and keeps
            what you set. `True` also tunes what you set. `False` tunes nothing.
        ard: Whether to tune one length scale for each column.
        criterion: `"evidence"`, or `"cv"` for the probability of each fold. `"auto"` is
            `"cv"` if `fit` gets `groups` or `cv` is a splitter.
        hyperprior: `"auto"`; `None` for the bare criterion; or a JAX function from the
            kernel to minus its log prior.
        cv: A number of random stratified folds, or any scikit-learn splitter.
        tune_rows: The most rows to tune on. By default it is 4,096 for two classes,
            2,048 with EP, and 3,000 / ∛c for softmax. The final fit uses all.
        class_weight: `"balanced"`, or a dict from labels to weights.
        n_chains: The number of Markov chains.
        n_steps: The steps for which each anneals, and then for which it samples.
        dtype: `"float32"` or `"float64"`. By default the final fit is in float64, and
            tuning is in the cheaper one that is accurate enough.
        tol: The final fit's tolerance, as for `jaxrk_plus.models.gpc.fit`. By
            default 1e-6 in float64.
        max_iter: The most Newton steps or EP sweeps in the final fit.
        random_state: The seed of the chains, the inducing points and the rows tuned on.
        verbose: Whether to show progress; by default, for long fits on a terminal.

    Attributes:
        classes_: The labels, sorted.
        kernel_: The kernel used, on the raw columns.
        link_: The likelihood used: `"logit"`, `"probit"` or `"softmax"`.
        n_inducing_: The number of inducing points, or `None` if the prior is exact.
        log_evidence_: The estimate of log p(y).
        diagnostics_: For MCMC, a dict of the `log_evidence_error`, and the worst
            `r_hat` and `effective_size` among the training rows. Otherwise `None`.
        kernel_weights_: For a sum of kernels, the share of each in the variance.
        cv_loss_: Minus the criterion's log probability for each row tuned on, or NaN
            if nothing was tuned.
        history_: Lists of the `loss`, `rows` and `kernel` of each tuning step.
        converged_: Whether tuning and the final fit converged. If not, `fit` warns.
        n_iter_: The steps of the final fit.
    """

    _has_bias = False

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        inference: str = "laplace",
        link: str | None = None,
        inducing: int | str | None = "auto",
        tune: bool | str = "auto",
        ard: bool = False,
        criterion: str = "auto",
        hyperprior: str | Callable | None = "auto",
        cv: Any = 5,
        tune_rows: int | None = None,
        class_weight: str | dict | None = None,
        n_chains: int = 8,
        n_steps: int = 2048,
        dtype: str | None = None,
        tol: float | None = None,
        max_iter: int = 200,
        random_state: Any = 0,
        verbose: bool | str = "auto",
    ) -> None:
        self.kernel = kernel
        self.inference = inference
        self.link = link
        self.inducing = inducing
        self.tune = tune
        self.ard = ard
        self.criterion = criterion
        self.hyperprior = hyperprior
        self.cv = cv
        self.tune_rows = tune_rows
        self.class_weight = class_weight
        self.n_chains = n_chains
        self.n_steps = n_steps
        self.dtype = dtype
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.verbose = verbose

    def latent_mean_and_variance(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the moments of the latent function, or for softmax of each one."""
        both = super()._scores(X, _moments)
        return both[:, 0], both[:, 1]

    def sample_latent(
        self, X: Any, n_samples: int = 1, random_state: Any = 0
    ) -> np.ndarray:
        """Draw latent functions, along a last axis of `n_samples`."""
        seed = np.array(check_random_state(random_state).randint(2**31))
        query = _Draws(seed, as_count(n_samples, "n_samples"))
        return super()._scores(X, query, jointly=True)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        binary = self.inference == "ep" or self.link == "probit"
        tags.classifier_tags.multi_class = not binary
        return tags

    def _scores(self, X: Any, *args: Any, **options: Any) -> np.ndarray:
        return super()._scores(X, gpc.Posterior.predict_log_proba)

    @property
    def _functions(self) -> int:
        return len(self.classes_) if self.link_ == "softmax" else 1

    @property
    def _tuned_by(self) -> str:
        by_ep = self.inference != "laplace" and self.link_ != "softmax"
        return "ep" if by_ep else "laplace"

    def _inducing_for(self, rows: int) -> int | None:
        if not isinstance(count := self.inducing, str):
            return int(count) if count and count < rows else None
        most = math.isqrt(_MOST_ENTRIES // self._functions)
        return min(most, _MOST_INDUCING) if rows > min(most, _MOST_EXACT) else None

    def _expectations(self, sample: Sample) -> Expectations:
        if self.criterion == "loo":
            raise ValueError(
                "criterion='loo' is for GPRegressor. Use 'evidence' or 'cv'."
            )
        if self._precomputed:
            raise ValueError(
                "GPClassifier needs k(x, x) of new rows, which kernel='precomputed' "
                "lacks. Give a TableKernel over all rows, with row numbers as X."
            )
        self.link_ = link_for(self.inference, self.link, len(self.classes_))
        self.n_inducing_ = m = self._inducing_for(len(sample))
        dtype = np.dtype(self.dtype)
        require_room(len(sample), m, self._functions, self.inference == "mcmc", dtype)
        return Expectations(unit=sample.counts.mean(), start=10.0, tie=1.0)

    def _stages(
        self, candidate: Candidate, sample: Sample, refine: Callable | None
    ) -> list[Stage]:
        if not (refine or candidate.tunes_anything()):
            return []
        usual = 2048 if self._tuned_by == "ep" else 4096
        if self.link_ == "softmax":
            usual = int(3000 / self._functions ** (1 / 3))
        return rehearsed(min(len(sample), self._most_tuned(sample) or usual), refine)

    def _criterion(self, sample: Sample, dtype: Any) -> Criterion:
        return _Evidence(
            self._by,
            self._tuned_by,
            self.link_,
            self._inducing_for(len(sample)),
            self._functions,
        )

    def _compile(self, job: Job) -> None:
        if self.n_inducing_ is None:
            with jax.enable_x64(job.precisions[-1] == np.float64):
                program: Any = _posterior
                program.lower(*self._inputs(job)).compile()

    def _solve(self, job: Job) -> tuple[Any, Any]:
        # A variance is a small difference of large terms, so it gets the finest.
        dtype = job.precisions[-1]
        job.report("fitting")
        with jax.enable_x64(dtype == np.float64):
            model = jax.device_get(_posterior(*self._inputs(job)))
        self.log_evidence_, self.diagnostics_ = float(model.log_evidence), None
        if isinstance(model, gpc.SampledPosterior):
            self.diagnostics_ = {
                "log_evidence_error": float(model.log_evidence_error),
                "r_hat": float(model.r_hat.max()),
                "effective_size": float(model.effective_size.min()),
            }
        return model, dtype

    def _inputs(self, job: Job) -> tuple:
        dtype = job.precisions[-1]
        options = {
            "inference": self.inference,
            "link": self.link_,
            "tol": np.array(self.tol or max(default_tol(dtype), 1e-6), dtype),
            "max_iter": np.array(self.max_iter),
            "n_chains": self.n_chains,
            "n_steps": self.n_steps,
        }
        kernel, sample = in_dtype(job.kernel, dtype), job.sample.padded(dtype)
        return kernel, sample, np.array(job.seed), self.n_inducing_, options

    def _kept(self, model: Any) -> gpc.Posterior:
        return model

    def _outcome(self, model: Any, search: Search) -> tuple[int, str | None]:
        remedy = None if search.converged else "Tuning ran out; give a hyperprior."
        if not model.converged:
            remedy = "Raise max_iter, use dtype=None, or lower the kernel's amplitude."
            remedy = "Raise n_steps." if self.inference == "mcmc" else remedy
        return int(model.steps), remedy


@eqx.filter_jit
def _posterior(
    kernel: Kernel, sample: Sample, seed: Array, count: int | None, options: dict
) -> gpc.Posterior:
    features, key, weights = (
        sample.features(kernel),
        jax.random.key(seed),
        sample.weights,
    )
    inducing = count and nystrom.choose_centers(
        key, features, count, "pivoted", sample_weight=weights
    )
    return gpc.fit(
        features,
        sample.targets,
        sample_weight=weights,
        inducing=inducing,
        key=key,
        **options,
    )


class _Evidence(Criterion):
    """Minus a log probability of the labels, for each row."""

    by: str = eqx.field(static=True)
    inference: str = eqx.field(static=True)
    link: str = eqx.field(static=True)
    inducing: int | None = eqx.field(static=True)
    functions: int = eqx.field(static=True)

    def __call__(
        self, features: Any, settings: dict, sample: Sample, start: Array
    ) -> tuple[Array, Array]:
        options: dict[str, Any] = {
            "inference": self.inference,
            "link": self.link,
            "sample_weight": sample.weights,
            "inducing": self.inducing and features[: self.inducing].compact(),
            "tol": 3e-2 if self.inference == "laplace" else 1e-3,
        }
        if self.by == "cv":
            assert sample.folds is not None
            return gpc.cv_loss(features, sample.targets, sample.folds, **options), start
        found = gpc.approximate(features, sample.targets, start=start, **options)
        return -found.log_evidence / sample.weights.sum(), found.state

    def effective_rows(self, sample: Sample) -> float:
        return sample.weights.sum()

    def first_start(self, sample: Sample) -> np.ndarray:
        width = 4 if self.inference == "ep" else self.functions
        return np.zeros((len(sample), width), sample.weights.dtype)

    def stopping(self, sample: Sample) -> dict[str, Any]:
        rows = max(len(sample), float(sample.weights.sum()))
        # In nats, and less where steps are cheap.
        gain = min(0.1, (len(sample) / 2000) ** 2)
        return {"tol": 0.0, "atol": max(gain, 1e-3) / rows, "max_iter": 1000}


def _moments(model: gpc.Posterior, queries: Any) -> Array:
    return jnp.stack(model.predict(queries), 1)


class _Draws(eqx.Module):
    seed: np.ndarray
    count: int

    def __call__(self, model: gpc.Posterior, queries: Any) -> Array:
        draws = model.sample(jax.random.key(self.seed), queries, self.count)
        return jnp.moveaxis(draws, 0, -1)
