"""Reading samples, and choosing kernels for them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import ArrayLike

from jaxrk_plus._arrays import as_finite, in_dtype
from jaxrk_plus.kern import (
    GaussianKernel,
    Kernel,
    LinearKernel,
    ScaledKernel,
    StationaryKernel,
)
from jaxrk_plus.kern.base import float32_error, parts
from jaxrk_plus.kern.composed import checked_kernel
from jaxrk_plus.kern.points import as_points
from jaxrk_plus.rkhs import FiniteVec, Vec, distances

Sample = ArrayLike | Vec
Kernels = Kernel | Sequence[Kernel] | None

_ROWS = 256  # Enough to estimate the quantiles of the distances.


def as_sample(value: Sample, name: str, least: int = 1) -> Any:
    """Return a vector as it is, and the rest as points; a 1-D array is a column."""
    if not isinstance(value, Vec):
        if isinstance(value, list | tuple) and value and np.ndim(value[0]) == 2:
            raise TypeError(
                f"{name} holds bags of points. Pass embed_bags(kernel, {name})."
            )
        array = as_finite(value, name)
        value = as_points(array[:, None] if array.ndim == 1 else array, name)
    if len(value) < least:
        raise ValueError(f"{name} needs at least {least} rows, but has {len(value)}.")
    return value


def check_comparable(x: Any, y: Any, X: Any, Y: Any) -> None:
    """Raise unless `x` and `y`, read from `X` and `Y`, have equal columns."""
    if isinstance(x, Vec) != isinstance(y, Vec):
        raise TypeError("X and Y must both be points, or both be RKHS vectors.")
    if not isinstance(x, Vec) and x.shape[1] != y.shape[1]:
        raise ValueError(f"X has {x.shape[1]} columns, but Y has {y.shape[1]}.")
    if hasattr(X, "columns") and hasattr(Y, "columns"):
        first, second = list(X.columns), list(Y.columns)
        if first != second and set(first) == set(second):
            raise ValueError("Y has X's columns in another order. Pass Y[X.columns].")


def recentred(kernel: Kernel, *samples: Any) -> tuple:
    """Move points near zero if `kernel` is linear, as no statistic then depends on it.

    An offset would otherwise be squared, and drown the rest.
    """
    core = kernel.kernel if isinstance(kernel, ScaledKernel) else kernel
    if (
        not isinstance(core, LinearKernel)
        or core.origin is not None
        or isinstance(samples[0], Vec)
    ):
        return samples
    return tuple(sample - samples[0].mean(0) for sample in samples)


class Family(NamedTuple):
    """Kernels to try on some rows, which are standardised if the kernels are ours.

    Attributes:
        rows: Points in NumPy's float64, or a vector.
        kernels: The kernels, for these rows.
        unit: What the columns were divided by, or `None` for a user's kernels.
    """

    rows: Any
    kernels: list[Kernel]
    unit: np.ndarray | None

    @classmethod
    def of(
        cls,
        rows: Any,
        given: Kernels,
        rng: np.random.Generator,
        count: int,
        finest: float,
    ) -> "Family":
        """Use `given`, or `count` widths of it from the `finest` quantile up."""
        rows = rows if isinstance(rows, Vec) else np.asarray(rows, float)
        given = GaussianKernel() if given is None else given
        if not _lacks_scale(given):
            listed = given if isinstance(given, list | tuple) and given else [given]
            kernels = [checked_kernel(k, "kernel") for k in listed]
            if any(map(_lacks_scale, parts(kernels))):
                raise ValueError(f"Each part of {given!r} needs a length scale.")
            return cls(rows, kernels, None)
        unit, few = np.ones(()), rng.permutation(len(rows))[:_ROWS]
        if isinstance(rows, Vec):
            apart = np.asarray(distances(rows[few]), float)
        else:
            from scipy.spatial.distance import pdist  # Slow to import.

            rows, unit = _standardized(rows)
            apart = pdist(rows[few])
        apart = apart[apart > 0] if np.any(apart) else np.ones(1)
        near, typical = np.quantile(apart, [finest, 0.5])
        scales = np.geomspace(near / 2, typical, count)
        return cls(rows, [with_scale(given, scale) for scale in scales], unit)

    def reported(self, kernel: Any) -> Kernel:
        """Return `kernel` for the columns as the user holds them."""
        return (
            kernel
            if self.unit is None
            else with_scale(kernel, kernel.length_scale * self.unit)
        )

    def needs_float64(self) -> bool:
        """Whether float32 would blur the rows."""
        if isinstance(self.rows, Vec):
            return True
        return any(float32_error(k, self.rows) > 1e-4 for k in self.kernels)

    def features(self, dtype: Any) -> list[FiniteVec]:
        """Return the rows under each kernel."""
        rows = in_dtype(self.rows, dtype)
        return [FiniteVec(in_dtype(kernel, dtype), rows) for kernel in self.kernels]


def with_scale(kernel: Any, length_scale: Any) -> Kernel:
    """Return `kernel` with another length scale."""
    scale = np.asarray(length_scale)
    return eqx.tree_at(
        lambda k: k.length_scale, kernel, scale, is_leaf=lambda v: v is None
    )


def _lacks_scale(kernel: Any) -> bool:
    return isinstance(kernel, StationaryKernel) and kernel.length_scale is None


def _standardized(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Centre and scale each column, so that neither units nor wild values matter."""
    centred = points - np.median(points, 0)
    sizes = np.abs(centred)
    # For normal data this is the deviation. A mostly constant column needs another.
    unit = np.quantile(sizes, 0.9, axis=0) / 1.645
    unit = np.where(unit > 0, unit, np.sqrt(sizes.mean(0)) * np.sqrt(sizes.max(0)))
    unit = np.where(unit > 0, unit, 1)
    return centred / unit, unit
