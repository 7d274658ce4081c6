"""Checking the arguments of a fit, and building its prior from them."""

from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxrk_plus._arrays import as_count, as_finite, as_setting, is_traced
from jaxrk_plus.constraints import NonNegative, PositiveSemidefinite
from jaxrk_plus.linalg import (
    Gram,
    MixedGram,
    OffsetGram,
    default_tol,
)
from jaxrk_plus.models.mode import Settings
from jaxrk_plus.models.preconditioners import (
    exact_inverse,
    landmark_inverse,
    no_inverse,
)
from jaxrk_plus.models.targets import class_counts
from jaxrk_plus.rkhs import gram_operator
from jaxrk_plus.rkhs.gram import (
    Features,
    Storage,
    as_vectors,
    low_rank_operator,
)

Solver = Literal["pcg", "cg", "exact"]
_INVERSES: dict[str, Any] = {
    "pcg": landmark_inverse,
    "cg": no_inverse,
    "exact": exact_inverse,
}


class Problem(NamedTuple):
    """The arguments of `fit`, in the form that its compiled program takes."""

    features: Features | Gram
    counts: Array
    bias_variance: Array
    mixing: Array | None
    rank: int | None
    keep_diagonal: bool
    start: Array | None
    settings: Settings
    gram: Gram | Storage

    def prior(self) -> OffsetGram:
        """Return the prior covariance of the scores."""
        gram = self._kernel()
        if self.mixing is not None:
            gram = MixedGram(gram, self.mixing)
        return OffsetGram(gram, self.bias_variance)

    def _kernel(self) -> Gram:
        if isinstance(self.features, Gram):
            return self.features
        if isinstance(self.gram, Gram):
            return self.gram
        if self.rank is None:
            return gram_operator(self.features, self.gram)
        return low_rank_operator(self.features, self.rank, self.keep_diagonal)


def read_problem(
    features: Features | Gram,
    y: ArrayLike,
    n_classes: int | None,
    sample_weight: ArrayLike | None,
    bias_variance: ArrayLike,
    mixing: ArrayLike | None,
    rank: int | None,
    keep_diagonal: bool,
    tol: ArrayLike | None,
    max_iter: ArrayLike,
    solver: Solver,
    gram: Gram | Storage,
    start: ArrayLike | None,
) -> Problem:
    """Check the arguments, and turn settings into arrays so that none recompiles."""
    parts: tuple = (features,) if isinstance(features, Gram) else as_vectors(features)
    n, dtype = len(parts[0]), jnp.result_type(*(part.dtype for part in parts))
    if isinstance(features, list | tuple):
        features = parts
    matrix = None if mixing is None else as_finite(mixing, "mixing").astype(dtype)
    n_classes = _class_count(features, matrix, n_classes)
    counts = class_counts(y, n, n_classes, sample_weight)
    coef = None if start is None else as_finite(start, "start").astype(dtype)
    if coef is not None and coef.shape != counts.shape:
        raise ValueError(f"start must have shape {counts.shape}, not {coef.shape}.")
    if isinstance(gram, Gram) and len(gram) != n:
        raise ValueError(f"gram has {len(gram)} rows, but features has {n}.")
    if rank is not None and (isinstance(gram, Gram) or isinstance(features, Gram)):
        raise ValueError("rank needs vectors. Give an operator to pivoted_cholesky.")
    if solver not in _INVERSES:
        raise ValueError(f"solver must be one of {list(_INVERSES)}, not {solver!r}.")
    settings = Settings(
        _INVERSES[solver],
        as_setting(default_tol(dtype) if tol is None else tol, "tol", dtype),
        as_setting(max_iter, "max_iter", jnp.int32),
    )
    return Problem(
        features,
        counts.astype(dtype),
        _bias_variance(bias_variance, counts.shape[1]).astype(dtype),
        matrix,
        None if rank is None else as_count(rank, "rank"),
        bool(keep_diagonal),
        coef,
        settings,
        gram,
    )


def _class_count(features: Any, mixing: Any, n_classes: int | None) -> int | None:
    """Return the number of classes, as far as the arguments fix it and agree on it."""
    count = len(features) if isinstance(features, tuple) else None
    if mixing is None:
        if count and n_classes not in (None, count):
            raise ValueError(f"Got {count} vectors for {n_classes} classes.")
        return n_classes or count
    if mixing.ndim != 2 or mixing.shape != (
        n_classes or len(mixing),
        count or mixing.shape[1],
    ):
        raise ValueError(
            "mixing must have a row for each class and a column for each function, "
            f"({n_classes or 'c'}, {count or 'p'}), but has shape {mixing.shape}."
        )
    return len(mixing)


def _bias_variance(value: ArrayLike, classes: int) -> Any:
    array = as_finite(value, "bias_variance")
    valid = array.shape in ((), (classes,), (classes, classes))
    if valid and not is_traced(array):
        rule = PositiveSemidefinite if array.ndim == 2 else NonNegative
        valid = not rule(None).violation(np.asarray(array))
    if not valid:
        raise ValueError(
            f"bias_variance must be one number or {classes}, not below zero, or a "
            f"covariance matrix of that size, but got {value}."
        )
    return array
