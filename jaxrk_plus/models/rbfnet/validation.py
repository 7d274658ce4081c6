"""Cross-validation: a differentiable loss, and a whole grid trained as one batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxrk_plus._arrays import as_count, as_finite
from jaxrk_plus.linalg import matmul
from jaxrk_plus.models.folds import Folds, as_folds
from jaxrk_plus.models.rbfnet.layer import Layer, Shape
from jaxrk_plus.models.rbfnet.model import Task, as_task, fit
from jaxrk_plus.rkhs import Vec

_BATCH_ENTRIES = 2**22  # Of the basis functions' values, in one batch.


class Grid(NamedTuple):
    """The result of `grid_search`. Its axes are sizes, widths, ridges and budgets.

    Attributes:
        size: The best number of centres.
        width: The best factor on the kernel's length scales.
        ridge: The best ρ.
        budget: The best number of evaluations to train for.
        losses: Half the held-out mean squared error of each combination.
        held_out: The best one's outputs for each row when held out, or else NaN.
    """

    size: int
    width: float
    ridge: float
    budget: int
    losses: Float[np.ndarray, "sizes widths ridges budgets"]
    held_out: Float[np.ndarray, "n c"]


def cv_loss(
    features: Vec,
    y: ArrayLike,
    folds: Folds | ArrayLike = 5,
    *,
    key: PRNGKeyArray | None = None,
    **options: Any,
) -> Float[Array, ""]:
    """Return half the held-out mean squared error. Derivatives are as for `fit`.

    Args:
        features: As for `fit`.
        y: As for `fit`.
        folds: A `Folds`, a fold label for each row, or a number of random folds.
        key: The source of random folds, and of the first centres, which all share.
        **options: Any option of `fit`.
    """
    task = _task(features, y, key=key, **options)
    return _cv_loss(task, as_folds(folds, len(features), key))


def grid_search(
    features: Vec,
    y: ArrayLike,
    folds: Folds | ArrayLike = 5,
    *,
    sizes: Sequence[int],
    widths: Sequence[float] = (1.0,),
    ridges: Sequence[float] = (1e-3,),
    budgets: Sequence[int] = (100,),
    key: PRNGKeyArray | None = None,
    **options: Any,
) -> Grid:
    """Cross-validate every combination, in batches. It does not work under `jit`.

    Args:
        features: As for `fit`.
        y: As for `fit`.
        folds: As for `cv_loss`.
        sizes: The numbers of centres. Given `centers`, the leading ones are used.
        widths: Factors on the kernel's length scales.
        ridges: The values of ρ.
        budgets: The numbers of evaluations after which to measure.
        key: As for `cv_loss`.
        **options: Any other option of `fit`.
    """
    axes: list[Any] = [
        np.array([as_count(m, "Each of sizes") for m in np.ravel(sizes)]),
        np.ravel(as_finite(widths, "widths")),
        np.ravel(as_finite(ridges, "ridges")),
        np.unique([as_count(b, "Each of budgets") for b in np.ravel(budgets)]),
    ]
    if min(map(len, axes)) == 0 or axes[1].min() <= 0 or axes[2].min() < 0:
        raise ValueError(
            "Each axis needs a value, widths above zero and no negative ridge."
        )
    task = _task(features, y, key=key, **{"centers": int(axes[0].max())} | options)
    if not isinstance(task.centers, int) and len(task.centers) < axes[0].max():
        raise ValueError(
            f"sizes go up to {axes[0].max()}, but centers has {len(task.centers)}."
        )
    masks = as_folds(folds, len(features), key)
    losses, outputs = jax.device_get(_grid(task, masks, *axes))
    if np.isnan(losses).all():
        raise ValueError(
            "No network could be fitted. Check the kernel, or use float64."
        )
    best = np.unravel_index(np.nan_to_num(losses, nan=np.inf).argmin(), losses.shape)
    size, width, ridge, budget = (
        axis[i].item() for axis, i in zip(axes, best, strict=True)
    )
    uses = np.asarray(masks.test).sum(0)[:, None]
    return Grid(
        size, width, ridge, budget, losses, outputs[best] / np.where(uses, uses, np.nan)
    )


def _task(features: Vec, y: ArrayLike, **options: Any) -> Task:
    return as_task(features, y, **(fit.__kwdefaults__ or {}) | options)


def _held_out(
    task: Task, values: Array, weights: Array, test: Array, folds: Folds
) -> tuple[Array, Array]:
    """Return a fold's share of the loss, and its outputs for the rows it holds out."""
    outputs = matmul(weights.T, values).T
    shares = test * task.weights / jnp.sum(folds.test * task.weights)
    return jnp.sum(matmul(shares, (outputs - task.y) ** 2)) / 2, test[:, None] * outputs


@eqx.filter_jit
def _cv_loss(task: Task, folds: Folds) -> Array:
    layer, seeds = task.seeds()
    used = jnp.ones(len(seeds), bool)
    start = Shape(task.start(layer, seeds, used), jnp.zeros((), seeds.dtype))

    def fold(train: Any, test: Any) -> Array:
        objective = task.objective(layer, task.weights * train, task.ridge, used)
        shape = objective.train(start, task.method)[0] if task.method.moves else start
        values = Layer.values(layer, shape)
        return _held_out(task, values, objective.exact_weights(values), test, folds)[0]

    return jax.vmap(fold)(folds.train, folds.test).sum()


@eqx.filter_jit
def _grid(
    task: Task, folds: Folds, sizes: Array, widths: Array, ridges: Array, budgets: Array
) -> tuple[Array, Array]:
    layer, seeds = task.seeds()
    masks = jnp.arange(len(seeds)) < sizes[:, None]
    starts = lax.map(lambda used: task.start(layer, seeds, used), masks)
    method, dtype = task.method, seeds.dtype

    def member(index: Array) -> tuple[Array, Array]:
        size, width, ridge, fold = index
        weights = task.weights * jnp.asarray(folds.train)[fold]
        objective = task.objective(
            layer, weights, ridges[ridge].astype(dtype), masks[size]
        )

        def train(shape: Shape, steps: Array) -> tuple[Shape, tuple]:
            limits = method.limits._replace(max_iter=steps)
            shape = objective.train(shape, method._replace(limits=limits))[0]
            values, test = objective.values(shape), jnp.asarray(folds.test)[fold]
            return shape, _held_out(
                task, values, objective.exact_weights(values), test, folds
            )

        start = Shape(starts[size], jnp.log(widths[width]).astype(dtype))
        return lax.scan(train, start, jnp.diff(budgets, prepend=0))[1]

    lengths = len(sizes), len(widths), len(ridges), len(folds.test)
    members = np.indices(lengths).reshape(4, -1).T
    most = max(_BATCH_ENTRIES // (len(seeds) * len(task.y)), 1)
    batch = max(b for b in range(1, most + 1) if len(members) % b == 0)
    results = lax.map(member, members, batch_size=batch)
    losses, outputs = (a.reshape(*lengths, *a.shape[1:]).sum(3) for a in results)
    return losses, outputs
