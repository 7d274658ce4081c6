"""The support vector machine as an estimator."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy.special import log_softmax
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from jaxrk_plus._arrays import bucket, in_dtype
from jaxrk_plus.estimators.base import SMALL_ROWS, Job
from jaxrk_plus.estimators.calibration import USUAL_SLOPE, Coupling
from jaxrk_plus.estimators.candidate import Candidate
from jaxrk_plus.estimators.classifier import KernelClassifier
from jaxrk_plus.estimators.criterion import Criterion, Expectations
from jaxrk_plus.estimators.hyperprior import measured_signal
from jaxrk_plus.estimators.sample import Sample
from jaxrk_plus.estimators.search import FIRST_ROWS, Search, Stage, stages
from jaxrk_plus.kern import Kernel
from jaxrk_plus.models import svm
from jaxrk_plus.models.svm.schemes import against_each
from jaxrk_plus.tuning import log_normal_penalty

_ENOUGH_HELD_OUT = 2048  # Calibration leaves out further folds.
_FIRST_C = 3.0  # Times the kernel's signal.
_NARROWING, _MOST_NARROWINGS = 0.75, 6


def _has_probabilities(model: "SVMClassifier") -> bool:
    if not model.probability:
        raise AttributeError("Probabilities need probability=True.")
    return True


class SVMClassifier(KernelClassifier):
    """A support vector machine that tunes C and its kernel by a held-out loss.

    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> SVMClassifier().fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.9
    True

    Args:
        kernel: `GaussianKernel()` by default. A kernel with no length scale works on
            standardised columns; one with a length scale sees the raw columns.
            `"precomputed"` takes kernel matrices in place of rows.
        C: The bound on the dual variables, or `np.inf` for a hard margin. By default
            it is tuned.
        multiclass: `"ovo"` for one against one, or `"ovr"` for one against the rest.
        probability: Whether to calibrate probabilities, at the cost of up to one more
            fit for each fold.
        tune: `"auto"` tunes what you left unsaid, and keeps what you set. `True` also
            tunes what you set. `False` tunes nothing.
        ard: Whether to tune one length scale for each column.
        hyperprior: `"auto"`; `None` for the bare criterion; or a JAX function from the
            kernel to minus its log prior.
        cv: A number of random stratified folds, or any scikit-learn splitter.
        tune_rows: The most rows to tune on. The final fit uses all of them.
        class_weight: `"balanced"`, or a dict from labels to weights.
        solver: `"decomposition"` or `"qp"`, as for `jaxrk_plus.models.svm.fit`.
        working_set: An even number of variables to optimise at a time.
        dtype: `"float32"` or `"float64"`. By default each step takes the cheaper one
            that is accurate enough.
        tol: The final fit stops when the KKT gap is no larger.
        max_iter: The most pairs of variables to move, in each two-class problem.
        random_state: The seed of the folds, and of the rows that are tuned on.
        verbose: Whether to show progress; by default, for long fits on a terminal.

    Attributes:
        classes_: The labels, sorted.
        kernel_: The kernel used, on the raw columns.
        C_: The bound used.
        support_: The places of the support vectors among the rows given to `fit`.
        dual_coef_: Their yα, as a column for each. Its rows are the columns of
            `jaxrk_plus.models.svm.SupportVectorModel.coef`.
        intercept_: The bias of each two-class problem.
        objective_: The dual objective of each.
        gap_: The largest KKT gap.
        kernel_weights_: For a sum of kernels, the share of each in the variance.
        cv_loss_: The held-out loss on the rows tuned on, or NaN if nothing was tuned.
        history_: Lists of the `loss`, `rows` and `kernel` of each tuning step.
        converged_: Whether the final fit converged. If not, `fit` warns.
        n_iter_: The pairs of variables that the final fit moved.
    """

    def __init__(
        self,
        kernel: Kernel | str | None = None,
        *,
        C: float | None = None,
        multiclass: str = "ovo",
        probability: bool = True,
        tune: bool | str = "auto",
        ard: bool = False,
        hyperprior: str | Callable | None = "auto",
        cv: Any = 5,
        tune_rows: int | None = None,
        class_weight: str | dict | None = None,
        solver: str = "decomposition",
        working_set: int | None = None,
        dtype: str | None = None,
        tol: float | None = 1e-3,
        max_iter: int = 10**7,
        random_state: Any = 0,
        verbose: bool | str = "auto",
    ) -> None:
        self.kernel = kernel
        self.C = C
        self.multiclass = multiclass
        self.probability = probability
        self.tune = tune
        self.ard = ard
        self.hyperprior = hyperprior
        self.cv = cv
        self.tune_rows = tune_rows
        self.class_weight = class_weight
        self.solver = solver
        self.working_set = working_set
        self.dtype = dtype
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.verbose = verbose

    def predict(self, X: Any, loss: Any = None) -> np.ndarray:
        """Return the label of each row's best score, which is the likeliest too.

        With a `loss`, as for `KernelClassifier.predict`, it needs probabilities.
        """
        if loss is not None:
            return super().predict(X, loss)
        scores = self.decision_function(X)
        return self.classes_[(scores > 0) * 1 if scores.ndim == 1 else scores.argmax(1)]

    def decision_function(self, X: Any) -> np.ndarray:
        """Return the class scores or, for two classes, the score of the second.

        For one against one they are log probabilities or, with `probability=False`,
        the votes plus under a third that breaks ties.
        """
        scheme = self._scheme()
        if scheme != "ovo":
            scores = self.margin_scores(X)
            return scores if scheme == "binary" else self._arranged(scores, scheme)
        if self._coupling is not None:
            return KernelClassifier.predict_log_proba(self, X)
        return super()._scores(X, svm.SupportVectorModel.class_scores)

    def margin_scores(self, X: Any) -> np.ndarray:
        """Return the score of each two-class problem, which is ±1 on its margins."""
        return super()._scores(X, svm.SupportVectorModel.__call__)

    predict_proba = available_if(_has_probabilities)(KernelClassifier.predict_proba)
    predict_log_proba = available_if(_has_probabilities)(
        KernelClassifier.predict_log_proba
    )

    def _scores(self, X: Any, *args: Any, **options: Any) -> np.ndarray:
        scores = self.margin_scores(X)
        if self._coupling is None:
            raise ValueError(
                "The model was fitted with probability=False. Fit it again."
            )
        return self._coupling(self._arranged(scores, self._scheme()))

    def _scheme(self) -> str:
        check_is_fitted(self)
        return self._predictor.expansion.scheme  # type: ignore[attr-defined]

    def _arranged(self, scores: np.ndarray, scheme: str) -> np.ndarray:
        """Give scores the shape that a `Coupling` takes."""
        if scheme == "ovo":
            return against_each(scores, len(self.classes_))
        if scheme == "binary":
            return np.stack([-scores, scores], 1) / 2
        return scores - 1e3 * self._absent

    def _expectations(self, sample: Sample) -> Expectations:
        self._coupling: Coupling | None = None
        self._absent = ~sample.targets.any(0)  # The classes with no weight.
        return Expectations(unit=1.0, start=None, tie=0.5)

    def _solvable(self, sample: Sample) -> Sample:
        rows, labels = np.nonzero(sample.targets)
        if len(rows) == len(sample):
            return sample
        # An input with several labels has a dual variable for each.
        apart = sample.take(rows, sample.weights[rows] * sample.targets[rows, labels])
        return replace(apart, targets=np.eye(len(self.classes_))[labels])

    def _first_candidate(self, search: Search, mode: bool | str) -> Candidate:
        candidate, sample = super()._first_candidate(search, mode), search.sample
        settings, bound = {"slope": np.array(USUAL_SLOPE)}, self.C
        if bound is None:  # A typical weight, which a few heavy rows do not move.
            typical = np.full(len(sample), np.exp(np.log(sample.weights).mean()))
            even = replace(sample, weights=typical)
            bound = _FIRST_C / measured_signal(candidate.on(search.columns), even)
        self._first_C = np.array(bound, float)
        if self.C is None or (mode != "auto" and mode and bound < np.inf):
            settings["C"] = self._first_C
        return replace(candidate, settings=settings)

    def _needs_folds(self) -> bool:
        return bool(self.tune) or self.probability

    def _stages(
        self, candidate: Candidate, sample: Sample, refine: Callable | None
    ) -> list[Stage]:
        only_slope = not ("C" in candidate.settings or refine or candidate.free_names())
        rows = self._most_tuned(sample) or (2 if refine else 1) * FIRST_ROWS
        return [] if only_slope else stages(candidate, len(sample), refine, rows)

    def _tuned(self, candidate: Candidate, search: Search, job: Callable) -> Candidate:
        best = super()._tuned(candidate, search, job)
        tuned_on = max(search.history["rows"], default=np.inf)
        if not best.can_narrow() or len(search.sample) < 1.5 * tuned_on:
            return best
        # More rows want a narrower kernel, and a fit costs far less than its gradient.
        self._coupling, loss = self._calibrated(job(best))
        for _ in range(_MOST_NARROWINGS):
            coupling, narrower = self._calibrated(job(best.narrowed(_NARROWING)))
            if not narrower < 0.995 * loss:
                break
            best, self._coupling, loss = best.narrowed(_NARROWING), coupling, narrower
        return best

    def _criterion(self, sample: Sample, dtype: Any) -> Criterion:
        small = dtype == np.float64 and len(sample) <= SMALL_ROWS
        padded = np.resize(sample.targets.argmax(1), bucket(len(sample)))
        return _HeldOutLoss(
            np.array(1e-6 if small else 1e-2, dtype),
            self._first_C.astype(dtype),
            self.hyperprior == "auto",
            self.multiclass,
            bucket(2 * int(np.bincount(padded).max())) // 2,
        )

    def _solve(self, job: Job) -> tuple[Any, Any]:
        self.C_ = float(job.settings.get("C", self._first_C))
        job.report("fitting")
        model = self._run(job, job.sample, job.sample.weights, self.tol or 1e-3)
        self.gap_, self.objective_ = float(model.gap), np.array(model.objective, float)
        self.intercept_ = np.array(model.bias, float)
        self.support_, self.dual_coef_ = _callers_support(job, np.asarray(model.coef))
        if not np.isfinite(model.gap):
            raise ValueError(self._failure())
        self._coupling = (
            (self._coupling or self._calibrated(job)[0]) if self.probability else None
        )
        with jax.enable_x64(model.coef.dtype == np.float64):
            return jax.device_get(model.compact()), model.coef.dtype

    def _run(
        self, job: Job, sample: Sample, weights: np.ndarray, tol: float
    ) -> svm.SupportVectorModel:
        start, steps = None, 0
        for dtype in job.precisions if tol >= 1e-4 else job.precisions[-1:]:
            rows = replace(sample, weights=weights, folds=None).padded(dtype)
            with jax.enable_x64(dtype == np.float64):
                model = svm.fit(
                    rows.features(in_dtype(job.kernel, dtype)),
                    rows.targets.argmax(1),
                    C=job.settings.get("C", self._first_C),
                    multiclass=self.multiclass,  # type: ignore[arg-type]
                    n_classes=len(self.classes_),
                    sample_weight=rows.weights,
                    tol=tol,
                    max_iter=self.max_iter,
                    solver=self.solver,  # type: ignore[arg-type]
                    working_set=self.working_set,
                    start=start,
                )
                model = jax.device_get(model)
            start, steps = np.nan_to_num(model.coef), steps + int(model.steps)
            if model.noise <= tol:
                break
        return replace(model, steps=steps)  # type: ignore[arg-type]

    def _calibrated(self, job: Job) -> tuple[Coupling, float]:
        """Return the probabilities that suit held-out rows, and their log loss."""
        sample, folds = replace(job.tuning, folds=None), job.tuning.folds
        assert folds is not None
        tol = 1e-6 if len(sample) <= SMALL_ROWS else 1e-2
        held: list[np.ndarray] = []
        scores = []
        for train, test in zip(folds.train, folds.test, strict=True):
            varied = len(np.unique(sample.targets[train].argmax(1))) > 1
            if not (varied and test.any()) or sum(map(len, held)) >= _ENOUGH_HELD_OUT:
                continue
            job.report("calibrating")
            model = self._run(job, sample, sample.weights * train, tol)
            rows, dtype = np.flatnonzero(test)[: 4 * _ENOUGH_HELD_OUT], model.coef.dtype
            queries = sample.take(rows, sample.weights[rows]).padded(dtype)
            with jax.enable_x64(dtype == np.float64):
                found = _scores_of(model, in_dtype(job.kernel, dtype), queries)
            held.append(rows)
            scores.append(
                self._arranged(np.asarray(found, float)[: len(rows)], model.scheme)
            )
        if not held:
            return Coupling(), np.nan
        rows, known = np.concatenate(held), np.concatenate(scores)
        targets, weights = sample.targets[rows], sample.weights[rows]
        coupling = Coupling.fit(known, targets, weights)
        losses = -np.sum(targets * log_softmax(coupling(known), 1), 1)
        return coupling, float(np.average(losses, 0, weights))

    def _kept(self, model: Any) -> svm.SupportVectorModel:
        return model

    def _outcome(self, model: Any, search: Search) -> tuple[int, str | None]:
        remedy = "Raise max_iter, lower C, or try solver='qp'."
        if model.noise > (self.tol or 1e-3):
            remedy = (
                "Rounding hides the KKT gap: use dtype=None or a larger tol, or lower "
                "C. A hard margin needs classes that the kernel separates."
            )
        return int(model.steps), None if model.converged else remedy


@eqx.filter_jit
def _scores_of(model: svm.SupportVectorModel, kernel: Kernel, rows: Sample) -> Array:
    return model(rows.features(kernel))


def _callers_support(job: Job, coef: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Share each variable's yα among the caller's rows that were merged into it."""
    rows, classes = job.rows, job.sample.targets.shape[1]
    variable = np.unique(
        rows.place * classes + rows.targets.argmax(1), return_inverse=True
    )[1]
    used = coef[variable].any(1)
    shares = rows.weights[used] / job.sample.weights[variable[used]]
    return rows.origin[used], coef[variable[used]].T * shares


class _HeldOutLoss(Criterion):
    tol: np.ndarray
    first_C: np.ndarray  # It stays, unless the settings have one.
    guided: bool = eqx.field(static=True)
    multiclass: Any = eqx.field(static=True)
    largest_class: int = eqx.field(static=True)

    def __call__(
        self, features: Any, settings: dict, sample: Sample, start: Array
    ) -> tuple[Array, Array]:
        assert sample.folds is not None
        return svm.cross_validate(
            features,
            sample.targets.argmax(1),
            sample.folds,
            C=settings.get("C", self.first_C),
            slope=settings["slope"],
            multiclass=self.multiclass,
            n_classes=sample.targets.shape[1],
            largest_class=self.largest_class,
            sample_weight=sample.weights,
            tol=self.tol,
            max_iter=1000 * len(sample),
            start=start,
        )

    def penalty(self, settings: dict) -> Any:
        # On separable rows, the bare criterion rewards any slope.
        penalty = log_normal_penalty(settings["slope"], USUAL_SLOPE, 0.5)
        if not (self.guided and "C" in settings):
            return penalty
        return penalty + log_normal_penalty(settings["C"], self.first_C, 2.0)

    def first_start(self, sample: Sample) -> np.ndarray:
        assert sample.folds is not None
        classes = sample.targets.shape[1]
        shape = *sample.folds.test.shape, 1 if classes == 2 else classes
        return np.zeros(shape, sample.weights.dtype)

    def stopping(self, sample: Sample) -> dict[str, Any]:
        return {"tol": 1e-3, "atol": 5e-4, "max_iter": 60}

    def leeway(self, settings: dict) -> Any:
        return jnp.inf
