"""Arithmetic on tables of the user's rows, be they dense or sparse."""

from typing import Any

import numpy as np
from jaxtyping import Bool
from scipy.sparse import csr_array, issparse
from scipy.spatial.distance import pdist


def rescaled(
    points: Any, shift: np.ndarray, scale: np.ndarray, dtype: Any = float
) -> Any:
    """Return (points - shift) / scale, rounded to `dtype` only at the end."""
    if issparse(points):
        moved = points - csr_array(np.ones((points.shape[0], 1))) @ csr_array(
            shift[None]
        )
        moved.data /= scale[moved.indices]
        return moved.astype(dtype)
    result = np.empty(points.shape, dtype)
    if np.all(scale == 1):
        return np.subtract(points, shift, out=result)
    return np.divide(points - shift, scale, out=result)


def filled(points: Any, share: float) -> Bool[np.ndarray, " d"]:
    """Say which columns store over this `share` of their entries."""
    if not issparse(points):
        return np.ones(points.shape[1], bool)
    return (
        np.bincount(points.indices, minlength=points.shape[1]) > share * points.shape[0]
    )


def as_dense(points: Any) -> np.ndarray:
    """Write out a few rows or columns."""
    return points.toarray() if issparse(points) else points


def pair_distances(points: Any, units: Any) -> np.ndarray:
    """Return the squared distance within each pair of a few rows, in these units."""
    if not issparse(points):
        return pdist((points - points[0]) / units, "sqeuclidean")
    width = points.shape[1]
    scaled = rescaled(points, np.zeros(width), np.broadcast_to(units, width))
    dots = (scaled @ scaled.T).toarray()
    norms = np.add.outer(dots.diagonal(), dots.diagonal())
    squared = np.where(norms - 2 * dots > 1e-14 * norms, norms - 2 * dots, 0)
    return squared[np.triu_indices(len(dots), 1)]
