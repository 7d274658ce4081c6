"""Kernel logistic regression as an estimator."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from jaxrk_plus._arrays import in_dtype
from jaxrk_plus.estimators.base import SMALL_ROWS, Job
from jaxrk_plus.estimators.candidate import Candidate
from jaxrk_plus.estimators.classifier import KernelClassifier
from jaxrk_plus.estimators.criterion import Criterion, Expectations
from jaxrk_plus.estimators.sample import Sample
from jaxrk_plus.estimators.search import FIRST_ROWS
from jaxrk_plus.kern import Kernel
from jaxrk_plus.linalg import default_tol
from jaxrk_plus.models import klr
from jaxrk_plus.rkhs import gram_operator

# Above this many rows, Newton's method comes back to report every few steps.
_LONG_FIT = 8192
_STALLED = (
    "More steps would not help: use dtype=None or 'float64', lower the kernel's "
    "amplitude, or check the kernel with jaxrk_plus.kern.check_kernel."
)


class KernelLogisticRegression(KernelClassifier):
    """A kernel classifier that tunes itself by the gradient of its held-out loss.

    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> model = KernelLogisticRegression().fit(X[::2], y[::2])
    >>> model.score(X[1::2], y[1::2]) > 0.9
    True

    Args:
        kernel: `GaussianKernel()` by default. A kernel with no length scale works on
            standardised columns; one with a length scale sees the raw columns.
        tune: `"auto"` tunes what you left unsaid, the amplitude included, and keeps
            what you set. `True` also tunes what you set. `False` tunes nothing.
        ard: Whether to tune one length scale for each column.
        per_class: Whether to tune one kernel for each class.
        hyperprior: `"auto"`; `None` for the bare criterion; or a JAX function from the
            kernel to minus its log prior.
        cv: A number of random stratified folds, or any scikit-learn splitter.
        tune_rows: The most rows to tune on. The final fit uses all of them.
        class_weight: `"balanced"`, or a dict from labels to weights.
        bias_variance: The prior variance of each class's bias.
        dtype: `"float32"` or `"float64"`. By default each step takes the cheaper one
            that is accurate enough.
        tol: The final fit stops when a step moves no score u by more than
            `tol`·(1 + |u|). By default 1e-3 in float32 and 1e-7 in float64.
        max_iter: The most Newton steps in the final fit.
        random_state: The seed of the folds, and of the rows that are tuned on.
        verbose: Whether to show progress; by default, for long fits on a terminal.

    Attributes:
        classes_: The labels, sorted.
        kernel_: The kernel used, on the raw columns; a tuple if each class has one.
        cv_loss_: The held-out log loss of that kernel on the rows it was tuned on, or
            NaN if nothing was tuned.
        history_: Lists of the `loss`, `rows` and `kernel` of each tuning step.
        converged_: Whether the final fit converged. If not, `fit` warns.
        n_iter_: The Newton steps of the final fit.
    """

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        tune: bool | str = "auto",
        ard: bool = False,
        per_class: bool = False,
        hyperprior: str | Callable | None = "auto",
        cv: Any = 5,
        tune_rows: int | None = None,
        class_weight: str | dict | None = None,
        bias_variance: float = 16.0,
        dtype: str | None = None,
        tol: float | None = None,
        max_iter: int = 100,
        random_state: Any = 0,
        verbose: bool | str = "auto",
    ) -> None:
        self.kernel = kernel
        self.tune = tune
        self.ard = ard
        self.per_class = per_class
        self.hyperprior = hyperprior
        self.cv = cv
        self.tune_rows = tune_rows
        self.class_weight = class_weight
        self.bias_variance = bias_variance
        self.dtype = dtype
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.verbose = verbose

    def _expectations(self, sample: Sample) -> Expectations:
        return Expectations(unit=1.0, start=30.0, tie=0.5)

    def _criterion(self, sample: Sample, dtype: Any) -> Criterion:
        double, rows = dtype == np.float64, len(sample)
        if double and rows <= SMALL_ROWS:
            tol, solver = 1e-7, "cg"
        elif double:
            tol, solver = 1e-3, "pcg"
        else:
            tol, solver = 1e-2, "cg" if rows <= FIRST_ROWS else "pcg"
        variance = np.array(self.bias_variance, dtype)
        return _HeldOutLoss(variance, np.array(tol, dtype), solver)

    def _refinement(self, sample: Sample) -> Callable[[Candidate], Candidate] | None:
        by_column = super()._refinement(sample)
        if not self.per_class:
            return by_column
        return lambda c: (by_column(c) if by_column else c).per_class(
            len(self.classes_)
        )

    def _compile(self, job: Job) -> None:
        if len(job.sample) <= _LONG_FIT:
            dtype = self._fine_enough(job.precisions)[0]
            with jax.enable_x64(dtype == np.float64):
                inputs = self._inputs(job.kernel, job.sample, dtype)
                program: Any = _newton
                program.lower(*inputs, None, np.array(0), "auto").compile()

    def _solve(self, job: Job) -> tuple[Any, Any]:
        for dtype in self._fine_enough(job.precisions):
            with jax.enable_x64(dtype == np.float64):
                model = self._run(
                    job.report, *self._inputs(job.kernel, job.sample, dtype)
                )
            if model.converged:
                break
        # A fit averages rounding errors away, but a prediction does not.
        return model, job.precisions[-1] if model.noise > 1e-3 else dtype

    def _outcome(self, model: Any, search: Any) -> tuple[int, str | None]:
        remedy = _STALLED if model.stalled else "Raise max_iter."
        return int(model.steps), None if model.converged else remedy

    def _failure(self) -> str:
        return f"The model cannot be fitted with this kernel. {_STALLED}"

    def _fine_enough(self, precisions: list) -> list:
        return precisions if self.tol is None or self.tol >= 1e-4 else precisions[-1:]

    def _inputs(self, kernel: Any, sample: Sample, dtype: Any) -> tuple:
        sample = sample.padded(dtype)
        tol = np.array(self.tol or default_tol(dtype), dtype)
        options = {"bias_variance": np.array(self.bias_variance, dtype), "tol": tol}
        return in_dtype(kernel, dtype), sample, options

    def _run(
        self, report: Callable, kernel: Any, sample: Sample, options: dict
    ) -> klr.LogisticModel:
        long = len(sample) > _LONG_FIT
        gram = _gram_operator(sample.features(kernel)) if long else "auto"
        start, steps = None, 0
        while True:
            allowed = np.array(min(self.max_iter - steps, 3 if long else self.max_iter))
            model = jax.device_get(
                _newton(kernel, sample, options, start, allowed, gram)
            )
            start, steps = model.coef, steps + int(model.steps)
            report(f"fitting, objective {model.objective:.6g}")
            if model.converged or model.stalled or steps >= self.max_iter:
                return eqx.tree_at(lambda m: m.steps, model, steps)


_gram_operator = eqx.filter_jit(gram_operator)


@eqx.filter_jit
def _newton(
    kernel: Any, sample: Sample, options: dict, start: Any, steps: Any, gram: Any
) -> klr.LogisticModel:
    return klr.fit(
        sample.features(kernel),
        sample.targets,
        sample_weight=sample.weights,
        max_iter=steps,
        gram=gram,
        start=start,
        **options,
    )


class _HeldOutLoss(Criterion):
    bias_variance: np.ndarray
    tol: np.ndarray
    solver: Any = eqx.field(static=True)

    def __call__(
        self, features: Any, settings: dict, sample: Sample, start: Array
    ) -> tuple[Array, Array]:
        assert sample.folds is not None
        loss, _, model = klr.cross_validate(
            features,
            sample.targets,
            sample.folds,
            sample_weight=sample.weights,
            bias_variance=self.bias_variance,
            tol=self.tol,
            solver=self.solver,
            start=start,
        )
        return loss, model.coef

    def stopping(self, sample: Sample) -> dict[str, Any]:
        return {"tol": 1e-4 if self.tol.dtype == np.float64 else 1e-3, "max_iter": 100}
