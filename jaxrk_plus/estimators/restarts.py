"""Other starts for tuning, where the first may lie on a plateau."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxrk_plus.estimators.candidate import Candidate, with_field
from jaxrk_plus.estimators.columns import Columns
from jaxrk_plus.estimators.criterion import Expectations
from jaxrk_plus.estimators.gaps import usual_width
from jaxrk_plus.estimators.hyperprior import measured_signal
from jaxrk_plus.estimators.sample import Sample
from jaxrk_plus.estimators.tables import pair_distances
from jaxrk_plus.kern import Kernel, ScaledKernel, StationaryKernel
from jaxrk_plus.kern.base import map_part_columns

_ROWS = 128


def off_plateau(
    candidate: Candidate, sample: Sample, columns: Columns, expected: Expectations
) -> list[Candidate]:
    """Return the start that we would choose, if the user's values are far from it.

    A kernel much too narrow, wide or faint for the rows has next to no gradient.
    """
    points, first = _some_points(sample), candidate.kernels[0]
    pairs = zip(jax.tree.leaves(first), candidate.free, strict=True)
    free = {id(leaf) for leaf, tuned in pairs if tuned}
    ours, factors = iter(candidate.standardized), [1.0]

    def move(part: Any, seen: np.ndarray) -> Kernel:
        if next(ours) or not (isinstance(part, StationaryKernel) and len(seen)):
            return part
        scale: Any = part.length_scale
        if id(scale) not in free:
            return part
        factors.append(usual_width(pair_distances(points[:, seen], scale)))
        return with_field(part, "length_scale", np.array(scale * factors[-1]))

    kernel = map_part_columns(move, first, points.shape[1])
    if (
        expected.start
        and isinstance(first, ScaledKernel)
        and id(first.amplitude) in free
    ):
        size = measured_signal(
            replace(candidate, kernels=(kernel,)).on(columns), sample
        )
        factors.append(expected.start * expected.unit / size)
        kernel = with_field(
            kernel, "amplitude", np.array(first.amplitude * factors[-1])
        )
    moved = replace(candidate, kernels=(kernel,) * len(candidate.kernels))
    return [moved] if np.abs(np.log(factors)).max() > 1 else []


def past_clusters(
    candidate: Candidate, sample: Sample, columns: Columns
) -> list[Candidate]:
    """Return a wider start, if a crowd of nearly equal rows has set the first width."""
    squared = pair_distances(_some_points(sample), columns.lengths(candidate.damping))
    if not np.any(squared):
        return []
    apart = squared[squared > 1e-5 * np.quantile(squared, 0.95)]
    factor = usual_width(apart) / usual_width(squared)
    return [candidate.narrowed(factor)] if factor > 5 else []


def _some_points(sample: Sample) -> np.ndarray:
    return sample.points[:: max(sample.points.shape[0] // _ROWS, 1)]
