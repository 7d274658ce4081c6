"""What all estimators share: from the user's rows to a tuned kernel, and back."""

import abc
import contextlib
import copy
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxrk_plus._arrays import as_weights
from jaxrk_plus.estimators.candidate import Candidate
from jaxrk_plus.estimators.columns import Columns
from jaxrk_plus.estimators.gaps import fill_gaps, safe_transform
from jaxrk_plus.estimators.predictor import Predictor
from jaxrk_plus.estimators.progress import progress
from jaxrk_plus.estimators.sample import Sample, in_dtype, merge_rows
from jaxrk_plus.estimators.search import Criterion, Found, Search, stages
from jaxrk_plus.estimators.settings import check_settings
from jaxrk_plus.estimators.splits import with_folds
from jaxrk_plus.kern import GaussianKernel
from jaxrk_plus.kern.base import parts
from jaxrk_plus.kern.points import rounding_in_float32
from jaxrk_plus.rkhs import FiniteVec
from jaxrk_plus.rkhs.products import same_space

# Up to this many rows, float64 costs next to nothing.
SMALL_ROWS = 512


class KernelEstimator(BaseEstimator, abc.ABC):
    """Validates, scales and merges the rows, tunes a kernel, and fits a model with it.

    A subclass supplies the targets, the criterion and the final fit.
    """

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None
    ) -> Self:
        """Tune what is to be tuned, then fit on all rows.

        If this raises, the estimator stays as it was.

        Args:
            X: Rows of numbers, as an array, list or data frame; or an RKHS vector.
            y: The target of each row.
            sample_weight: A weight of k equals k copies of the row.
            groups: A label for each row. Rows of one group never straddle a fold.
        """
        check_settings(self.get_params(deep=False))
        draft = copy.copy(self)
        with progress(type(self).__name__, self.verbose) as report:
            draft._fit(X, y, sample_weight, groups, report)
        self.__dict__ = draft.__dict__
        return self

    @abc.abstractmethod
    def _targets(self, y: Any, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows' targets as an (n, c) array, and their final weights."""

    @abc.abstractmethod
    def _criterion(self, rows: int, dtype: Any) -> Criterion:
        """Return the loss to tune by, as a callable pytree."""

    @abc.abstractmethod
    def _loss_by_chance(self, sample: Sample) -> float:
        """Return the criterion of a model that ignores the inputs."""

    @abc.abstractmethod
    def _solve(
        self, kernel: Any, sample: Sample, precisions: list, report: Callable
    ) -> tuple[Any, Any]:
        """Fit the model in the first of `precisions` that is enough.

        Returns:
            The model, and the precision it needs for predicting.
        """

    @abc.abstractmethod
    def _compile(self, kernel: Any, sample: Sample, precisions: list) -> None:
        """Compile what `_solve` will need for a kernel of this structure."""

    def _refinement(self, sample: Sample) -> Callable[[Candidate], Candidate] | None:
        """Return how the last stage of tuning adds parameters, if it does."""
        width = sample.points.shape[1]
        return (lambda c: c.per_column(width)) if self.ard else None

    def _fit(
        self, X: Any, y: Any, sample_weight: Any, groups: Any, report: Callable
    ) -> None:
        given, reduce = GaussianKernel() if self.kernel is None else self.kernel, ()
        if isinstance(X, FiniteVec):
            if self.kernel is not None:
                raise ValueError(
                    "X is an RKHS vector with its own kernel; set kernel=None."
                )
            given, reduce = X.k, in_dtype(X.reduce, np.float64)
            points = validate_data(self, X.insp_pts, dtype=np.float64)
            y = validate_data(
                copy.copy(self), np.empty((len(X), 0)), y, ensure_min_features=0
            )[1]
        else:
            points, y = validate_data(self, X, y, dtype=np.float64)
        self._given = given = in_dtype(given, np.float64)
        weights = np.asarray(as_weights(sample_weight, len(y), "sample_weight"), float)

        seed = self.random_state
        rng = np.random.default_rng(
            seed.randint(2**31) if hasattr(seed, "randint") else seed
        )
        sample, rows = merge_rows(points, reduce, *self._targets(y, weights), rng)
        raw_columns = Columns.of(sample.points, None if reduce else sample.weights)
        shift, scale = safe_transform(given, raw_columns)
        sample = replace(sample, points=(sample.points - shift) / scale)
        columns = raw_columns.after(shift, scale)
        mode = self.tune if self.tune == "auto" else bool(self.tune)
        tuning = with_folds(sample, rows, self.cv, y, groups, rng) if mode else sample
        candidate = fill_gaps(given, tuning, columns, mode)
        search = Search(tuning, columns, raw_columns, self.hyperprior, report)
        if mode:
            candidate = self._tuned(candidate, search, sample)

        kernel = candidate.on(columns)
        precisions = self._precisions(kernel, sample, len(sample))
        model, dtype = self._solve(kernel, sample, precisions, report)
        if not np.isfinite(model.coef).all():
            raise ValueError(_UNSOLVABLE)
        self._predictor = Predictor(model, shift, scale, dtype)
        self.kernel_ = candidate.on(raw_columns)
        self.history_, self.cv_loss_ = search.history, search.cv_loss
        self.converged_, self.n_iter_ = bool(model.converged), int(model.steps)
        if not self.converged_:
            remedy = _STALLED if model.stalled else "Raise max_iter."
            message = f"The fit did not converge in {self.n_iter_} steps. {remedy}"
            warnings.warn(message, ConvergenceWarning, stacklevel=3)

    def _tuned(self, candidate: Candidate, search: Search, sample: Sample) -> Candidate:
        refine = self._refinement(sample)
        final = (refine(candidate) if refine else candidate).on(search.columns)
        with ThreadPoolExecutor(1) as background:
            # Compiling is most of a first fit, and tracing leaves the other cores idle.
            precisions = self._precisions(final, sample, len(sample))
            compiled = background.submit(self._compile, final, sample, precisions)
            for rows, prepare in stages(
                candidate, len(search.sample), refine, self.tune_rows
            ):
                candidate = self._stage(prepare(candidate), search, rows)
            compiled.result()
        return candidate

    def _stage(self, start: Candidate, search: Search, rows: int) -> Candidate:
        first = not search.history["loss"]
        best = self._descend(start, search, rows)
        # Structure finer than the first kernel looks like none at all, so look closer.
        chance = 0.95 * self._loss_by_chance(search.sample)
        if first and start.can_narrow() and best.cv_loss > chance:
            for factor in (0.25, 0.06):
                closer = self._descend(start.narrowed(factor), search, rows)
                if closer.cv_loss < min(chance, 0.95 * best.cv_loss):
                    best = closer
                    break
        search.cv_loss = best.cv_loss
        return best.candidate

    def _descend(self, start: Candidate, search: Search, rows: int) -> Found:
        found = None
        for dtype in self._precisions(start.on(search.columns), search.sample, rows):
            with contextlib.suppress(FloatingPointError):
                found = search.run(start, rows, self._criterion(rows, dtype), dtype)
                start = found.candidate
                if not found.blocked:
                    break
        if found is None:
            raise ValueError(_UNSOLVABLE)
        return found

    def _precisions(self, kernel: Any, sample: Sample, rows: int) -> list[Any]:
        """List the precisions to try for a step on `rows` rows, cheapest first."""
        rounding = max(
            rounding_in_float32(sample.points, p.resolution()) for p in parts(kernel)
        )
        if self.dtype is None:
            return (
                [np.float64]
                if rows <= SMALL_ROWS or rounding > 1e-5
                else [np.float32, np.float64]
            )
        if np.dtype(self.dtype) == np.float32 and rounding > 1e-3:
            raise ValueError(
                "dtype='float32' lacks the precision to tell the rows of X apart at "
                "the kernel's length scale. Use dtype=None."
            )
        return [np.dtype(self.dtype).type]

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        reduce = ()
        if isinstance(X, FiniteVec):
            same_space(self._given, X.k)
            X, reduce = X.insp_pts, X.reduce
        return self._predictor(
            validate_data(self, X, dtype=np.float64, reset=False), reduce
        )


_STALLED = (
    "More steps would not help: use dtype=None or 'float64', lower the kernel's "
    "amplitude, or check the kernel with jaxrk_plus.kern.check_kernel."
)
_UNSOLVABLE = f"The model cannot be fitted with this kernel. {_STALLED}"
