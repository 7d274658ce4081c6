"""Folds that no group, and no set of identical rows, straddles."""

from numbers import Integral
from typing import Any

import numpy as np
from jaxtyping import Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sklearn.model_selection import check_cv

from jaxrk_plus.estimators.sample import Sample, by_class
from jaxrk_plus.models import Folds


def make_folds(
    cv: Any, sample: Sample, place: Int[np.ndarray, " rows"], y: Any, groups: Any
) -> Folds:
    """Return folds over the merged rows of `sample`.

    Args:
        cv: A number of random, stratified folds; a splitter; or (train, test) pairs.
        sample: The merged rows, already shuffled.
        place: Where each of the caller's rows went in `sample`, or -1.
        y: The caller's targets, for a splitter.
        groups: The group of each of the caller's rows, or `None`.
    """
    used = np.flatnonzero(place >= 0)
    unit = np.arange(len(sample))
    if groups is not None:
        unit = _linked(place[used], _group_numbers(groups, len(place))[used])

    if isinstance(cv, Integral):
        totals = np.zeros((unit.max() + 1, sample.targets.shape[1]))
        np.add.at(totals, unit, sample.targets)
        fold = np.argsort(by_class(totals)) % int(cv)
        test = fold[unit] == np.arange(int(cv))[:, None]
        return Folds(~test, test)

    rows = np.empty((len(place), 1))
    given = Folds.from_splits(check_cv(cv).split(rows, y, groups), len(place))
    # Each unit goes wherever the splitter put its first row.
    leader = used[np.unique(unit[place[used]], return_index=True)[1]][unit]
    folds = Folds(given.train[:, leader], given.test[:, leader])
    if not np.any(folds.test[folds.train.any(1)]):
        raise ValueError(
            "cv leaves no rows to hold out once copies and groups are kept together. "
            "Pass a number of folds instead."
        )
    return folds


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
    unit = connected_components(links, directed=False)[1][:count]
    if unit.max() == 0 and count > 1:
        raise ValueError(
            "groups, with the identical rows that link them, leave only one group, so "
            "nothing can be held out. Give finer groups, or set tune=False."
        )
    return unit
