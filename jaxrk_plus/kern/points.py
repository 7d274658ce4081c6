"""Turning what users hold into points, without losing digits that matter."""

import abc
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy.sparse import issparse

from jaxrk_plus._arrays import as_finite


class Elements(eqx.Module):
    """RKHS elements, which a kernel of distances or inner products takes as points."""

    @abc.abstractmethod
    def products(self, other: Any, diag: bool) -> tuple[Array, Array, Array]:
        """Return the arguments of `Kernel.on_products`, for all pairs or row by row."""


def as_points(value: Any, name: str) -> Any:
    """Return an array, nested list or data frame as an (n, d) floating-point array."""
    if isinstance(value, Elements):
        raise TypeError(f"{name} must be points here, but got an RKHS vector.")
    if issparse(value):
        raise TypeError(f"{name} must be dense here. Use its method toarray().")
    points = as_finite(value, name)
    if points.ndim != 2 or points.shape[1] == 0:
        raise ValueError(
            f"{name} must have shape (rows, columns), but got {points.shape}. Use "
            "reshape(-1, 1) for one column, or reshape(1, -1) for one point."
        )
    return points


def rounding_in_float32(points: np.ndarray, resolution: Any = None) -> float:
    """How far float32 moves `points` at most, in units of `resolution`."""
    if points.size == 0:
        return 0.0
    with np.errstate(over="ignore"):
        if resolution is not None:
            most = max(points.max(), -points.min()) * 2.0**-24 / np.min(resolution)
            if most < 1e-6:  # Too little to matter, so spare a pass over the points.
                return float(most)
        moved = np.abs(points - points.astype(np.float32)).max(0)
    if resolution is None or np.size(resolution) not in (1, points.shape[1]):
        resolution = np.ones(points.shape[1])
        for j in np.flatnonzero(moved > 1e-5):
            # With no length to go by, protect the column's spread and its neighbours.
            gaps = np.diff(np.unique(points[:, j]))
            if len(gaps):
                resolution[j] = max(min(gaps.sum(), 1e3 * np.median(gaps)), 1)
    return float(np.max(moved / resolution))


def common_points(x: Any, y: Any) -> tuple[Any, Any]:
    """Return two sets of points in one precision, if their columns agree."""
    if x.shape[1] != y.shape[1]:
        raise ValueError(
            f"Expected points with {x.shape[1]} columns, but got {y.shape[1]}."
        )
    if x.dtype == y.dtype:
        return x, y
    dtype = jnp.result_type(x.dtype, y.dtype)
    return x.astype(dtype), y.astype(dtype)
