"""Where the columns lie and how far they spread."""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Float

# The spread given to a constant column, so that it counts for nothing in any unit.
_IGNORED = 1e30


class Columns(eqx.Module):
    """The weighted mean and deviation of each column, and the length of its tails.

    Attributes:
        centre: The means.
        spread: The standard deviations.
        tails: The ranges in deviations, or 1 for a constant column.
        varies: Which columns are not constant.
    """

    centre: Float[np.ndarray, " d"]
    spread: Float[np.ndarray, " d"]
    tails: Float[np.ndarray, " d"]
    varies: np.ndarray

    @classmethod
    def of(cls, points: np.ndarray, weights: np.ndarray | None) -> "Columns":
        """Measure `points`, in a way that no unit overflows."""
        points = _without_outliers(points)
        low, extent = points.min(0), np.ptp(points, axis=0)
        varies = extent > 16 * np.spacing(np.abs(low))
        extent = np.where(varies, extent, 1)
        unit = (points - low) / extent * varies
        mean = np.average(unit, 0, weights)
        deviation = np.sqrt(np.average((unit - mean) ** 2, 0, weights))
        varies &= deviation > 0
        deviation = np.where(varies, deviation, 1)
        spread = np.where(varies, deviation * extent, _IGNORED)
        return cls(low + mean * extent, spread, 1 / deviation, varies)

    @classmethod
    def only_centred(cls, points: np.ndarray) -> "Columns":
        """Find the middle of some shuffled `points`, and leave their units alone."""
        ones = np.ones(points.shape[1])
        return cls(np.median(points[:255], 0), ones, ones, ones > 0)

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


def rescaled(
    points: np.ndarray, shift: np.ndarray, scale: np.ndarray, dtype: Any = float
) -> np.ndarray:
    """Return (points - shift) / scale, rounded to `dtype` only at the end."""
    result = np.empty(points.shape, dtype)
    if np.all(scale == 1):
        return np.subtract(points, shift, out=result)
    return np.divide(points - shift, scale, out=result)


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
