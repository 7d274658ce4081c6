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

    if _coincide(sample, rows, unit):
        drawn = _draw(rows, len(sample), rng)
        weight = min(rows.weights.sum() / len(drawn), 1.0)
        sample = sample.take(rows.place[drawn], np.full(len(drawn), weight))
        sample, leader = replace(sample, targets=rows.targets[drawn]), drawn
        if sample.repeats is not None:
            sample = replace(
                sample, repeats=Repeats(0 * sample.weights, 1 + 0 * sample.weights)
            )
        unit = np.arange(len(drawn))
        if groups is not None:
            unit = _linked(unit, numbers[drawn])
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


def _coincide(sample: Sample, rows: Rows, unit: np.ndarray) -> bool:
    """Whether equal rows are separate observations of discrete inputs, not copies.

    New rows will then repeat these, and holding out all of one value would tune for
    categories never seen. Copies cannot disagree about the target, make up a small
    table with high counts, or chain most groups together.
    """
    differs = np.any(~np.isclose(rows.targets, sample.targets[rows.place]), 1)
    disagree = rows.weights[differs].sum() > 0.1 * rows.weights.sum()
    small_table = len(sample) <= 32 and sample.weights.mean() >= 10
    chained = len(rows.place) > len(sample) and np.bincount(unit).max() > 0.8 * len(
        unit
    )
    return bool(disagree or small_table or chained)


def _draw(rows: Rows, least: int, rng: np.random.Generator) -> Int[np.ndarray, " m"]:
    """Pick a row for each unit of weight, evenly, whatever order they came in."""
    order, total = np.lexsort([*rows.targets.T, rows.place]), rows.weights.sum()
    count = max(min(round(total), _MOST_DRAWS), least)
    marks = (np.arange(count) + rng.uniform(0.1, 0.9, count)) * total / count
    return rng.permutation(at_marks(order, rows.weights, marks))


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
