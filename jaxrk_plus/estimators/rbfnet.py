"""Radial basis function networks as estimators."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrk_plus._arrays import bucket, in_dtype
from jaxrk_plus.estimators.base import Job
from jaxrk_plus.estimators.candidate import Candidate
from jaxrk_plus.estimators.criterion import Criterion
from jaxrk_plus.estimators.least_squares import (
    LeastSquaresClassifier,
    LeastSquaresEstimator,
    LogError,
    is_one,
)
from jaxrk_plus.estimators.regressor import KernelRegressor
from jaxrk_plus.estimators.sample import Sample
from jaxrk_plus.estimators.search import Search, Stage, refined
from jaxrk_plus.kern import Kernel
from jaxrk_plus.models import rbfnet
from jaxrk_plus.models.kmeans import is_plain
from jaxrk_plus.models.rbfnet.layer import widened

_SIZES, _WIDTHS, _RIDGES, _BUDGETS = (4, 16, 64), (1.0, 2.0), (1e-4, 1e-7), (1, 12, 50)
_MOST_ROWS = 2048
_FTOL = 0.02


class RBFNetEstimator(LeastSquaresEstimator):
    """A small network of kernels, whose centres are trained along with their weights.

    It tunes the kernel by the gradient of a held-out error. Then one batch of networks
    cross-validates the number of centres, their width, the penalty, and how long to
    train.

    Args:
        kernel: `GaussianKernel()` by default. A kernel with no length scale works on
            standardised columns; one with a length scale sees the raw columns.
            `"precomputed"` takes kernel matrices in place of rows.
        n_centers: A number of centres, or several to choose from; by default 4, 16 and
            64. No more are used than there are distinct rows.
        ridge: The penalty ρ beside half the mean squared error, or several to choose
            from; by default 1e-4 and 1e-7 of the square of the kernel's height.
        training: `"two_block"`, `"joint"` or `"fixed"`, as for
            `jaxrk_plus.models.rbfnet.fit`.
        learn_width: Whether training moves a factor on the length scales too.
        optimizer: Any optax optimiser; by default, L-BFGS.
        tune: `"auto"` tunes what you left unsaid about the kernel. `True` also tunes
            what you set there. `False` tunes none of it, and trains to the end.
        ard: Whether to tune one length scale for each column.
        hyperprior: `"auto"`; `None` for the bare criterion; or a JAX function from the
            kernel to minus its log prior.
        cv: A number of random folds, or any scikit-learn splitter.
        tune_rows: The most rows to cross-validate on; by default 2,048.
        dtype: `"float32"` or `"float64"`. By default the final fit is in float64, and
            the other steps are in the cheaper one that is accurate enough.
        tol: Training stops when twenty evaluations lower the objective by less than
            this share; by default, 0.02.
        max_iter: The most evaluations in the final fit.
        random_state: The seed of the folds and the first centres.
        verbose: Whether to show progress; by default, for long fits on a terminal.

    Attributes:
        kernel_: The kernel used, on the raw columns.
        n_centers_: The number of centres used.
        centers_: The centres as rows like X's, or `None` if X was no dense table.
        ridge_: The penalty used.
        grid_: The `jaxrk_plus.models.rbfnet.Grid`, or `None` if there was no choice.
        initial_error_: Half the mean squared error before training, on the standardised
            targets or the class indicators.
        error_: The same after training.
        gradient_norm_: The length of the objective's gradient where training ended.
        kernel_weights_: For a sum of kernels, the share of each in the variance.
        cv_loss_: Tuning's criterion, half the logarithm of the held-out squared error;
            or NaN if nothing was tuned.
        history_: Lists of the `loss`, `rows` and `kernel` of each tuning step.
        converged_: Whether training met `tol`, or ended where cross-validation said. If
            not, `fit` warns.
        n_iter_: The evaluations in the final fit.
    """

    def __init__(
        self,
        kernel: Kernel | str | None = None,
        *,
        n_centers: Any = None,
        ridge: Any = None,
        training: str = "two_block",
        learn_width: bool = False,
        optimizer: Any = None,
        tune: bool | str = "auto",
        ard: bool = False,
        hyperprior: str | Callable | None = "auto",
        cv: Any = 5,
        tune_rows: int | None = None,
        dtype: str | None = None,
        tol: float | None = None,
        max_iter: int = 2000,
        random_state: Any = 0,
        verbose: bool | str = "auto",
    ) -> None:
        self.kernel = kernel
        self.n_centers = n_centers
        self.ridge = ridge
        self.training = training
        self.learn_width = learn_width
        self.optimizer = optimizer
        self.tune = tune
        self.ard = ard
        self.hyperprior = hyperprior
        self.cv = cv
        self.tune_rows = tune_rows
        self.dtype = dtype
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.verbose = verbose

    def _needs_folds(self) -> bool:
        return bool(self.tune) or not (is_one(self.n_centers) and is_one(self.ridge))

    def _rows(self, sample: Sample) -> int:
        return min(len(sample), self._most_tuned(sample) or _MOST_ROWS)

    def _sizes(self, rows: int) -> np.ndarray:
        return np.unique(
            np.minimum(_SIZES if self.n_centers is None else self.n_centers, rows)
        )

    def _stages(
        self, candidate: Candidate, sample: Sample, refine: Callable | None
    ) -> list[Stage]:
        learnable = self._can_learn(candidate, sample, refine)
        return refined([Stage(self._rows(sample))], refine) if learnable else []

    def _criterion(self, sample: Sample, dtype: Any) -> Criterion:
        return _HeldOutError(
            int(self._sizes(bucket(len(sample)))[-1]), not is_one(self.ridge)
        )

    def _first_candidate(self, search: Search, mode: bool | str) -> Candidate:
        candidate = super()._first_candidate(search, mode)
        free = any(name.endswith("length_scale") for name in candidate.free_names())
        kept = not all(candidate.standardized) and mode is not True
        self._widths = _WIDTHS if free and not kept else (1.0,)
        return candidate

    def _solve(self, job: Job) -> tuple[Any, Any]:
        sizes = self._sizes(len(job.sample))
        few = job.sample.subset(256).padded(np.float64)
        with jax.enable_x64():
            self._height = float(_height(few.features(job.kernel))) or 1.0
        usual = np.multiply(_RIDGES, self._height**2)
        ridges = np.ravel(usual if self.ridge is None else self.ridge).astype(float)
        size, width, ridge, self._budget = (
            int(sizes[0]),
            1.0,
            float(ridges[0]),
            self.max_iter,
        )
        self.grid_ = None
        if self._needs_folds() and len(job.tuning) > 1:
            job.report("cross-validating")
            self.grid_ = grid = self._searched(job, sizes, ridges)
            size, width, ridge = grid.size, grid.width, grid.ridge
            if self.tune and grid.budget < _BUDGETS[-1]:
                self._budget = min(grid.budget, self.max_iter)

        job.report(f"training {size} centres")
        dtype = job.precisions[-1]
        sample = job.sample.padded(dtype)
        with jax.enable_x64(dtype == np.float64):
            model = rbfnet.fit(
                sample.features(in_dtype(widened(job.kernel, np.log(width)), dtype)),
                sample.targets,
                centers=size,
                ridge=ridge,
                max_iter=self._budget,
                **self._options(job, sample),
            )
            model = jax.device_get(model)
        self.n_centers_, self.ridge_, self._width = (
            size,
            ridge,
            width * float(model.width),
        )
        self.initial_error_, self.error_ = float(model.initial_error), float(
            model.error
        )
        self.gradient_norm_ = float(model.gradient_norm)
        return model, dtype

    def _searched(self, job: Job, sizes: np.ndarray, ridges: np.ndarray) -> rbfnet.Grid:
        dtype = job.precisions[0]
        rows = max(self._rows(job.tuning), sizes[-1])
        sample = job.tuning.subset(rows).padded(dtype)
        assert sample.folds is not None
        with jax.enable_x64(dtype == np.float64):
            grid = rbfnet.grid_search(
                sample.features(in_dtype(job.kernel, dtype)),
                sample.targets,
                sample.folds,
                sizes=sizes.tolist(),
                widths=self._widths,
                ridges=ridges.tolist(),
                budgets=_BUDGETS if self.tune else _BUDGETS[-1:],
                **self._options(job, sample),
            )
        self._calibrate(grid.held_out.astype(float), sample)
        return grid._replace(held_out=None)  # type: ignore[arg-type]

    def _options(self, job: Job, sample: Sample) -> dict[str, Any]:
        # A typical centre is to cost as much as a weight of one, in any units.
        ratio: Any = 0.0
        if sample.layout.plain and isinstance(sample.points, np.ndarray):
            variances = job.sample.points.var(0)
            ratio = 1 / np.where(
                variances > 1e-20 * variances.max(), variances * len(variances), np.inf
            )
        return {
            "center_ratio": ratio / self._height**2,
            "sample_weight": sample.weights,
            "training": self.training,
            "learn_width": self.learn_width,
            "optimizer": self.optimizer,
            "key": jax.random.key(job.seed),
            "ftol": self.tol or _FTOL,
        }

    def _fit(self, *arguments: Any) -> None:
        super()._fit(*arguments)
        with jax.enable_x64():
            self.kernel_ = in_dtype(
                widened(self.kernel_, np.log(self._width)), np.float64
            )
        predictor: Any = self._predictor
        self.centers_ = None
        if is_plain(features := predictor.expansion.features):
            self.centers_ = features.insp_pts * predictor.scale + predictor.shift

    def _outcome(self, model: Any, search: Search) -> tuple[int, str | None]:
        done = model.converged or self._budget < self.max_iter
        return int(model.steps), None if done else "Raise max_iter or tol."


class RBFNetRegressor(RBFNetEstimator, KernelRegressor):
    """An RBF network for one output or several; see `RBFNetEstimator`.

    >>> x = np.random.default_rng(0).uniform(0, 6, (200, 1))
    >>> print(f"{RBFNetRegressor().fit(x, np.sin(x[:, 0])).predict([[1.0]])[0]:.2f}")
    0.84
    """


class RBFNetClassifier(RBFNetEstimator, LeastSquaresClassifier):
    """An RBF network with an output for each class; see `RBFNetEstimator`.

    Its probabilities are calibrated on held-out outputs. It also takes `class_weight`:
    `"balanced"`, or a dict from labels to weights.

    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> RBFNetClassifier().fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.9
    True
    """

    def __init__(
        self,
        kernel: Kernel | str | None = None,
        *,
        class_weight: str | dict | None = None,
        n_centers: Any = None,
        ridge: Any = None,
        training: str = "two_block",
        learn_width: bool = False,
        optimizer: Any = None,
        tune: bool | str = "auto",
        ard: bool = False,
        hyperprior: str | Callable | None = "auto",
        cv: Any = 5,
        tune_rows: int | None = None,
        dtype: str | None = None,
        tol: float | None = None,
        max_iter: int = 2000,
        random_state: Any = 0,
        verbose: bool | str = "auto",
    ) -> None:
        # scikit-learn reads the settings from the signature, so they are spelled again.
        settings = {name: value for name, value in locals().items() if name != "self"}
        self.class_weight = settings.pop("class_weight")
        RBFNetEstimator.__init__(self, **settings)

    _has_bias = False

    def _needs_folds(self) -> bool:
        return True


@eqx.filter_jit
def _height(features: Any) -> Array:
    return features.diag_inner().mean()


class _HeldOutError(LogError):
    """That of a network whose centres stay on the first rows."""

    count: int = eqx.field(static=True)
    tuned: bool = eqx.field(static=True)  # Whether the ridge is.

    def __call__(
        self, features: Any, settings: dict, sample: Sample, start: Array
    ) -> tuple[Array, Array]:
        assert sample.folds is not None
        ridge = settings["ridge"]
        error = rbfnet.cv_loss(
            features,
            sample.targets,
            sample.folds,
            centers=features[: self.count],
            ridge=ridge * _height(features) ** 2 if self.tuned else ridge,
            center_ratio=0.0,
            sample_weight=sample.weights,
            training="fixed",
        )
        return (
            jnp.log(2 * error) / 2 + (self.barrier(ridge) if self.tuned else 0),
            start,
        )
