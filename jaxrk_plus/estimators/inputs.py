"""Reading `X`, be it a table, a list of bags, a kernel matrix or an RKHS vector."""

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse
from sklearn.utils.validation import validate_data

from jaxrk_plus.estimators.layout import (
    Bags,
    Flat,
    Layout,
    Points,
    Precomputed,
    kernel_of,
    take_apart,
)
from jaxrk_plus.estimators.tables import as_dense
from jaxrk_plus.kern import Kernel
from jaxrk_plus.kern.precomputed import checked_gram
from jaxrk_plus.kern.rows import tidy
from jaxrk_plus.rkhs import Vec
from jaxrk_plus.rkhs.bags import stack_bags


class Inputs(NamedTuple):
    """`X` taken apart. It has a kernel only if it was a vector."""

    points: Points
    layout: Layout
    length: int
    kernel: Kernel | None = None


def read_inputs(estimator: Any, X: Any, *, reset: bool) -> Inputs:
    """Check `X`, and record its columns on `estimator` or compare them with those."""
    if isinstance(X, Vec):
        points, layout = take_apart(X)
        return Inputs(_table(estimator, points, reset), layout, len(X), kernel_of(X))
    if issparse(X) or not _holds_bags(X):
        points = _table(estimator, X, reset)
        if estimator._precomputed:
            points = as_dense(points)
            if reset:
                given = Precomputed(
                    table=checked_gram(points, "With kernel='precomputed', X")
                )
                return Inputs(
                    np.arange(len(points), dtype=float)[:, None], given, len(points)
                )
        return Inputs(points, Flat(), points.shape[0])
    bags = list(X)
    points, sizes = stack_bags(bags, "X")
    validate_data(estimator, bags[0], dtype=np.float64, reset=reset)
    return Inputs(np.asarray(points, float), Bags.of(sizes), len(sizes))


def is_better_dense(points: Any) -> bool:
    """Whether a sparse table is so small or so full that nothing is gained by it."""
    entries = points.shape[0] * points.shape[1]
    return (entries <= 2**22 and points.shape[1] <= 4096) or entries <= 4 * points.nnz


def _table(estimator: Any, X: Any, reset: bool) -> Points:
    options = {"dtype": np.float64, "accept_sparse": True, "reset": reset}
    if issparse(X):
        return validate_data(estimator, tidy(X, "X"), **options)
    points = validate_data(estimator, X, **options)
    return tidy(points, "X") if issparse(points) else points  # From a sparse frame.


def _holds_bags(X: Any) -> bool:
    """Whether the items of `X` are tables themselves."""
    if isinstance(X, list | tuple) or getattr(X, "ndim", 2) in (1, 3):
        axes = np.ndim(next(iter(X), 0))
        if axes == 1 and len({np.size(row) for row in X}) > 1:
            raise ValueError(
                "The rows of X differ in length. If each is a bag of numbers, make it "
                "a column with reshape(-1, 1)."
            )
        return axes == 2
    return False
