"""Nyström ridge regression and classification as estimators."""

import abc
import copy
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrk_plus._arrays import as_weights, bucket, in_dtype
from jaxrk_plus.estimators.base import Job
from jaxrk_plus.estimators.candidate import Candidate
from jaxrk_plus.estimators.criterion import Criterion, Expectations
from jaxrk_plus.estimators.inputs import read_inputs
from jaxrk_plus.estimators.layout import as_pytree, in_space_of
from jaxrk_plus.estimators.least_squares import (
    LeastSquaresClassifier,
    LeastSquaresEstimator,
    LogError,
    is_one,
)
from jaxrk_plus.estimators.predictor import Predictor
from jaxrk_plus.estimators.regressor import KernelRegressor
from jaxrk_plus.estimators.sample import Sample
from jaxrk_plus.estimators.search import Stage, refined
from jaxrk_plus.kern import Kernel
from jaxrk_plus.models import Folds, nystrom
from jaxrk_plus.models.nystrom.scoring import rmse
from jaxrk_plus.rkhs import Vec

_MOST_CENTERS = 2048
_ALL_FOLDS = 1024  # Above this many rows, one fold is held out.


class NystromEstimator(LeastSquaresEstimator):
    """Ridge regression on the span of some centres, for 10⁴ to 10⁷ rows.

    It tunes the kernel by the gradient of a held-out error, chooses the number of
    centres and the penalty along their whole path, and refits on all rows.

    Args:
        kernel: `GaussianKernel()` by default. A kernel with no length scale works on
            standardised columns; one with a length scale sees the raw columns.
            `"precomputed"` takes kernel matrices in place of rows.
        n_centers: A number of centres, or several to choose from. By default it is
            chosen, up to 2,048. No more are used than there are distinct rows.
        ridge: The penalty λ beside the mean squared error, or several to choose from.
            By default it is chosen from 1 down to 1e-10 of the kernel's variance.
        centers: `"pivoted"`, `"uniform"`, `"leverage"` or `"kmeans"`, as for
            `jaxrk_plus.models.nystrom.choose_centers`; or the centres as rows like X's.
        fit_intercept: Whether to fit a constant, with no penalty.
        tune: `"auto"` tunes what you left unsaid about the kernel. `True` also tunes
            what you set there. `False` tunes none of it.
        ard: Whether to tune one length scale for each column.
        hyperprior: `"auto"`; `None` for the bare criterion; or a JAX function from the
            kernel to minus its log prior.
        cv: A number of random folds, or any scikit-learn splitter. Above 1,024 rows,
            only the last fold is used.
        error: What the path minimises: `"rmse"`, a classifier's `"misclassification"`,
            or a function `error(y, predicted, sample_weight=...)`. A classifier's gets
            rows of class indicators and rows of scores.
        stopping: A stopping rule, as for `jaxrk_plus.models.nystrom.path`. By default
            every size is tried.
        training_error: Whether `path_` is to hold the training errors too.
        refit: Whether to refit on all rows, or to keep the model that was measured.
        tune_rows: The most rows to tune the kernel on; by default 8,192, or twice
            that if there are over 24,576.
        dtype: `"float32"`, or by default `"float64"`.
        tol: The relative residual of conjugate gradients, which serve a fixed `ridge`
            and `n_centers` of over 4,000 or so, with many more rows.
        max_iter: The most steps that they take.
        random_state: The seed of the folds and the centres.
        verbose: Whether to show progress; by default, for long fits on a terminal.

    Attributes:
        kernel_: The kernel used, on the raw columns.
        n_centers_: The number of centres used.
        ridge_: The penalty used.
        path_: The `jaxrk_plus.models.nystrom.Path` without its model and predictions,
            or `None` if there was nothing to choose.
        kernel_weights_: For a sum of kernels, the share of each in the variance.
        cv_loss_: Tuning's criterion, half the logarithm of the held-out squared error
            of the standardised targets; or NaN if nothing was tuned.
        history_: Lists of the `loss`, `rows` and `kernel` of each tuning step.
        converged_: Whether the final solve converged. If not, `fit` warns.
        n_iter_: Its steps; 1 for a direct solve.
    """

    _model: Any
    error: Any

    def __init__(
        self,
        kernel: Kernel | str | None = None,
        *,
        n_centers: Any = None,
        ridge: Any = None,
        centers: Any = "pivoted",
        fit_intercept: bool = True,
        tune: bool | str = "auto",
        ard: bool = False,
        hyperprior: str | Callable | None = "auto",
        cv: Any = 5,
        error: str | Callable = "rmse",
        stopping: str | Callable | None = None,
        training_error: bool = False,
        refit: bool = True,
        tune_rows: int | None = None,
        dtype: str | None = None,
        tol: float | None = None,
        max_iter: int = 200,
        random_state: Any = 0,
        verbose: bool | str = "auto",
    ) -> None:
        self.kernel = kernel
        self.n_centers = n_centers
        self.ridge = ridge
        self.centers = centers
        self.fit_intercept = fit_intercept
        self.tune = tune
        self.ard = ard
        self.hyperprior = hyperprior
        self.cv = cv
        self.error = error
        self.stopping = stopping
        self.training_error = training_error
        self.refit = refit
        self.tune_rows = tune_rows
        self.dtype = dtype
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.verbose = verbose

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Add rows to the model, in time for these alone; or `fit` if there is none.

        The first rows settle the kernel, the centres and the penalty, so they should be
        typical. Given those, the model is that of all the rows so far.
        """
        if not hasattr(self, "kernel_"):
            return self.fit(X, y, sample_weight)
        points, layout, n, _ = self._read(X)
        weights = np.asarray(as_weights(sample_weight, n, "sample_weight"), float)
        targets, weights = self._encoded(self._checked_y(y, n), weights)
        old, size, dtype = self._predictor, bucket(n), self._model.coef.dtype
        points, layout = layout.padded(old.scaled(points), n, size)
        with jax.enable_x64(dtype == np.float64):
            model = self._model.add(
                in_space_of(
                    self._model.features, as_pytree(points.astype(dtype)), layout
                ),
                targets[np.arange(size) % n],
                sample_weight=np.pad(weights, (0, size - n)),
            )
        if not np.isfinite(model.coef).all():
            raise ValueError(self._failure())
        self._predictor = Predictor(
            self._kept(model), old.shift, old.scale, dtype, old.sparse
        )
        self._model = jax.device_get(model)
        return self

    @abc.abstractmethod
    def _error(
        self, y: np.ndarray, scores: np.ndarray, sample_weight: np.ndarray
    ) -> float:
        """Measure scores against encoded targets, as the setting `error` says."""

    def _precisions(self, rounding: float, rows: int) -> list[Any]:
        # Whitening all centres, as float32 needs, costs more than float64 does.
        return super()._precisions(rounding, rows)[-1:]

    def _needs_folds(self) -> bool:
        return bool(self.tune) or self._needs_path()

    def _needs_path(self) -> bool:
        all_given = self.n_centers is None and not isinstance(self.centers, str)
        return not ((all_given or is_one(self.n_centers)) and is_one(self.ridge))

    def _stages(
        self, candidate: Candidate, sample: Sample, refine: Callable | None
    ) -> list[Stage]:
        if not self._can_learn(candidate, sample, refine):
            return []
        usual = 16384 if len(sample) > 24576 else 8192
        last = min(len(sample), self._most_tuned(sample) or usual)
        plan = [Stage(4096), Stage(last)] if last > 8192 else [Stage(last)]
        return refined(plan, refine)

    def _criterion(self, sample: Sample, dtype: Any) -> Criterion:
        rows = len(sample)
        most = _MOST_CENTERS if self.n_centers is None else int(np.max(self.n_centers))
        count = min(bucket(rows), most, max(384, bucket(rows // 16)))
        return _HeldOutError(count, bool(self.fit_intercept), not is_one(self.ridge))

    def _solve(self, job: Job) -> tuple[Any, Any]:
        (dtype,), self.path_ = job.precisions, None
        with jax.enable_x64(dtype == np.float64):
            sample, kernel = job.sample.padded(dtype), in_dtype(job.kernel, dtype)
            features = sample.features(kernel)
            centers, sizes = self._centers(job, features, sample.weights)
            ridges, model = self._ridges(job, centers), None
            if self._needs_path() and len(job.tuning) > 1:
                job.report(f"measuring {len(sizes)} sizes and {len(ridges)} penalties")
                # Rows of discrete inputs are measured one by one, not merged.
                merged = job.tuning.points is job.sample.points
                tuning = job.tuning.padded(dtype)
                found = self._path(
                    features if merged else tuning.features(kernel),
                    tuning,
                    centers,
                    sizes,
                    ridges,
                )
                self._calibrate(found.held_out, tuning)
                self.path_ = found._replace(model=None, held_out=None)
                sizes, ridges = np.array([found.size]), np.array([found.ridge])
                model = found.model if merged or not self.refit else None
            if model is None:
                job.report(f"fitting on {sizes[-1]} centres")
                model = nystrom.fit(
                    features,
                    sample.targets,
                    centers=centers[: sizes[-1]].compact(),
                    ridge=ridges[0],
                    sample_weight=sample.weights,
                    intercept=self.fit_intercept,
                    tol=self.tol or 1e-4,
                    max_iter=self.max_iter,
                )
        drawn = isinstance(self.centers, str)
        self.n_centers_ = min(
            int(sizes[-1]), len(job.sample) if drawn else len(centers)
        )
        self.ridge_, self._model = float(ridges[0]), jax.device_get(model)
        return self._model, dtype

    def _centers(
        self, job: Job, features: Vec, weights: np.ndarray
    ) -> tuple[Vec, np.ndarray]:
        """Return the centres, and the numbers of them to try."""
        sizes = None if self.n_centers is None else np.unique(self.n_centers)
        if not isinstance(self.centers, str):
            points, layout, count, _ = read_inputs(
                copy.copy(self), self.centers, reset=False
            )
            if sizes is not None and sizes[-1] > count:
                raise ValueError(
                    f"n_centers goes up to {sizes[-1]}, but centers has {count}."
                )
            points = as_pytree(job.scaled(points).astype(features.dtype))
            centers = in_space_of(features, points, layout)
            return centers, np.array([count]) if sizes is None else sizes
        if sizes is None:
            most = min(len(features), _MOST_CENTERS)
            sizes = np.linspace(0, most, 17 if most >= 512 else 5, dtype=int)[1:]
        sizes = np.unique(np.minimum(sizes, len(features)))
        key, count = jax.random.key(job.seed), int(sizes[-1])
        method: Any = "uniform" if count >= len(job.sample) else self.centers
        return (
            nystrom.choose_centers(key, features, count, method, sample_weight=weights),
            sizes,
        )

    def _ridges(self, job: Job, centers: Vec) -> np.ndarray:
        if self.ridge is not None:
            return np.ravel(self.ridge).astype(float)
        # Steps of ten that pass through the penalty that tuning found.
        offset = np.log10(job.settings["ridge"]) if self.tune else 0
        variance = np.mean(np.asarray(centers.diag_inner())) or 1
        return variance * 10.0 ** (offset - np.round(offset) - np.arange(11))

    def _path(
        self,
        features: Vec,
        sample: Sample,
        centers: Vec,
        sizes: np.ndarray,
        ridges: np.ndarray,
    ) -> nystrom.Path:
        return nystrom.path(
            features,
            sample.targets,
            sizes=sizes,
            ridges=ridges,
            held_out=_folds(sample),
            centers=centers,
            sample_weight=sample.weights,
            intercept=self.fit_intercept,
            error=self._error,
            stopping=self.stopping,
            training_error=self.training_error,
            refit=self.refit,
        )


class NystromRegressor(NystromEstimator, KernelRegressor):
    """Nyström ridge regression, for one output or several; see `NystromEstimator`.

    >>> x = np.random.default_rng(0).uniform(0, 6, (500, 1))
    >>> print(f"{NystromRegressor().fit(x, np.sin(x[:, 0])).predict([[1.0]])[0]:.2f}")
    0.84
    """

    def _standardizes(self) -> bool:
        return self.fit_intercept

    def _expectations(self, sample: Sample) -> Expectations:
        if self.error == "misclassification":
            raise ValueError("error='misclassification' is for NystromClassifier.")
        return super()._expectations(sample)

    def _error(
        self, y: np.ndarray, scores: np.ndarray, sample_weight: np.ndarray
    ) -> float:
        if self.error == "rmse":  # In this form no unit overflows.
            unit = self._y_scale.max()
            return unit * rmse((y - scores) * (self._y_scale / unit), 0, sample_weight)
        pair = (self._shaped(a * self._y_scale + self._y_shift) for a in (y, scores))
        return self.error(*pair, sample_weight=sample_weight)


class NystromClassifier(NystromEstimator, LeastSquaresClassifier):
    """Nyström ridge regression on class indicators; see `NystromEstimator`.

    Its probabilities are calibrated on the held-out scores of the path. It also takes
    `class_weight`: `"balanced"`, or a dict from labels to weights.

    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> NystromClassifier().fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.9
    True
    """

    def __init__(
        self,
        kernel: Kernel | str | None = None,
        *,
        class_weight: str | dict | None = None,
        n_centers: Any = None,
        ridge: Any = None,
        centers: Any = "pivoted",
        fit_intercept: bool = True,
        tune: bool | str = "auto",
        ard: bool = False,
        hyperprior: str | Callable | None = "auto",
        cv: Any = 5,
        error: str | Callable = "rmse",
        stopping: str | Callable | None = None,
        training_error: bool = False,
        refit: bool = True,
        tune_rows: int | None = None,
        dtype: str | None = None,
        tol: float | None = None,
        max_iter: int = 200,
        random_state: Any = 0,
        verbose: bool | str = "auto",
    ) -> None:
        # scikit-learn reads the settings from the signature, so they are spelled again.
        settings = {name: value for name, value in locals().items() if name != "self"}
        self.class_weight = settings.pop("class_weight")
        NystromEstimator.__init__(self, **settings)

    def partial_fit(  # type: ignore[override]
        self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None
    ) -> Self:
        """As for `NystromEstimator`. List all `classes` if the first rows lack some."""
        if self.class_weight == "balanced":
            raise ValueError(
                "partial_fit cannot balance rows yet to come. Give a dict."
            )
        draft = copy.copy(self)
        draft._all_classes = classes
        NystromEstimator.partial_fit(draft, X, y, sample_weight)._all_classes = None
        self.__dict__ = draft.__dict__
        return self

    def _needs_path(self) -> bool:
        return True

    def _error(
        self, y: np.ndarray, scores: np.ndarray, sample_weight: np.ndarray
    ) -> float:
        if self.error == "misclassification":  # Merged rows may hold several classes.
            right = y[np.arange(len(y)), scores.argmax(1)]
            return 1 - float(np.average(right, 0, sample_weight))
        measure = rmse if self.error == "rmse" else self.error
        return measure(y, scores, sample_weight=sample_weight)


def _folds(sample: Sample) -> Folds:
    assert sample.folds is not None
    if len(sample) <= _ALL_FOLDS:
        return sample.folds
    return jax.tree.map(lambda masks: masks[-1:], sample.folds)


class _HeldOutError(LogError):
    """That of the model whose centres are the first rows."""

    count: int = eqx.field(static=True)
    intercept: bool = eqx.field(static=True)
    relative: bool = eqx.field(static=True)  # The ridge, to the kernel's variance.

    def __call__(
        self, features: Any, settings: dict, sample: Sample, start: Array
    ) -> tuple[Array, Array]:
        centers, ridge, barrier = features[: self.count], settings["ridge"], 0.0
        if self.relative:
            barrier = self.barrier(ridge)  # type: ignore[assignment]
            ridge *= centers.diag_inner().mean()
        error = nystrom.holdout_loss(
            features,
            sample.targets,
            _folds(sample),
            centers=centers,
            ridge=ridge,
            sample_weight=sample.weights,
            intercept=self.intercept,
            solver="direct",
        )
        return jnp.log(error) / 2 + barrier, start
