"""Checking an SVM's arguments, solving its problems, and its held-out loss."""

from dataclasses import replace
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxrk_plus._arrays import (
    as_count,
    as_finite,
    as_real,
    as_setting,
    as_weights,
    bucket,
    is_traced,
)
from jaxrk_plus.linalg import Gram, default_tol, fence, require_memory
from jaxrk_plus.models.folds import Folds, as_folds
from jaxrk_plus.models.softmax import log_softmax
from jaxrk_plus.models.svm.decomposition import decompose
from jaxrk_plus.models.svm.dual import Box, Dual
from jaxrk_plus.models.svm.implicit import implicit_duals
from jaxrk_plus.models.svm.interior import interior_point
from jaxrk_plus.models.svm.schemes import (
    WHOLE,
    Problems,
    Scheme,
    SupportVectorModel,
    by_class,
)
from jaxrk_plus.models.targets import class_numbers
from jaxrk_plus.rkhs import Vec, gram_operator
from jaxrk_plus.rkhs.base import checked_vector
from jaxrk_plus.rkhs.gram import Storage, as_seen_by, can_store


class CrossValidation(NamedTuple):
    """The result of `cross_validate`.

    Attributes:
        loss: The weighted mean held-out loss; NaN if any solve failed.
        coef: The `coef` of each fold's model, to `start` from next time.
    """

    loss: Float[Array, ""]
    coef: Float[Array, "q n k"]


def fit(
    features: Vec,
    y: ArrayLike,
    *,
    C: ArrayLike = 1.0,
    multiclass: Literal["ovo", "ovr"] = "ovo",
    n_classes: int | None = None,
    largest_class: int | None = None,
    sample_weight: ArrayLike | None = None,
    tol: ArrayLike | None = None,
    max_iter: ArrayLike = 10**7,
    solver: Literal["decomposition", "qp"] = "decomposition",
    working_set: int | None = None,
    gram: Gram | Storage = "auto",
    start: Float[ArrayLike, "n k"] | None = None,
) -> SupportVectorModel:
    """Solve the dual, differentiably in the features, `C` and the weights.

    Args:
        features: A vector of n elements.
        y: Labels -1 and 1, or class numbers from 0.
        C: The bound on α, for a weight of 1. `np.inf` is the hard margin.
        multiclass: For over two classes, `"ovo"` is one against one and `"ovr"` is one
            against all the rest.
        n_classes: The number of classes, if `y` misses the last class, or is traced
            and has over two.
        largest_class: If `y` is traced, a bound on the rows of any class. It makes one
            against one quicker.
        sample_weight: Multiplies `C`. A weight of k equals k copies of the row.
        tol: Stop when the KKT gap is no larger. By default 1e-3 in float32 and 1e-7 in
            float64.
        max_iter: The most pairs of variables to move, in each problem.
        solver: `"qp"` solves the whole programme by an interior-point method, in O(n³)
            time whatever its conditioning, and finishes by decomposition.
        working_set: An even number of variables to optimise at a time; 2 is the classic
            SMO. By default it is from 256 to 1,024.
        gram: How to hold the Gram matrix, which all problems share, or an operator to
            use in its place. `"auto"` stores it where that saves kernel work.
        start: The `coef` of another fit on the same rows. It is made feasible.
    """
    task = _task(
        features,
        y,
        C,
        multiclass,
        n_classes,
        largest_class,
        sample_weight,
        tol,
        max_iter,
        solver,
        working_set,
        gram,
    )
    return _fit(task, _start(start, task.shape, features.dtype))


def cross_validate(
    features: Vec,
    y: ArrayLike,
    folds: Folds | ArrayLike = 5,
    *,
    slope: ArrayLike = 2.0,
    key: PRNGKeyArray | None = None,
    start: Float[ArrayLike, "q n k"] | None = None,
    **options: Any,
) -> CrossValidation:
    r"""Fit each fold, and score its held-out rows by a smooth loss of their margins.

    For margins $m_k$ against the other classes it is $\log(1 + \sum_k e^{-a m_k})$.

    Args:
        features: As for `fit`.
        y: As for `fit`.
        folds: A `Folds`, a fold label for each row, or a number of random folds.
        slope: $a$, which is best tuned along with `C`.
        key: The source of random folds.
        start: The `coef` of an earlier result.
        **options: Any other option of `fit`.
    """
    defaults = {k: v for k, v in (fit.__kwdefaults__ or {}).items() if k != "start"}
    task = _task(features, y, **defaults | options)
    masks, dtype = as_folds(folds, len(features), key), features.dtype
    coef = _start(start, (len(masks.test), *task.shape), dtype)
    return _cross_validate(task, masks, as_setting(slope, "slope", dtype), coef)


def cv_loss(
    features: Vec, y: ArrayLike, folds: Folds | ArrayLike = 5, **options: Any
) -> Float[Array, ""]:
    """Return the loss of `cross_validate`, or NaN if a solve failed."""
    return cross_validate(features, y, folds, **options).loss


class _Task(NamedTuple):
    features: Vec
    labels: Array
    weights: Array
    C: Array
    tol: Array
    max_iter: Array
    classes: int
    scheme: Scheme
    largest: int
    by_qp: bool
    working_set: int
    gram: Gram | Storage

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.labels), 1 if self.scheme == "binary" else self.classes

    def limits(self, weights: Array) -> Array:
        hard = jnp.isinf(self.C)
        return jnp.where(
            hard & (weights > 0), jnp.inf, jnp.where(hard, 0, self.C) * weights
        )

    def solve(
        self, weights: Float[Array, "q n"], start: Float[Array, "q n k"]
    ) -> SupportVectorModel:
        """Fit a stack of models, one for each set of weights, on one Gram matrix."""
        gram = self.gram
        if not isinstance(gram, Gram):
            gram = gram_operator(self.features, gram)
        problems = Problems.of(self.labels, self.classes, self.scheme, self.largest)
        signs = problems.signs.astype(weights.dtype)
        limits = self.limits(weights[:, problems.rows] * jnp.abs(signs))

        def optimum(inputs: tuple) -> Dual:
            problem, limits, start = inputs
            part, signs = problem.part_of(
                lax.stop_gradient(gram)
            ), problem.signs.astype(start.dtype)
            box, tol = Box.of(signs, limits), lax.stop_gradient(self.tol)
            if self.by_qp:
                start = interior_point(part.dense(), signs, box)
            return decompose(
                part,
                signs,
                box,
                box.feasible(start),
                self.working_set,
                tol,
                self.max_iter,
            )

        every = jax.tree.map(lambda a: jnp.tile(a, (len(weights), 1)), problems)
        flat = limits.reshape(every.rows.shape)
        first = start[:, problems.rows, problems.columns].reshape(flat.shape)
        duals = lax.map(optimum, lax.stop_gradient((every, flat, first)))
        duals = Dual(*implicit_duals(gram, flat, every, duals), *duals[2:])
        duals = jax.tree.map(lambda a: a.reshape(len(weights), -1, *a.shape[1:]), duals)

        # Traced values that are wrong cannot raise.
        valid, ovo = (weights.min() >= 0) & (self.C > 0) & (
            self.labels.min() >= 0
        ), self.scheme == "ovo"
        if ovo:
            valid &= (
                jnp.bincount(self.labels, length=self.classes).max() <= self.largest
            )

        def model(limits: Array, dual: Dual) -> SupportVectorModel:
            bias = jax.vmap(Box.bias)(Box.of(signs, limits), dual.coef, dual.slack)
            margins = 1 - signs * (dual.slack - fence(bias)[:, None])
            return SupportVectorModel(
                features=None,  # type: ignore[arg-type]
                coef=problems.gathered(dual.coef, self.shape),
                bias=bias + jnp.where(valid, 0, jnp.nan),
                margins=problems.gathered(margins, self.shape),
                objective=-fence(jnp.sum(dual.coef * (signs + dual.slack), 1)) / 2,
                gap=dual.gap.max(),
                noise=dual.noise.max(),
                converged=dual.converged.all() & valid,
                steps=dual.steps.sum(),
                scheme=self.scheme,
                _members=(
                    by_class(self.labels, self.classes, self.largest) if ovo else None
                ),
            )

        return jax.vmap(model)(limits, duals)


def _task(
    features: Vec,
    y: ArrayLike,
    C: ArrayLike,
    multiclass: Any,
    n_classes: int | None,
    largest_class: int | None,
    sample_weight: ArrayLike | None,
    tol: ArrayLike | None,
    max_iter: ArrayLike,
    solver: str,
    working_set: int | None,
    gram: Gram | Storage,
) -> _Task:
    n, dtype = len(checked_vector(features, "features")), features.dtype
    labels, classes = class_numbers(y, n, n_classes)
    bound = as_real(C, "C")
    if bound.ndim or not (is_traced(bound) or np.asarray(bound) > 0):
        raise ValueError(f"C must be one positive number, but got {C}.")
    if multiclass not in ("ovo", "ovr"):
        raise ValueError(f"multiclass must be 'ovo' or 'ovr', not {multiclass!r}.")
    if solver not in ("decomposition", "qp"):
        raise ValueError(f"solver must be 'decomposition' or 'qp', not {solver!r}.")
    if working_set is not None and as_count(working_set, "working_set", 2) % 2:
        raise ValueError(f"working_set must be even, but got {working_set}.")
    if isinstance(gram, Gram) and len(gram) != n:
        raise ValueError(f"gram has {len(gram)} rows, but features has {n}.")

    scheme: Any = "binary" if classes == 2 else multiclass
    largest = size = n
    if scheme == "ovo":
        largest = largest_class or n if is_traced(labels) else np.bincount(labels).max()
        largest = min(n, bucket(2 * int(largest)) // 2)
        size = 2 * largest
    usual = size if size <= WHOLE else min(max(size // 320 * 64, 256), WHOLE)
    count = min(working_set or usual, size)
    held = size if solver == "qp" else count
    require_memory(
        4 * held**2,
        dtype,
        f"A programme in {held} variables",
        "Use solver='decomposition' and working_set=None.",
    )
    # Picking cheap kernel values out of a large matrix is slower than computing them.
    if gram == "auto":
        cheap = features.is_cheap() and (n > WHOLE or scheme == "ovo")
        gram = "stored" if can_store([features]) and not cheap else "tiled"
    return _Task(
        features,
        labels,
        as_weights(sample_weight, n, "sample_weight").astype(dtype),
        bound.astype(dtype),
        as_setting(default_tol(dtype) if tol is None else tol, "tol", dtype),
        as_setting(
            np.minimum(max_iter, 2**30) if not is_traced(max_iter) else max_iter,
            "max_iter",
            jnp.int32,
        ),
        classes,
        scheme,
        largest,
        solver == "qp",
        count,
        gram,
    )


def _start(start: ArrayLike | None, shape: tuple, dtype: Any) -> Any:
    coef = np.zeros(shape) if start is None else as_finite(start, "start")
    if coef.shape != shape:
        raise ValueError(f"start must have shape {shape}, not {coef.shape}.")
    return coef.astype(dtype)


@eqx.filter_jit
def _fit(task: _Task, start: Array) -> SupportVectorModel:
    stack = task.solve(task.weights[None], start[None])
    features = as_seen_by(task.gram, task.features)
    return replace(jax.tree.map(lambda a: a[0], stack), features=features)


@eqx.filter_jit
def _cross_validate(
    task: _Task, folds: Folds, slope: Array, start: Array
) -> CrossValidation:
    models = task.solve(task.weights * folds.train, start)
    own = task.labels[:, None] == np.arange(task.classes)
    scores = jnp.where(
        own, models.margins if task.scheme == "ovr" else 0, -models.margins
    )
    logs, held_out = jax.vmap(log_softmax)(slope * scores), folds.test * task.weights
    loss = -jnp.sum(own * logs * held_out[..., None]) / held_out.sum()
    failure = jnp.where(models.converged.all(), 0, jnp.nan)
    return CrossValidation(loss + failure, lax.stop_gradient(models.coef))
