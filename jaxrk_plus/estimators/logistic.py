"""Kernel logistic regression as an estimator."""

import functools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array
from scipy.sparse import issparse

from jaxrk_plus._arrays import bucket, in_dtype
from jaxrk_plus.estimators.base import SMALL_ROWS, Job
from jaxrk_plus.estimators.candidate import Candidate
from jaxrk_plus.estimators.classifier import KernelClassifier
from jaxrk_plus.estimators.criterion import Criterion, Expectations
from jaxrk_plus.estimators.rank import MOST_STORED, LowRank, at_least_rank, at_rank
from jaxrk_plus.estimators.sample import Sample
from jaxrk_plus.estimators.search import FIRST_ROWS, Search, Stage
from jaxrk_plus.estimators.sharing import (
    FreeMixing,
    NodeVariances,
    Sharing,
    read_hierarchy,
)
from jaxrk_plus.kern import Kernel, ScaledKernel
from jaxrk_plus.linalg import default_tol
from jaxrk_plus.models import Hierarchy, klr
from jaxrk_plus.rkhs import Expansion, gram_operator
from jaxrk_plus.rkhs.linear import affine_form

# Above this many rows, Newton's method comes back to report every few steps.
_LONG_FIT = 8192
_REHEARSAL = 4096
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
            `"precomputed"` takes kernel matrices in place of rows.
        tune: `"auto"` tunes what you left unsaid, the amplitude included, and keeps
            what you set. `True` also tunes what you set. `False` tunes nothing.
        ard: Whether to tune one length scale for each column.
        per_class: Whether to tune one kernel for each class, or for each node or column
            of `mixing`.
        hierarchy: A tree of the classes, so that near ones share what they learn: a
            separator such as `"."`, if the labels are paths; the path of each numbered
            class, or a dict of them; nested dicts; or a `jaxrk_plus.models.Hierarchy`.
        node_variances: Whether to tune a variance for each `"level"` or each `"node"`.
        mixing: A matrix that makes the classes' scores of independent functions, with a
            row for each class; or `"learn"`, which starts from the identity.
        rank: The rank of an approximate kernel, or `None` for the exact one. `"auto"`
            is exact up to 16,384 distinct rows, and beyond chooses a rank.
        keep_diagonal: Whether an approximate kernel keeps the true diagonal.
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
        hierarchy_: The `jaxrk_plus.models.Hierarchy` of `classes_`, or `None`.
        mixing_: The mixing matrix used, or `None`. With a hierarchy its columns are the
            nodes, and its squared entries their variances.
        rank_: The rank used, or `None` if the kernel is exact.
        rank_error_: The mean prior variance of the scores that this rank leaves out.
        kernel_weights_: For a sum of kernels, the share of each in the variance.
        cv_loss_: The held-out log loss of that kernel on the rows it was tuned on, or
            NaN if nothing was tuned.
        history_: Lists of the `loss`, `rows` and `kernel` of each tuning step.
        converged_: Whether the final fit converged. If not, `fit` warns.
        n_iter_: The Newton steps of the final fit.
    """

    mixing_: Any
    rank_: int | None

    def __init__(
        self,
        kernel: Kernel | str | None = None,
        *,
        tune: bool | str = "auto",
        ard: bool = False,
        per_class: bool = False,
        hierarchy: Any = None,
        node_variances: str = "level",
        mixing: Any = None,
        rank: int | str | None = "auto",
        keep_diagonal: bool = False,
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
        self.hierarchy = hierarchy
        self.node_variances = node_variances
        self.mixing = mixing
        self.rank = rank
        self.keep_diagonal = keep_diagonal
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

    def _fit(self, *arguments: Any) -> None:
        super()._fit(*arguments)
        if self._scales_classes():
            variances, self.mixing_ = np.diagonal(self.mixing_) ** 2, None
            self.kernel_ = tuple(_times(v, self.kernel_) for v in variances)

    def _scores(self, X: Any, *args: Any, **options: Any) -> np.ndarray:
        return super()._scores(X, operator.call)

    def _keeps_sparse(self, points: Any) -> bool:
        return affine_form(self._given) is not None or super()._keeps_sparse(points)

    def _is_sparse_linear(self, sample: Sample) -> bool:
        return issparse(sample.points) and affine_form(self._given) is not None

    def _scales_classes(self) -> bool:
        """Whether the classes' kernels differ by a factor, and so share a product."""
        alone = not self.ard and self.hierarchy is None and self.mixing is None
        linear = affine_form(self._given) is not None
        kept = self.tune == "auto" and isinstance(self._given, ScaledKernel)
        free = self.tune and not kept and not callable(self.hyperprior)
        return bool(self.per_class and free and alone and linear)

    def _expectations(self, sample: Sample) -> Expectations:
        self.hierarchy_, self._sharing = self._structure()
        return Expectations(unit=1.0, start=30.0, tie=0.5)

    def _structure(self) -> tuple[Hierarchy | None, Sharing | None]:
        if self.hierarchy is not None:
            if self.mixing is not None:
                raise ValueError(
                    "A hierarchy is a mixing matrix; give only one of them."
                )
            tree = read_hierarchy(self.hierarchy, self.classes_)
            return tree, NodeVariances.of(tree, self.node_variances == "node")
        if self.mixing is not None:
            return None, FreeMixing.of(self.mixing, len(self.classes_))
        if self._scales_classes():
            return None, NodeVariances.of(
                Hierarchy.from_paths(range(len(self.classes_))), True
            )
        return None, None

    def _first_candidate(self, search: Search, mode: bool | str) -> Candidate:
        candidate = super()._first_candidate(search, mode)
        if self._sharing is None:
            return candidate
        return replace(
            candidate, settings={"sharing": self._sharing}, held=("sharing",)
        )

    def _refinement(self, sample: Sample) -> Callable[[Candidate], Candidate] | None:
        by_column, sharing = super()._refinement(sample), self._sharing
        steps = [by_column] if by_column else []
        if self.per_class and not self._scales_classes():
            count = sharing.functions if sharing else len(self.classes_)
            steps.append(lambda candidate: candidate.per_class(count))
        if isinstance(sharing, NodeVariances):
            learned = len(sharing.variances) > 1
        else:
            learned = sharing is not None and (
                isinstance(self.mixing, str) or self.tune != "auto"
            )
        if learned:
            steps.append(lambda candidate: replace(candidate, held=()))
        if not steps:
            return None
        return lambda start: functools.reduce(lambda c, step: step(c), steps, start)

    def _stages(
        self, candidate: Candidate, sample: Sample, refine: Callable | None
    ) -> list[Stage]:
        plan = super()._stages(candidate, sample, refine)
        # At a cost in proportion to the rows, fewer of them do not repay compiling.
        grows = len({stage.rows for stage in plan}) > 1
        return plan[-1:] if grows and self._is_sparse_linear(sample) else plan

    def _given_rank(self, rows: int) -> int | None:
        if isinstance(self.rank, str | None) or self.rank >= rows:
            return None
        return int(self.rank)

    def _precisions(self, rounding: float, rows: int) -> list[Any]:
        # Whitening the pivots would leave float32 few digits.
        usual = super()._precisions(rounding, rows)
        return usual[-1:] if self._given_rank(rows) else usual

    def _criterion(self, sample: Sample, dtype: Any) -> Criterion:
        double, rows = dtype == np.float64, len(sample)
        if double and rows <= SMALL_ROWS:
            tol, solver = 1e-7, "cg"
        elif double:
            tol, solver = 1e-3, "pcg"
        else:
            tol, solver = 1e-2, "cg" if rows <= FIRST_ROWS else "pcg"
        options = {
            "bias_variance": np.array(self.bias_variance, dtype),
            "tol": np.array(tol, dtype),
            "solver": "cg" if self._is_sparse_linear(sample) else solver,
            "rank": self._given_rank(rows),
            "keep_diagonal": bool(self.keep_diagonal),
        }
        return _HeldOutLoss(options, self.hyperprior == "auto")

    def _compile(self, job: Job) -> None:
        if len(job.sample) <= _LONG_FIT and not self._given_rank(len(job.sample)):
            dtype = self._fine_enough(job.precisions)[0]
            with jax.enable_x64(dtype == np.float64):
                program: Any = _newton
                program.lower(
                    self._inputs(job, dtype), None, np.array(0), "auto"
                ).compile()

    def _solve(self, job: Job) -> tuple[Any, Any]:
        finest = job.precisions[-1]
        with jax.enable_x64(finest == np.float64):
            low = self._low_rank(job, finest)
        self.rank_, self.rank_error_ = (low.rank, low.missed) if low else (None, 0.0)
        start = self._rehearsed(job) if len(job.sample) > _LONG_FIT else None
        for dtype in [finest] if low else self._fine_enough(job.precisions):
            with jax.enable_x64(dtype == np.float64):
                inputs = self._inputs(job, dtype)
                model = self._run(job.report, inputs, low, start)
            if model.converged:
                break
        self.mixing_ = None if model.mixing is None else np.array(model.mixing, float)
        # A fit averages rounding errors away, but a prediction does not.
        return model, finest if model.noise > 1e-3 else dtype

    def _rehearsed(self, job: Job) -> np.ndarray:
        """Fit some of the rows, as steps from zero are the dearest on all of them."""
        dtype, sample = job.precisions[0], job.sample
        rows = np.arange(min(_REHEARSAL, len(sample) // 2))
        few = sample.take(rows, sample.weights[rows])
        with jax.enable_x64(dtype == np.float64):
            inputs = self._inputs(job._replace(sample=few), dtype)
            inputs.options["tol"] = np.array(0.1, dtype)
            coef = _newton(inputs, None, np.array(20), "auto").coef
        rest = bucket(len(sample)) - len(coef)
        return np.pad(np.nan_to_num(coef), [(0, rest), (0, 0)])

    def _low_rank(self, job: Job, dtype: Any) -> LowRank | None:
        rank, keep = self._given_rank(len(job.sample)), bool(self.keep_diagonal)
        large = isinstance(self.rank, str) and len(job.sample) > MOST_STORED
        if not (rank or (large and not self._is_sparse_linear(job.sample))):
            return None
        kernel, sample, *_ = self._inputs(job, dtype)
        if rank:
            return at_rank(kernel, sample, rank, keep)
        return at_least_rank(kernel, sample, keep, job.report)

    def _kept(self, model: Any) -> Expansion:
        return model.expansion

    def _outcome(self, model: Any, search: Any) -> tuple[int, str | None]:
        remedy = _STALLED if model.stalled else "Raise max_iter."
        return int(model.steps), None if model.converged else remedy

    def _failure(self) -> str:
        return f"The model cannot be fitted with this kernel. {_STALLED}"

    def _fine_enough(self, precisions: list) -> list:
        return precisions if self.tol is None or self.tol >= 1e-4 else precisions[-1:]

    def _inputs(self, job: Job, dtype: Any) -> "_Inputs":
        tol = np.array(self.tol or default_tol(dtype), dtype)
        options = {
            "bias_variance": np.array(self.bias_variance, dtype),
            "tol": tol,
            # There a product costs less than the preconditioner's share of a step.
            "solver": "cg" if self._is_sparse_linear(job.sample) else "pcg",
        }
        kernel, settings = in_dtype((job.kernel, job.settings), dtype)
        return _Inputs(kernel, job.sample.padded(dtype), settings, options)

    def _run(
        self, report: Callable, inputs: "_Inputs", low: LowRank | None, start: Any
    ) -> "_Fitted":
        long = start is not None
        gram = low.gram if low else _gram_operator(inputs) if long else "auto"
        start, steps = in_dtype(start, inputs.sample.weights.dtype), 0
        while True:
            allowed = np.array(min(self.max_iter - steps, 3 if long else self.max_iter))
            model = jax.device_get(_newton(inputs, start, allowed, gram))
            start, steps = model.coef, steps + int(model.steps)
            report(f"fitting, objective {model.objective:.6g}")
            if model.converged or model.stalled or steps >= self.max_iter:
                return model._replace(steps=steps)


class _Inputs(NamedTuple):
    kernel: Any
    sample: Sample
    settings: dict
    options: dict


class _Fitted(NamedTuple):
    """A `klr.LogisticModel` without its training rows, unless predictions need them."""

    expansion: Expansion
    coef: Any
    mixing: Any
    objective: Any
    converged: Any
    stalled: Any
    steps: Any
    noise: Any


@eqx.filter_jit
def _gram_operator(inputs: _Inputs) -> Any:
    return gram_operator(inputs.sample.features(inputs.kernel))


@eqx.filter_jit
def _newton(inputs: _Inputs, start: Any, steps: Any, gram: Any) -> _Fitted:
    kernel, sample, settings, options = inputs
    model = klr.fit(
        sample.features(kernel),
        sample.targets,
        sample_weight=sample.weights,
        mixing=_mixing(settings),
        max_iter=steps,
        gram=gram,
        start=start,
        **options,
    )
    kept = (getattr(model, name) for name in _Fitted._fields[1:])
    return _Fitted(model.expansion().reduced(), *kept)


def _mixing(settings: dict) -> Array | None:
    return settings["sharing"].matrix() if settings else None


def _times(factor: float, kernel: Kernel) -> Kernel:
    if isinstance(kernel, ScaledKernel):
        return factor * kernel.amplitude * kernel.kernel
    return factor * kernel


class _HeldOutLoss(Criterion):
    options: dict
    guided: bool

    def __call__(
        self, features: Any, settings: dict, sample: Sample, start: Array
    ) -> tuple[Array, Array]:
        assert sample.folds is not None
        loss, _, model = klr.cross_validate(
            features,
            sample.targets,
            sample.folds,
            sample_weight=sample.weights,
            mixing=_mixing(settings),
            start=start,
            **self.options,
        )
        return loss, model.coef

    def penalty(self, settings: dict) -> Any:
        return settings["sharing"].penalty() if settings and self.guided else 0.0

    def stopping(self, sample: Sample) -> dict[str, Any]:
        double = self.options["tol"].dtype == np.float64
        return {"tol": 1e-4 if double else 1e-3, "max_iter": 100}
