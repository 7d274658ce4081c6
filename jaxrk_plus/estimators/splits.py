"""Choosing what to hold out, so that the criterion neither leaks nor misleads."""

from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
from jaxtyping import Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sklearn.model_selection import check_cv

from jaxrk_plus.estimators.sample import Repeats, Rows, Sample, at_marks, by_class
from jaxrk_plus.models import Folds

_MOST_DRAWS = 8192


def with_folds(
    sample: Sample, rows: Rows, cv: Any, y: Any, groups: Any, rng: np.random.Generator
) -> Sample:
    """Return the sample to tune on, with folds that no group straddles.

    Equal rows stay together too, unless they are observations of discrete inputs.

    Args:
        sample: The merged rows, already shuffled.
        rows: The caller's rows.
        cv: A number of random, stratified folds; a splitter; or (train, test) pairs.
        y: The caller's targets, for a splitter.
        groups: The group of each of the caller's rows, or `None`.
        rng: The source of random choices.
    """
    unit = np.arange(len(sample))
    if groups is not None:
        numbers = _group_numbers(groups, len(y))[rows.origin]
        unit = _linked(rows.place, numbers)

    chained = len(rows.place) > len(sample) and np.bincount(unit).max() > 0.8 * len(
        unit
    )
    separate = _draws if sample.repeats is None else _replicates
    if (apart := separate(sample, rows, chained, rng)) is not None:
        leader, weights = apart
        sample = replace(
            sample.take(rows.place[leader], weights), targets=rows.targets[leader]
        )
        if sample.repeats is not None:
            sample = replace(
                sample, repeats=Repeats(0 * weights, np.ones_like(weights))
            )
        unit = np.arange(len(leader))
        if groups is not None:
            unit = _linked(unit, numbers[leader])
    else:
        leader = _one_of_each(unit[rows.place], rows.weights, rng)[unit]

    if isinstance(cv, Integral):
        folds = _dealt(sample, unit, int(cv))
    else:
        # Each row goes wherever the splitter put its leader.
        splits = check_cv(cv).split(np.empty((len(y), 1)), y, groups)
        given, at = Folds.from_splits(splits, len(y)), rows.origin[leader]
        folds = Folds(given.train[:, at], given.test[:, at])
    if len(sample) > 1 and not np.any(folds.test[folds.train.any(1)]):
        raise ValueError(
            "cv and groups leave nothing to hold out, as when there is only one group. "
            "Give finer groups or a number of folds, or set tune=False."
        )
    return replace(sample, folds=folds)


def _draws(
    sample: Sample, rows: Rows, chained: bool, rng: np.random.Generator
) -> tuple[Int[np.ndarray, " m"], np.ndarray] | None:
    """Return a row for each unit of weight, if equal inputs are separate observations.

    New rows will then repeat these, and holding out all of one value would tune for
    categories never seen. Copies cannot disagree about the class, make up a small
    table with high counts, or have `chained` most groups together.
    """
    order, total = np.lexsort([*rows.targets.T, rows.place]), rows.weights.sum()
    differs = np.any(~np.isclose(rows.targets, sample.targets[rows.place]), 1)
    small_table = len(sample) <= 32 and sample.weights.mean() >= 10
    if not (rows.weights[differs].sum() > 0.1 * total or small_table or chained):
        return None
    count = max(min(round(total), _MOST_DRAWS), len(sample))
    marks = (np.arange(count) + rng.uniform(0.1, 0.9, count)) * total / count
    drawn = rng.permutation(at_marks(order, rows.weights, marks))
    return drawn, np.full(count, min(total / count, 1.0))


def _replicates(
    sample: Sample, rows: Rows, chained: bool, rng: np.random.Generator
) -> tuple[Int[np.ndarray, " m"], np.ndarray] | None:
    """Like `_draws` for real targets, whose weights are not counts: distinct rows."""
    assert sample.repeats is not None
    observations = sample.repeats.observations
    if observations[observations > 1].sum() <= 0.1 * observations.sum() and not chained:
        return None
    _, first, inverse = np.unique(
        np.column_stack([rows.place, rows.targets]), True, True, axis=0
    )
    order = rng.permutation(len(first))
    return first[order], np.bincount(inverse, rows.weights)[order]


def _one_of_each(
    unit: np.ndarray, weights: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Pick one row of each unit, in proportion to its weight."""
    order, totals = np.argsort(unit, kind="stable"), np.bincount(unit, weights)
    marks = np.arange(len(totals)) + rng.uniform(0.01, 0.99, len(totals))
    return at_marks(order, weights / totals[unit], marks)


def _dealt(sample: Sample, unit: np.ndarray, count: int) -> Folds:
    """Deal the units into folds, class by class."""
    totals = np.zeros((unit.max() + 1, sample.targets.shape[1]))
    np.add.at(totals, unit, sample.targets)
    test = np.argsort(by_class(totals))[unit] % count == np.arange(count)[:, None]
    return Folds(~test, test)


def _group_numbers(groups: Any, count: int) -> np.ndarray:
    labels = np.asarray(groups)
    if labels.shape != (count,):
        raise ValueError(f"groups must have shape ({count},), but got {labels.shape}.")
    return np.unique(labels.astype(str), return_inverse=True)[1]


def _linked(rows: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Number the sets of rows that groups join, in the order of their first rows."""
    count = rows.max() + 1
    size = count + groups.max() + 1
    links = coo_array((np.ones(len(rows)), (rows, count + groups)), (size, size))
    return connected_components(links, directed=False)[1][:count]
