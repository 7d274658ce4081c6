"""The errors of every number of centres and every penalty, from one set of sums."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxrk_plus._arrays import as_finite
from jaxrk_plus.models.folds import Folds, as_folds
from jaxrk_plus.models.nystrom.centers import as_centers, choose_centers
from jaxrk_plus.models.nystrom.equations import (
    Rows,
    basis_of,
    leading,
)
from jaxrk_plus.models.nystrom.measure import Measurer
from jaxrk_plus.models.nystrom.model import (
    read_rows,
    solved,
    target_shift,
)
from jaxrk_plus.models.nystrom.scoring import Plateau, scorer
from jaxrk_plus.rkhs import Vec


class Path(NamedTuple):
    """The result of `path`. Plot `validation` as a map over `sizes` and `ridges`.

    Attributes:
        sizes: The numbers of centres.
        ridges: The penalties.
        validation: The held-out error of each pair; NaN where none was computed.
        training: The same on the fitted rows, if that was asked for.
        best: The place of the lowest held-out error. Ties go to the earlier penalty,
            then to fewer centres.
        model: The model there.
        held_out: Its predictions for the held-out rows before any refit; otherwise NaN.
        seconds: The time for the `kernel` sums, the `fit`, the `evaluation` and the
            `refit`, and the `total`. A first call's times include compiling.
    """

    sizes: Int[np.ndarray, " s"]
    ridges: Float[np.ndarray, " r"]
    validation: Float[np.ndarray, "r s"]
    training: Float[np.ndarray, "r s"] | None
    best: tuple[int, int]
    model: Any
    held_out: Float[np.ndarray, "n *c"] | Any
    seconds: dict[str, float]

    @property
    def ridge(self) -> float:
        """The best penalty."""
        return float(self.ridges[self.best[0]])

    @property
    def size(self) -> int:
        """The best number of centres."""
        return int(self.sizes[self.best[1]])

    @property
    def error(self) -> float:
        """The lowest held-out error."""
        return float(self.validation[self.best])


def path(
    features: Vec,
    y: ArrayLike,
    *,
    sizes: ArrayLike,
    ridges: ArrayLike | None = None,
    held_out: float | Folds | ArrayLike = 0.2,
    centers: str | Vec | ArrayLike = "uniform",
    sample_weight: ArrayLike | None = None,
    intercept: bool = False,
    error: str | Callable = "rmse",
    coding: str | Callable | None = None,
    stopping: str | Callable | None = None,
    training_error: bool = False,
    refit: bool = True,
    shuffle: bool = True,
    key: PRNGKeyArray | None = None,
) -> Path:
    """Choose the number of centres and the penalty by held-out error.

    The models on fewer centres use the leading ones, so one factorisation for each
    penalty serves all sizes. This runs on the host, and cannot be called under `jit`.

    Args:
        features: As for `fit`.
        y: As for `fit`.
        sizes: One number of centres, or several in ascending order.
        ridges: One λ or several; by default 1, 0.1, …, 1e-10.
        held_out: The share of the rows to hold out, or a mask of them. With a `Folds`,
            each fold is fitted in turn, and errors are averaged.
        centers: A method of `choose_centers`; or the centres, as a vector or points.
        sample_weight: As for `fit`.
        intercept: As for `fit`.
        error: `"rmse"`, `"misclassification"`, or a function like scikit-learn's
            metrics: `error(y, predicted, sample_weight=...)`, on NumPy arrays.
        coding: What turns scores into predictions before they are measured: `"sign"`
            for ±1, `"binary"` for 0 and 1, or a function. Misclassification infers it.
        stopping: A `Plateau`, its kind, or any function of one penalty's errors so far
            that says whether to stop. Centres are then taken up in rounds that double
            their number, and no round starts once every penalty has stopped.
        training_error: Whether to measure the fitted rows too.
        refit: Whether the model returned is fitted on all rows. If not, it is the one
            that was measured, for the first fold.
        shuffle: If false, the last rows are held out and the first are the centres.
        key: The source of the shuffle and the centres.
    """
    started = time.perf_counter()
    rows = read_rows(features, y, sample_weight)
    counts, penalties = _grid(sizes, ridges)
    if (
        key is None
        and shuffle
        and (isinstance(centers, str) or isinstance(held_out, float))
    ):
        raise ValueError(
            "path needs a key, such as key=jax.random.key(0), or shuffle=False."
        )
    keys = jax.random.split(jax.random.key(0) if key is None else key)
    folds = _folds(held_out, np.asarray(rows.weights), keys[0] if shuffle else None)
    pool = _pool(rows, folds, centers, int(counts[-1]), keys[1], shuffle)
    rule = Plateau(stopping) if isinstance(stopping, str) else stopping  # type: ignore[arg-type]
    flat, shift = np.ndim(y) == 1, np.asarray(target_shift(rows, intercept))
    work = Measurer(rows, shift, folds, scorer(error, coding, np.asarray(rows.y), flat))

    errors, solutions = np.full((2, len(penalties), len(counts)), np.nan), {}
    going, done = np.arange(len(penalties)), 0
    while len(going) and done < len(counts):
        end = len(counts) if rule is None else _round_end(counts, done, rule)
        with work.timing("kernel"):
            basis = basis_of(
                pool[: counts[end - 1]].compact(), len(features), bool(intercept)
            )
        errors[:, going, done:end], found = work.errors(
            basis, penalties[going], counts[done:end], bool(training_error)
        )
        for i, j in np.ndindex(found.shape[:2]):
            solutions[int(going[i]), int(done + j)] = basis.centers, found[i, j]
        going = np.array(
            [i for i in going if not _stops(rule, errors[:, i], done, end)], int
        )
        done = end
    if np.isnan(errors[0]).all():
        raise np.linalg.LinAlgError(
            "No point of the path could be solved and measured. Check the kernel with "
            "jaxrk_plus.kern.check_kernel, or raise the penalties."
        )

    i, j = map(int, np.unravel_index(np.nanargmin(errors[0]), errors[0].shape))
    with work.timing("evaluation"):
        predictions = work.held_out(*solutions[i, j]).reshape(np.shape(y))
    with work.timing("refit"):
        final, others = work.equations[0], ~folds.train[0] & (
            np.asarray(rows.weights) > 0
        )
        if refit:
            final = final.plus(work.equations_of(basis, others))
        ridge = np.array(penalties[i], features.dtype)
        model = jax.block_until_ready(
            solved(*leading(basis, final, int(counts[j])), shift, ridge, flat)
        )
    seconds = {**work.seconds, "total": time.perf_counter() - started}
    training = errors[1] if training_error else None
    return Path(
        counts, penalties, errors[0], training, (i, j), model, predictions, seconds
    )


def _grid(sizes: ArrayLike, ridges: ArrayLike | None) -> tuple[np.ndarray, np.ndarray]:
    counts = np.atleast_1d(sizes)
    whole = counts.ndim == 1 and len(counts) and np.all(counts == np.round(counts))
    if not whole or np.any(np.diff(counts, prepend=0) <= 0):
        raise ValueError(
            f"sizes must be positive integers in ascending order, not {sizes}."
        )
    given = 10.0 ** -np.arange(11) if ridges is None else as_finite(ridges, "ridges")
    penalties = np.atleast_1d(np.asarray(given, float))
    if penalties.ndim != 1 or len(penalties) == 0 or np.any(penalties < 0):
        raise ValueError(f"ridges must be numbers that are not negative, not {ridges}.")
    return counts.astype(int), penalties


def _folds(held_out: Any, weights: np.ndarray, key: PRNGKeyArray | None) -> Folds:
    """Return the folds with weight on both sides, less the rows that have none."""
    n = len(weights)
    if isinstance(held_out, float):
        held_out = np.arange(n) >= int(n * (1 - held_out) + 1e-9)
        if key is not None:
            held_out = np.random.default_rng(
                np.asarray(jax.random.key_data(key))
            ).permutation(held_out)
    if not isinstance(held_out, Folds):
        mask = np.asarray(held_out)
        if mask.dtype != bool or mask.ndim != 1:
            raise ValueError(
                "held_out must be a share, a boolean for each row, or a Folds."
            )
        held_out = Folds(~mask[None], mask[None])
    folds = as_folds(held_out, n, None)
    train, test = (
        np.asarray(mask) & (weights > 0) for mask in (folds.train, folds.test)
    )
    if not (usable := train.any(1) & test.any(1)).any():
        raise ValueError("held_out must leave rows both to fit and to measure.")
    return Folds(train[usable], test[usable])


def _pool(
    rows: Rows, folds: Folds, centers: Any, count: int, key: Array, shuffle: bool
) -> Vec:
    """Return at least `count` centres. Drawn ones come from rows that are fitted."""
    if not isinstance(centers, str):
        pool = as_centers(rows.features, centers, None, None)
        if len(pool) < count:
            raise ValueError(
                f"sizes go up to {count}, but centers has only {len(pool)}."
            )
        return pool
    fitted = np.asarray(folds.train).any(0)
    if count > fitted.sum():
        raise ValueError(
            f"sizes go up to {count}, but only {fitted.sum()} rows are fitted."
        )
    if centers == "uniform" and not shuffle:
        return rows.features[np.flatnonzero(fitted)[:count]]
    method: Any = centers
    weights = fitted * rows.weights
    return choose_centers(key, rows.features, count, method, sample_weight=weights)


def _round_end(sizes: np.ndarray, done: int, rule: Callable) -> int:
    if done == 0:
        return min(getattr(rule, "window", 1), len(sizes))
    return max(done + 1, int(np.searchsorted(sizes, 2 * sizes[done - 1], "right")))


def _stops(rule: Callable | None, errors: np.ndarray, start: int, end: int) -> bool:
    """Whether `rule` stops one penalty in this round. If so, drop its later errors."""
    for seen in range(start + 1, end + 1):
        if rule is not None and rule(errors[0, :seen].copy()):
            errors[:, seen:] = np.nan
            return True
    return False
