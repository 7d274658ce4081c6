"""Checking a network's arguments, and fitting it."""

from numbers import Integral
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxrk_plus._arrays import as_count, as_finite, as_setting, as_weights, is_traced
from jaxrk_plus.linalg import default_tol, require_memory
from jaxrk_plus.models.kmeans import is_plain, lloyd, spread_seeds
from jaxrk_plus.models.nystrom.centers import as_centers, choose_centers
from jaxrk_plus.models.rbfnet.descent import Limits
from jaxrk_plus.models.rbfnet.layer import Layer, PointLayer, Shape, layer_of
from jaxrk_plus.models.rbfnet.training import Method, Objective
from jaxrk_plus.models.targets import as_outputs
from jaxrk_plus.rkhs import Expansion, Vec
from jaxrk_plus.rkhs.base import checked_vector

Training = Literal["two_block", "joint", "fixed"]


class Network(Expansion):
    """A fitted network. Call it on points or on a vector for its outputs.

    Attributes:
        features: The kernel, with any width that was learnt, at each centre.
        coef: The weights, with a column for each output.
        initial_error: Half the mean squared error at the first centres' best weights.
        error: The same after training.
        objective: `error` plus the penalties.
        width: The factor by which training changed the kernel's length scales.
        gradient_norm: The length of the objective's gradient in what was trained, with
            centres measured in length scales.
        jitter: What the solve for the weights added to `ridge`, as rounding error.
        converged: Whether `tol` or `ftol` was met.
        steps: Evaluations of the objective and its gradient.
    """

    features: Vec
    initial_error: Float[Array, ""]
    error: Float[Array, ""]
    objective: Float[Array, ""]
    width: Float[Array, ""]
    gradient_norm: Float[Array, ""]
    jitter: Float[Array, ""]
    converged: Bool[Array, ""]
    steps: Int[Array, ""]
    _flat: bool = eqx.field(static=True)

    def __call__(self, inputs: Any) -> Float[Array, "m *c"]:
        outputs = super().__call__(inputs)
        return outputs[:, 0] if self._flat else outputs


def fit(
    features: Vec,
    y: ArrayLike,
    *,
    centers: int | ArrayLike | Vec = 5,
    ridge: ArrayLike = 1e-3,
    center_ratio: ArrayLike = 1.0,
    sample_weight: ArrayLike | None = None,
    training: Training = "two_block",
    learn_width: bool = False,
    optimizer: Any = None,
    key: PRNGKeyArray | None = None,
    tol: ArrayLike | None = None,
    ftol: ArrayLike = 1e-3,
    max_iter: ArrayLike = 1000,
) -> Network:
    """Train the centres, and end with their exact weights.

    Derivatives pass through those weights to the kernel, `ridge`, the rows, `y` and
    the sample weights. The centres, unless `"fixed"`, and a learnt width are constants.

    Args:
        features: A vector of n elements. Centres move only among plain points.
        y: Targets, shaped (n,) or (n, c). For classes, give their 0/1 indicators.
        centers: The first centres, as points or a vector; or a number to find by
            k-means++ and Lloyd's algorithm.
        ridge: ρ.
        center_ratio: The penalty on the centres, as a multiple of ρ: one number, or one
            for each column. It pulls them to the origin.
        sample_weight: A weight of k equals k copies of the row; 0 leaves it out.
        training: `"two_block"` solves for the weights exactly after every move of the
            centres. `"joint"` moves both together. `"fixed"` leaves the centres alone.
        learn_width: Whether to train a factor on the kernel's length scales too.
        optimizer: Any optax optimiser; by default, L-BFGS.
        key: The source of randomness for k-means++.
        tol: Stop when the gradient's length is no larger. By default 1e-5 in float32
            and 1e-9 in float64.
        ftol: Or when twenty evaluations lower the objective by less than this share.
        max_iter: The most evaluations.
    """
    task = as_task(
        features,
        y,
        centers,
        ridge,
        center_ratio,
        sample_weight,
        training,
        learn_width,
        optimizer,
        key,
        tol,
        ftol,
        max_iter,
    )
    return _fit(task, np.ndim(y) == 1)


class Task(NamedTuple):
    """The checked arguments of `fit`."""

    features: Vec
    y: Array
    centers: int | Vec
    ridge: Array
    center_ratio: Array
    weights: Array
    method: Method
    key: Any

    def seeds(self) -> tuple[Layer, Float[Array, "m d"]]:
        """Return the layer and the first centres, of which any leading ones do."""
        if not isinstance(self.centers, int):
            return layer_of(self.features, self.centers)
        layer = PointLayer.of(self.features)
        rows = lax.stop_gradient(layer.rows)
        return layer, rows[spread_seeds(self.key, rows, self.weights, self.centers)]

    def start(self, layer: Any, seeds: Array, used: Array) -> Array:
        """Return where the `used` centres start their training."""
        if not isinstance(self.centers, int):
            return seeds
        return lloyd(*lax.stop_gradient((layer.rows, self.weights, seeds)), used)

    def objective(
        self, layer: Layer, weights: Array, ridge: Array, used: Array
    ) -> Objective:
        # Traced values that are wrong cannot raise.
        total = jnp.where((weights.min() >= 0) & (ridge >= 0), weights.sum(), jnp.nan)
        ratio = (
            self.center_ratio
            if isinstance(layer, PointLayer)
            else jnp.zeros_like(ridge)
        )
        return Objective(layer, self.y, weights / total, ridge, ratio, used)


def as_task(
    features: Vec,
    y: ArrayLike,
    centers: Any,
    ridge: ArrayLike,
    center_ratio: ArrayLike,
    sample_weight: ArrayLike | None,
    training: str,
    learn_width: bool,
    optimizer: Any,
    key: PRNGKeyArray | None,
    tol: ArrayLike | None,
    ftol: ArrayLike,
    max_iter: ArrayLike,
) -> Task:
    """Check the arguments, and turn settings into arrays so that none recompiles."""
    n, dtype = len(checked_vector(features, "features")), features.dtype
    weights = as_weights(sample_weight, n, "sample_weight").astype(dtype)
    if training not in ("two_block", "joint", "fixed"):
        raise ValueError(
            f"training must be 'two_block', 'joint' or 'fixed', not {training!r}."
        )
    ratio = as_finite(center_ratio, "center_ratio")
    if ratio.shape not in ((), (features.n_columns,)) or not (
        is_traced(ratio) or np.all(ratio >= 0)
    ):
        raise ValueError(
            f"center_ratio must be 1 or {features.n_columns} numbers, not below zero."
        )
    if isinstance(centers, Integral) and key is not None:
        count = centers = as_count(centers, "centers")
        if count > n:
            raise ValueError(f"Cannot choose {count} centres from {n} rows.")
        if not is_plain(features):
            centers = choose_centers(
                key, features, count, "pivoted", sample_weight=weights
            )
    else:
        centers = as_centers(features, centers, weights, key).compact()
        count = len(centers)
    require_memory(
        6 * n * count,
        dtype,
        f"A network of {count} centres on {n} rows",
        "Use fewer centres.",
    )
    limits = Limits(
        as_setting(default_tol(dtype) / 100 if tol is None else tol, "tol", dtype),
        as_setting(ftol, "ftol", dtype),
        as_setting(max_iter, "max_iter", jnp.int32),
    )
    return Task(
        features,
        as_outputs(y, n).astype(dtype),
        centers,
        as_setting(ridge, "ridge", dtype),
        ratio.astype(dtype),
        weights,
        Method(training, bool(learn_width), optimizer, limits),
        key,
    )


@eqx.filter_jit
def _fit(task: Task, flat: bool) -> Network:
    layer, seeds = task.seeds()
    used = jnp.ones(len(seeds), bool)
    start = Shape(task.start(layer, seeds, used), jnp.zeros((), seeds.dtype))
    objective = task.objective(layer, task.weights, task.ridge, used)
    shape, found = objective.train(start, task.method)
    if task.method.training == "fixed":  # Then given centres have derivatives too.
        shape = shape._replace(places=start.places)
    first, values = lax.stop_gradient(objective.values(start)), Layer.values(
        layer, shape
    )
    weights = objective.exact_weights(values)
    return Network(
        features=layer.basis(shape),
        coef=weights,
        bias=jnp.zeros_like(weights[0]),
        initial_error=objective.error(first, objective.exact_weights(first)),
        error=objective.error(values, weights),
        objective=objective(shape, values, weights),
        width=jnp.exp(shape.width),
        gradient_norm=jnp.linalg.norm(found.gradient),
        jitter=objective.jitter(values),
        converged=found.converged & jnp.isfinite(weights).all(),
        steps=found.evaluations,
        _flat=flat,
    )
