"""Heuristics for whatever the user left unsaid about a kernel."""

from collections import Counter
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxrk_plus.estimators.candidate import Candidate, added_since, with_field
from jaxrk_plus.estimators.columns import Columns
from jaxrk_plus.estimators.hyperprior import DAMPING, signal
from jaxrk_plus.estimators.layout import Flat
from jaxrk_plus.estimators.sample import Sample
from jaxrk_plus.estimators.tables import as_dense, pair_distances
from jaxrk_plus.kern import (
    ColumnKernel,
    DotProductKernel,
    FeatureMapKernel,
    Kernel,
    LinearKernel,
    NestedKernel,
    PeriodicKernel,
    PolynomialKernel,
    ProductKernel,
    ScaledKernel,
    StationaryKernel,
    SumKernel,
)
from jaxrk_plus.kern.base import (
    map_part_columns,
    map_parts,
    part_columns,
    parts,
    summands,
)
from jaxrk_plus.rkhs import CombVec, Vec, distances

_ROWS = 256  # Enough to estimate a typical distance or variance.


def columns_for(kernel: Kernel, sample: Sample) -> Columns:
    """Measure the columns, as far as `kernel` needs it."""
    if not any(map(_lacks_unit, parts(kernel))):
        return Columns.only_centred(sample.points)
    return Columns.of(sample.points, sample.weights if sample.layout.plain else None)


def safe_transform(kernel: Kernel, columns: Columns) -> tuple[Any, Any]:
    """Return the shift and scale that `kernel` lets the points take before rounding."""
    shift, scale = columns.centre.copy(), columns.spread.copy()
    for part, seen in part_columns(kernel, len(shift)):
        if isinstance(part, DotProductKernel):
            can_shift = part.length_scale is None and part.origin is None
        else:
            can_shift = isinstance(part, StationaryKernel | PeriodicKernel)
        if not can_shift:
            shift[seen] = 0
        if not (can_shift and _lacks_unit(part)):
            scale[seen] = 1
    return shift, scale


def fill_gaps(
    given: Kernel,
    sample: Sample,
    columns: Columns,
    tune: bool | str,
    strength: float | None,
) -> Candidate:
    """Give `given` the length scales and amplitudes it lacks, and mark what to tune.

    Args:
        given: The user's kernel.
        sample: The training rows.
        columns: Their columns.
        tune: The estimator's setting.
        strength: The `signal` that a new amplitude is to give. With `None`, only the
            terms of a sum get one, for a total of 1.
    """
    width, damping = len(columns.centre), np.array(DAMPING if tune else 0.0)
    few = replace(sample, folds=None).subset(_ROWS)
    points = few.points[:: max(few.points.shape[0] // _ROWS, 1)]
    units = columns.lengths(damping)
    few = few.padded(np.float64)

    def flags(term: Kernel) -> tuple[bool, ...]:
        return tuple(
            len(j) > 0 and _lacks_unit(p) for p, j in part_columns(term, width)
        )

    earlier: Counter = Counter()

    def on_columns(part: Any, seen: np.ndarray) -> Kernel:
        if isinstance(part, FeatureMapKernel):
            return _with_feature_scales(part, as_dense(points[:, seen]))
        if not len(seen) or getattr(part, "length_scale", 0) is not None:
            return part
        # Like terms that started alike would have equal gradients, and stay alike.
        kind = type(part), seen.tobytes(), _lacks_unit(part)
        stretch, earlier[kind] = 36 ** earlier[kind], earlier[kind] + 1
        return _with_scale(part, stretch * pair_distances(points[:, seen], units[seen]))

    def plain(term: Kernel, filled: Kernel) -> Kernel:
        return Candidate((filled,), damping, flags(term), ()).on(columns)

    def with_amplitudes(term: Kernel, filled: Any, share: float) -> Kernel:
        if isinstance(term, SumKernel):
            halves = (term.left, filled.left), (term.right, filled.right)
            each = share / len(summands(term))
            return SumKernel(
                *(with_amplitudes(*h, each * len(summands(h[0]))) for h in halves)
            )
        if _has_amplitude(term):
            return filled
        size = float(
            signal(plain(term, filled), few if term is given else _as_points(few))
        )
        if not 0 <= size < np.inf:
            raise ValueError(
                f"kernel must give a finite k(x, x) ≥ 0 on X, unlike {term!r}."
            )
        return (strength or 1) * share / (size or 1) * filled

    with jax.enable_x64():
        kernel = map_part_columns(on_columns, given, width)
        for outer in [p for p in parts(kernel) if _lacks_unit(p)]:
            squared = _squared_distances_under(
                outer, few.features(plain(given, kernel))
            )
            kernel = _replaced(kernel, outer, _with_scale(outer, squared))
        # Untuned, a kernel that has its length scales is taken exactly as written.
        wanted = strength is not None or isinstance(given, SumKernel)
        if wanted and (tune or any(map(_lacks_unit, parts(given)))):
            kernel = with_amplitudes(given, kernel, 1.0)
    unsaid = added_since(kernel, given if tune == "auto" else None)
    return Candidate(
        (kernel,), damping, flags(given), tuple(bool(tune) and u for u in unsaid)
    )


def with_constant(kernel: Kernel) -> Kernel:
    """Add a constant to linear kernels that will be centred, if they are all there is.

    Without a bias, every boundary would pass through the middle of the rows.
    """
    if all(type(part) is LinearKernel and _lacks_unit(part) for part in parts(kernel)):
        return map_parts(lambda part: PolynomialKernel(1, origin=part.origin), kernel)
    return kernel


def _lacks_unit(part: Kernel) -> bool:
    """Whether `part` has a length scale with a unit, which was not given."""
    return (
        isinstance(part, StationaryKernel | DotProductKernel)
        and part.length_scale is None
    )


def _with_scale(part: Any, squared: np.ndarray) -> Kernel:
    """Give `part` a length scale, if it lacks one, for these squared distances."""
    if getattr(part, "length_scale", 0) is not None:
        return part
    scale = usual_width(squared) if isinstance(part, StationaryKernel) else 1.0
    if isinstance(part, DotProductKernel) and np.any(squared):
        scale = np.sqrt(squared[squared > 0].mean() / 2)
    return with_field(part, "length_scale", np.array(scale))


def usual_width(squared: np.ndarray) -> float:
    """Choose a length between the near and the typical distances.

    Tuning recovers from a narrow kernel, but a wide one cannot see fine structure.
    """
    if not np.any(squared):
        return 1.0
    return np.sqrt(np.sqrt(np.quantile(squared[squared > 0], [0.02, 0.5]).prod()))


def _with_feature_scales(part: FeatureMapKernel, points: np.ndarray) -> Kernel:
    features = np.asarray(part.features(jax.device_put(points)))

    def fill(inner: Kernel, seen: np.ndarray) -> Kernel:
        if not isinstance(inner, StationaryKernel):
            return inner
        return _with_scale(inner, pair_distances(features[:, seen], 1.0))

    return with_field(
        part, "kernel", map_part_columns(fill, part.kernel, features.shape[1])
    )


def _squared_distances_under(outer: Kernel, vector: Any) -> np.ndarray:
    """Find the elements of `vector` that `outer` is a kernel on, and measure them."""
    if isinstance(vector, CombVec):
        return np.append(
            *(_squared_distances_under(outer, v) for v in (vector.vR, vector.vL))
        )
    elements = vector.insp_pts
    if not isinstance(elements, Vec):
        return np.zeros(0)
    if not any(part is outer for part in parts(vector.k)):
        return _squared_distances_under(outer, elements)
    some = (
        elements if len(elements) <= 2 * _ROWS else elements[:: len(elements) // _ROWS]
    )
    return np.asarray(eqx.filter_jit(distances)(some, power=2)).ravel()


def _replaced(kernel: Kernel, old: Kernel, new: Kernel) -> Kernel:
    return map_parts(lambda part: new if part is old else part, kernel)


def _has_amplitude(kernel: Kernel) -> bool:
    if isinstance(kernel, ProductKernel | SumKernel):
        return _has_amplitude(kernel.left) or _has_amplitude(kernel.right)
    if isinstance(kernel, NestedKernel):
        return _has_amplitude(kernel.outer)
    if isinstance(kernel, ColumnKernel):
        return _has_amplitude(kernel.kernel)
    return isinstance(kernel, ScaledKernel)


def _as_points(sample: Sample) -> Sample:
    """Return points that stand for the rows, to measure a part of their kernel on."""
    if isinstance(sample.layout, Flat):
        return sample
    rows = np.linspace(0, len(sample.points) - 1, len(sample)).astype(int)
    return replace(sample, points=sample.points[rows], layout=Flat())
