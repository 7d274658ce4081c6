"""Heuristics for whatever the user left unsaid about a kernel."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from scipy.spatial.distance import pdist

from jaxrk_plus.estimators.candidate import Candidate, added_since, with_field
from jaxrk_plus.estimators.columns import Columns
from jaxrk_plus.estimators.hyperprior import DAMPING, SIGNAL, signal
from jaxrk_plus.estimators.sample import Sample
from jaxrk_plus.kern import (
    DotProductKernel,
    Kernel,
    PeriodicKernel,
    ProductKernel,
    ScaledKernel,
    StationaryKernel,
    SumKernel,
)
from jaxrk_plus.kern.base import map_parts, parts

_ROWS = 256  # Enough to estimate a typical distance or variance.


def safe_transform(kernel: Kernel, columns: Columns) -> tuple[Any, Any]:
    """Return the shift and scale that `kernel` lets the points take before rounding."""

    def can_shift(part: Kernel) -> bool:
        if isinstance(part, DotProductKernel):
            return part.length_scale is None and part.origin is None
        return isinstance(part, StationaryKernel | PeriodicKernel)

    if not all(map(can_shift, parts(kernel))):
        return 0.0, 1.0
    return columns.centre, columns.spread if all(_standardized(kernel)) else 1.0


def fill_gaps(
    given: Kernel, sample: Sample, columns: Columns, tune: bool | str
) -> Candidate:
    """Give `given` the length scales and amplitudes it lacks, and mark what to tune."""
    flags = _standardized(given)
    damping = np.array(DAMPING if tune else 0.0)
    few = replace(sample, folds=None).subset(_ROWS)
    points = few.points[:: max(len(few.points) // _ROWS, 1)]
    squared = pdist((points - columns.centre) / columns.lengths(damping), "sqeuclidean")
    squared = squared[squared > 0] if np.any(squared) else np.ones(1)

    def length_scale(part: Any) -> Kernel:
        if getattr(part, "length_scale", 0) is not None:
            return part
        square = 1.0
        if isinstance(part, DotProductKernel):
            square = squared.mean() / 2
        if isinstance(part, StationaryKernel):
            # Between near and typical distances: tuning recovers from a narrow kernel,
            # but from a wide one it cannot see fine structure at all.
            square = np.sqrt(np.quantile(squared, [0.02, 0.5]).prod())
        return with_field(part, "length_scale", np.array(np.sqrt(square)))

    def fill(term: Kernel, share: float) -> Kernel:
        if isinstance(term, SumKernel):
            return SumKernel(fill(term.left, share / 2), fill(term.right, share / 2))
        filled = map_parts(length_scale, term)
        # Untuned, a kernel that has its length scales is taken exactly as written.
        if _has_amplitude(term) or not (tune or any(flags)):
            return filled
        plain = Candidate((filled,), damping, _standardized(term), ()).on(columns)
        with jax.enable_x64():
            size = float(signal(plain, few.padded(np.float64)))
        if not 0 <= size < np.inf:
            raise ValueError(
                f"kernel must give a finite k(x, x) ≥ 0 on X, unlike {term!r}."
            )
        return SIGNAL * share / (size or 1) * filled

    kernel = fill(given, 1.0)
    unsaid = added_since(kernel, given if tune == "auto" else None)
    return Candidate((kernel,), damping, flags, tuple(bool(tune) and u for u in unsaid))


def _standardized(kernel: Kernel) -> tuple[bool, ...]:
    """Say of each part whether its length scale has a unit, and was not given."""
    return tuple(
        isinstance(part, StationaryKernel | DotProductKernel)
        and part.length_scale is None
        for part in parts(kernel)
    )


def _has_amplitude(kernel: Kernel) -> bool:
    if isinstance(kernel, ProductKernel | SumKernel):
        return _has_amplitude(kernel.left) or _has_amplitude(kernel.right)
    return isinstance(kernel, ScaledKernel)
