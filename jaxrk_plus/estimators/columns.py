"""Where the columns lie and how far they spread."""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Float
from scipy.sparse import issparse

from jaxrk_plus.estimators.tables import as_dense, filled, rescaled

# The spread given to a constant column, so that it counts for nothing in any unit.
_IGNORED = 1e30


class Columns(eqx.Module):
    """The weighted mean and deviation of each column, and the length of its tails.

    Attributes:
        centre: The means.
        spread: The standard deviations.
        tails: The ranges in deviations, or 1 for a constant column.
        varies: The variances in those deviations: 1, or 0 for a constant column.

    The columns of normalised documents share one `spread`, and their `tails` are the
    roots of their deviations. So damping moves them from as they are towards standard.
    """

    centre: Float[np.ndarray, " d"]
    spread: Float[np.ndarray, " d"]
    tails: Float[np.ndarray, " d"]
    varies: np.ndarray

    @classmethod
    def of(cls, points: Any, weights: np.ndarray | None) -> "Columns":
        """Measure `points`, dense or sparse, in a way that no unit overflows."""
        if length := _common_row_length(points):
            mean, square = _mean_and_square(points / length, weights)
            tails = np.maximum(square, square[square > 0].min()) ** 0.25
            return cls(mean * length, np.full(len(mean), length), tails, square)
        measure = _sparse_moments if issparse(points) else _moments
        centre, deviation, extent = measure(points, weights)
        varies = deviation > 0
        deviation = np.where(varies, deviation, 1)
        spread = np.where(varies, deviation * extent, _IGNORED)
        return cls(centre, spread, 1 / deviation, varies)

    @classmethod
    def only_centred(cls, points: Any) -> "Columns":
        """Find the middle of some shuffled `points`, and leave their units alone."""
        ones, full = np.ones(points.shape[1]), filled(points, 0.5)
        centre = np.zeros(len(ones))
        centre[full] = np.median(as_dense(points[:255][:, full]), 0)
        return cls(centre, ones, ones, ones > 0)

    def after(self, shift: Any, scale: Any) -> "Columns":
        """Describe the columns of `(points - shift) / scale`."""
        centre = (self.centre - shift) / scale
        return Columns(centre, self.spread / scale, self.tails, self.varies)

    def lengths(self, damping: Any) -> Any:
        """Return a unit for each column, keeping the total variance.

        It is the deviation at `damping` 0 and in proportion to the range at 1. Scaling
        by deviation alone blows up columns that are nearly always constant, such as
        the border pixels of an image.
        """
        stretch = self.tails**damping
        total = (self.varies / stretch**2).sum() + (self.varies.sum() == 0)
        count = self.varies.sum() + (self.varies.sum() == 0)
        return self.spread * stretch * (total / count) ** 0.5


def _moments(points: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Return each column's mean, its deviation as a share of its range, and that."""
    points = _without_outliers(points)
    low, extent = points.min(0), np.ptp(points, axis=0)
    varies = extent > 16 * np.spacing(np.abs(low))
    extent = np.where(varies, extent, 1)
    unit = (points - low) / extent * varies
    mean = np.average(unit, 0, weights)
    deviation = np.sqrt(np.average((unit - mean) ** 2, 0, weights))
    return np.stack([low + mean * extent, deviation, extent])


def _sparse_moments(points: Any, weights: np.ndarray | None) -> np.ndarray:
    extent = (points.max(0) - points.min(0)).toarray().ravel()
    extent[extent == 0] = 1
    unit = rescaled(points, 0 * extent, extent)
    mean, square = _mean_and_square(unit, weights)
    moments = np.stack(
        [mean * extent, np.sqrt(np.maximum(square - mean**2, 0)), extent]
    )
    # Only a column with many entries can have outliers, or a mean far from zero.
    if (full := filled(points, 0.125)).any():
        moments[:, full] = _moments(points[:, full].toarray(), weights)
    return moments


def _mean_and_square(points: Any, weights: np.ndarray | None) -> tuple:
    shares = np.ones(points.shape[0]) if weights is None else weights
    return tuple(shares / shares.sum() @ a for a in (points, points**2))


def _common_row_length(points: Any) -> float:
    """Return the length of the rows, if they are normalised documents; or else 0.

    Their columns then have one unit, and weights such as tf-idf's that must be kept.
    """
    rows, width = points.shape
    if width <= 256 or (points != 0).sum() > 0.1 * rows * width:
        return 0.0
    sizes = abs(points / (abs(points).max() or 1.0))
    peaks = np.ravel(as_dense(sizes.max(1)))
    sums, squares = (np.ravel((sizes**p).sum(1))[peaks > 0] for p in (1, 2))

    def alike(values: np.ndarray, tol: float) -> float:
        return np.mean(abs(values / np.median(values) - 1) < tol)

    # Indicators, or one huge column, also make lengths alike, but fix the peak too.
    if len(sums) < 2 or alike(peaks[peaks > 0] ** 2 / squares, 1e-3) > 0.9:
        return 0.0
    normalised = max(alike(sums, 1e-5), alike(squares, 1e-5)) > 0.5
    return normalised * abs(points).max() * np.sqrt(np.median(squares))


def _without_outliers(points: np.ndarray) -> np.ndarray:
    """Pull in values, such as a 999 for "missing", that would set a column's scale.

    They are few, and cut off from the rest by a wide gap, which a heavy tail is not. A
    column that is mostly constant is left as it is: its rare values are its content.
    """
    n = len(points)
    if n < 20:
        return points
    ranked, tail = np.sort(points, 0), 1 + n // 40
    varied = ranked[-1 - n // 4] > ranked[n // 4]

    def ceiling(ascending: np.ndarray) -> np.ndarray:
        top = ascending[-1 - tail :]
        cut = varied & (np.diff(top, axis=0) > 10 * (top[:-1] - ascending[tail]))
        return np.where(cut, top[:-1], np.inf).min(0)

    return np.clip(points, -ceiling(-ranked[::-1]), ceiling(ranked))
