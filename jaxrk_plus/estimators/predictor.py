"""A fitted model's predictions, from NumPy to NumPy."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from jaxrk_plus._arrays import in_dtype
from jaxrk_plus.estimators.columns import rescaled
from jaxrk_plus.estimators.inputs import Inputs
from jaxrk_plus.estimators.layout import Bags, Layout, in_space_of, kernel_of
from jaxrk_plus.kern.base import check_domain
from jaxrk_plus.rkhs import Expansion, Vec

# Batches are padded to one of these sizes, so that few programs are ever compiled.
_BATCHES = (4, 16, 64, 256, 1024)

# A function of the model and a vector, with one row of results for each element.
Query = Callable[[Any, Any], Array]


class Predictor(eqx.Module):
    """A model held in NumPy, so it pickles whole whatever JAX's settings are."""

    expansion: Expansion
    shift: Any
    scale: Any

    def __init__(self, model: Expansion, shift: Any, scale: Any, dtype: Any) -> None:
        self.expansion = in_dtype(jax.device_get(model), dtype)
        self.shift, self.scale = shift, scale

    def __call__(
        self,
        inputs: Inputs,
        query: Query = Expansion.__call__,
        *,
        jointly: bool = False,
    ) -> Float[np.ndarray, "m ..."]:
        """Answer `query` in batches or, if the rows interact, for all at once."""
        dtype, (points, layout, count, _) = self.expansion.coef.dtype, inputs
        points = self.scaled(points)
        if jointly or not (layout.plain or isinstance(layout, Bags)):
            batches = [(points, layout)]
        else:
            batches = _batches(points, layout, count)
        with jax.enable_x64(dtype == np.float64):
            model = (
                jax.device_put(self.expansion) if len(batches) > 1 else self.expansion
            )
            pending = [_answer(query, model, p.astype(dtype), s) for p, s in batches]
            results = np.concatenate(pending, dtype=float)[:count]
        if not (finite := np.isfinite(results).reshape(count, -1).all(1)).all():
            raise ValueError(
                f"The kernel is not finite in {dtype} at row {finite.argmin()} of X; "
                "check its size and units."
            )
        return results

    def scaled(self, points: np.ndarray) -> np.ndarray:
        """Check `points`, and take them to the columns that the model was fitted on."""
        limit = np.finfo(self.expansion.coef.dtype).max
        with np.errstate(over="ignore"):
            points = rescaled(points, self.shift, self.scale)
        np.clip(points, -limit, limit, out=points)
        first = jax.tree.leaves(self.expansion.features, _is_vector)[0]
        check_domain(kernel_of(first), points)
        return points


def _batches(points: np.ndarray, layout: Layout, count: int) -> list[tuple]:
    def batch(index: np.ndarray) -> tuple:
        size = next(size for size in _BATCHES if size >= len(index))
        some, part = layout.take(points, index)
        return part.padded(some, len(index), size)

    return list(
        map(batch, np.split(np.arange(count), range(_BATCHES[-1], count, _BATCHES[-1])))
    )


@eqx.filter_jit
def _answer(query: Query, model: Expansion, points: Any, layout: Layout) -> Array:
    queries = jax.tree.map(
        lambda features: in_space_of(features, points, layout),
        model.features,
        is_leaf=_is_vector,
    )
    return query(model, queries)


def _is_vector(node: Any) -> bool:
    return isinstance(node, Vec)
