"""What all estimators share: from the user's rows to a tuned kernel, and back."""

import abc
import copy
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, is_regressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxrk_plus._arrays import as_weights, in_dtype
from jaxrk_plus.estimators.candidate import Candidate
from jaxrk_plus.estimators.criterion import Criterion, Expectations
from jaxrk_plus.estimators.gaps import (
    columns_for,
    fill_gaps,
    safe_transform,
    with_constant,
)
from jaxrk_plus.estimators.hyperprior import shares_of_terms
from jaxrk_plus.estimators.inputs import Inputs, is_better_dense, read_inputs
from jaxrk_plus.estimators.layout import Bags, Layout, Nested
from jaxrk_plus.estimators.predictor import Predictor, Query
from jaxrk_plus.estimators.programs import make_room_for_programs
from jaxrk_plus.estimators.progress import progress
from jaxrk_plus.estimators.sample import Rows, Sample, merge_rows, repeats_of
from jaxrk_plus.estimators.search import Search, Stage, stages
from jaxrk_plus.estimators.settings import check_settings
from jaxrk_plus.estimators.splits import with_folds
from jaxrk_plus.estimators.tables import filled, rescaled
from jaxrk_plus.kern import (
    DotProductKernel,
    GaussianKernel,
    Kernel,
    LinearKernel,
    NestedKernel,
)
from jaxrk_plus.kern.base import check_domain, float32_error, part_columns
from jaxrk_plus.rkhs import Expansion
from jaxrk_plus.rkhs.bags import nested_levels
from jaxrk_plus.rkhs.space import same_kernel

# Up to this many rows, float64 costs next to nothing.
SMALL_ROWS = 512
# Tuning on bags costs the square of their points, so it uses about this many.
_MOST_BAG_POINTS = 4096


class Job(NamedTuple):
    """A final fit.

    Attributes:
        kernel: The kernel, for the columns of `sample`.
        settings: The model's own tuned numbers.
        sample: All the rows.
        tuning: The rows with their folds, where folds were made.
        rows: The caller's rows.
        precisions: The precisions to try, cheapest first.
        scaled: Takes points as the user holds them to the columns of `sample`.
        seed: For random choices.
        report: Called with a line of text after each step.
    """

    kernel: Any
    settings: dict[str, Any]
    sample: Sample
    tuning: Sample
    rows: Rows
    precisions: list
    scaled: Callable[[np.ndarray], np.ndarray]
    seed: int
    report: Callable[[str], None]


class KernelEstimator(BaseEstimator, abc.ABC):
    """Validates, scales and merges the rows, tunes a kernel, and fits a model with it.

    A subclass supplies the targets, the criterion and the final fit.
    """

    _y_checks: ClassVar[dict[str, bool]] = {}
    _has_bias: ClassVar[bool] = True  # Or centred targets, which do as well.
    _on_bags = False

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None
    ) -> Self:
        """Tune what is to be tuned, then fit on all rows.

        If this raises, the estimator stays as it was.

        Args:
            X: Rows of numbers, as an array, list, data frame or sparse matrix; a list
                of dense tables, each of which is one input, a bag of points; an RKHS
                vector; or, with `kernel="precomputed"`, the kernel matrix.
            y: The target of each row.
            sample_weight: A weight of k equals k copies of the row.
            groups: A label for each row. Rows of one group never straddle a fold.
        """
        check_settings(self.get_params(deep=False))
        make_room_for_programs()
        draft = copy.copy(self)
        with progress(type(self).__name__, self.verbose) as report:
            draft._fit(X, y, sample_weight, groups, report)
        if draft._remedy:
            message = (
                f"The fit did not converge in {draft.n_iter_} steps. {draft._remedy}"
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        self.__dict__ = draft.__dict__
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.input_tags.pairwise = True, self._precomputed
        return tags

    @property
    def _precomputed(self) -> bool:
        return isinstance(self.kernel, str)

    @abc.abstractmethod
    def _targets(self, y: Any, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Learn how to encode `y`, and return it `_encoded`."""

    @abc.abstractmethod
    def _encoded(self, y: Any, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows' targets as an (n, c) array, and their final weights."""

    @abc.abstractmethod
    def _expectations(self, sample: Sample) -> Expectations:
        """Say what kernel the model expects, or raise if it cannot take `sample`."""

    @abc.abstractmethod
    def _criterion(self, sample: Sample, dtype: Any) -> Criterion:
        """Return the loss to tune by on `sample`."""

    @abc.abstractmethod
    def _loss_by_chance(self, sample: Sample) -> float:
        """Return a criterion just below that of a model that ignores the inputs."""

    @abc.abstractmethod
    def _solve(self, job: Job) -> tuple[Any, Any]:
        """Fit the model in the first of the job's precisions that is enough.

        Returns:
            The model, and the precision it needs for predicting.
        """

    def _compile(self, job: Job) -> None:
        """Compile what `_solve` will need for a kernel of this structure."""

    def _outcome(self, model: Any, search: Search) -> tuple[int, str | None]:
        """Return the steps that the fit took, and a remedy if it did not converge."""
        return int(model.steps), None if model.converged else "Raise max_iter."

    def _failure(self) -> str:
        """Say what to do when the model cannot be solved at all."""
        return (
            "The model cannot be fitted with this kernel. Use dtype=None, or check the "
            "kernel with jaxrk_plus.kern.check_kernel."
        )

    def _settings(self, sample: Sample) -> dict[str, tuple[float, bool]]:
        """Return the model's own tunable numbers, and whether the user gave each."""
        return {}

    def _solvable(self, sample: Sample) -> Sample:
        """Return the merged rows in the form that the model takes."""
        return sample

    def _keeps_sparse(self, points: Any) -> bool:
        return not is_better_dense(points)

    def _needs_folds(self) -> bool:
        return bool(self.tune)

    def _kept(self, model: Any) -> Expansion:
        """Return the part of the model that predictions need."""
        return Expansion(model.features, model.coef, model.bias)

    def _refinement(self, sample: Sample) -> Callable[[Candidate], Candidate] | None:
        """Return how the last stage of tuning adds parameters, if it does."""
        width = sample.points.shape[1]
        return (lambda c: c.per_column(width)) if self.ard else None

    def _stages(
        self, candidate: Candidate, sample: Sample, refine: Callable | None
    ) -> list[Stage]:
        return stages(candidate, len(sample), refine, self._most_tuned(sample))

    def _most_tuned(self, sample: Sample) -> int | None:
        """The most rows to tune on, if the user or the size of the bags limits them."""
        if self.tune_rows or not self._on_bags:
            return self.tune_rows
        return max(128, min(1024, len(sample) * _MOST_BAG_POINTS // len(sample.points)))

    def _precisions(self, rounding: float, rows: int) -> list[Any]:
        """List the precisions to try for a step on `rows` rows, cheapest first.

        Args:
            rounding: How far float32 would move a point, in length scales.
            rows: The number of rows.
        """
        if self.dtype is None:
            double = rows <= SMALL_ROWS or rounding > 1e-5
            return [np.float64] if double else [np.float32, np.float64]
        if np.dtype(self.dtype) == np.float32 and rounding > 1e-3:
            raise ValueError(
                "dtype='float32' lacks the precision to tell the rows of X apart at "
                "the kernel's length scale. Use dtype=None."
            )
        return [np.dtype(self.dtype).type]

    def _fit(
        self, X: Any, y: Any, sample_weight: Any, groups: Any, report: Callable
    ) -> None:
        inputs = read_inputs(self, X, reset=True)
        y = self._checked_y(y, inputs.length)
        self._given, layout = self._kernel_for(inputs)
        points = inputs.points
        if issparse(points) and not self._keeps_sparse(points):
            points = points.toarray()
        weights = np.asarray(as_weights(sample_weight, len(y), "sample_weight"), float)

        seed = self.random_state
        rng = np.random.default_rng(
            seed.randint(2**31) if hasattr(seed, "randint") else seed
        )
        sample, rows = merge_rows(points, layout, *self._targets(y, weights), rng)
        if is_regressor(self):
            sample = replace(sample, repeats=repeats_of(sample, rows))
        expectations = self._expectations(sample)
        raw_columns = columns_for(self._given, sample)
        shift, scale = safe_transform(self._given, raw_columns)
        shift *= filled(sample.points, 0.5)  # Sparse columns stay so.
        sample = replace(sample, points=rescaled(sample.points, shift, scale))
        columns = raw_columns.after(shift, scale)

        def precisions(kernel: Any, count: int) -> list:
            kernels = kernel if isinstance(kernel, tuple) else (kernel,)
            return self._precisions(
                max(_rounding(k, sample.points) for k in kernels), count
            )

        mode, tuning = self.tune if self.tune == "auto" else bool(self.tune), sample
        if self._needs_folds():
            tuning = with_folds(sample, rows, self.cv, y, groups, rng)
        sample, tuning = self._solvable(sample), self._solvable(tuning)
        search = Search(
            tuning,
            columns,
            raw_columns,
            self.hyperprior,
            expectations,
            self._criterion,
            precisions,
            self._loss_by_chance(tuning),
            report,
        )
        candidate, seed = self._first_candidate(search, mode), int(rng.integers(2**31))

        def job(candidate: Candidate) -> Job:
            kernel, scaled = (
                candidate.on(columns),
                partial(rescaled, shift=shift, scale=scale),
            )
            chosen = precisions(kernel, len(sample))
            return Job(
                kernel,
                candidate.settings,
                sample,
                tuning,
                rows,
                chosen,
                scaled,
                seed,
                report,
            )

        if mode:
            candidate = self._tuned(candidate, search, job)
        model, dtype = self._solve(job(candidate))
        if not np.isfinite(model.coef).all():
            raise ValueError(self._failure())
        self._predictor = Predictor(
            self._kept(model), shift, scale, dtype, issparse(points)
        )
        self.kernel_weights_ = shares_of_terms(candidate.on(columns), sample)
        self.kernel_ = candidate.on(raw_columns)
        self.history_, self.cv_loss_ = search.history, search.loss
        self.n_iter_, self._remedy = self._outcome(model, search)
        self.converged_ = self._remedy is None

    def _checked_y(self, y: Any, n: int) -> np.ndarray:
        checks = {"ensure_min_features": 0, **self._y_checks}
        return validate_data(copy.copy(self), np.empty((n, 0)), y, **checks)[1]

    def _kernel_for(self, inputs: Inputs) -> tuple[Kernel, Layout]:
        """Return the kernel as the user has given it, with the layout that it fits."""
        if inputs.kernel is not None and self.kernel is not None:
            raise ValueError(
                "X is an RKHS vector with its own kernel; set kernel=None."
            )
        kernel, layout = inputs.kernel or self.kernel or GaussianKernel(), inputs.layout
        self._on_bags = isinstance(layout, Bags)
        if self._precomputed:
            if self._on_bags:
                raise ValueError("With kernel='precomputed', X must be one matrix.")
            return in_dtype(LinearKernel(length_scale=1.0), np.float64), layout
        if self._on_bags:
            kernel = kernel if nested_levels(kernel) else NestedKernel(kernel)
            layout = Nested(inner=layout)
        elif inputs.kernel is None and not self._has_bias:
            kernel = with_constant(kernel)
        check_domain(kernel, inputs.points)
        return in_dtype(kernel, np.float64), layout

    def _first_candidate(self, search: Search, mode: bool | str) -> Candidate:
        unit, start, _ = search.expectations
        strength = None if start is None else start * unit
        candidate = fill_gaps(
            self._given, search.sample, search.columns, mode, strength
        )
        settings = self._settings(search.sample)
        return replace(
            candidate,
            settings={
                name: np.array(value, float) for name, (value, _) in settings.items()
            },
            held=tuple(
                n
                for n, (v, given) in settings.items()
                if given and (mode == "auto" or v == 0)
            ),
        )

    def _tuned(
        self, candidate: Candidate, search: Search, job: Callable[[Candidate], Job]
    ) -> Candidate:
        refine = self._refinement(search.sample)
        final = job(refine(candidate) if refine else candidate)
        with ThreadPoolExecutor(1) as background:
            # Compiling is most of a first fit, and tracing leaves the other cores idle.
            compiled = background.submit(self._compile, final)
            best = search.run(candidate, self._stages(candidate, search.sample, refine))
            compiled.result()
        if best is None:
            raise ValueError(self._failure())
        return best

    def _scores(
        self, X: Any, query: Query = Expansion.__call__, *, jointly: bool = False
    ) -> np.ndarray:
        inputs = self._read(X)
        return self._predictor(inputs, query, jointly=jointly)

    def _read(self, X: Any) -> Inputs:
        """Read inputs of the kind that the model was fitted on."""
        check_is_fitted(self)
        inputs = read_inputs(self, X, reset=False)
        if inputs.kernel is not None:
            same_kernel(self._given, inputs.kernel)
        elif self._on_bags != isinstance(inputs.layout, Bags):
            fitted = "a list of bags" if self._on_bags else "a table or a vector"
            raise ValueError(f"The model was fitted on {fitted}, so X must be one too.")
        return inputs


def _rounding(kernel: Kernel, points: Any) -> float:
    """How far float32 would move a point, in length scales."""
    # The distance of two elements or sparse rows is a difference of large products.
    pairs = part_columns(kernel, points.shape[1])
    if issparse(points):
        return 0.0 if all(isinstance(k, DotProductKernel) for k, _ in pairs) else 1e-4
    error = float32_error(kernel, points)
    return max(error, 1e-4) if any(len(seen) == 0 for _, seen in pairs) else error
