"""A fitted model's scores, from NumPy to NumPy."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxrk_plus.estimators.sample import in_dtype
from jaxrk_plus.reduce import Reduce
from jaxrk_plus.rkhs import Expansion, FiniteVec

# Batches are padded to one of these sizes, so that few programs are ever compiled.
_BATCHES = (4, 16, 64, 256, 1024)


class Predictor(eqx.Module):
    """An expansion held in NumPy, so it pickles whole whatever JAX's settings are."""

    expansion: Expansion
    shift: Any
    scale: Any

    def __init__(self, model: Expansion, shift: Any, scale: Any, dtype: Any) -> None:
        expansion = Expansion(model.features, model.coef, model.bias)
        self.expansion = in_dtype(jax.device_get(expansion), dtype)
        self.shift, self.scale = shift, scale

    def __call__(
        self, points: Float[np.ndarray, "m d"], reduce: tuple[Reduce, ...]
    ) -> Float[np.ndarray, "m c"]:
        dtype = self.expansion.coef.dtype
        limit = np.finfo(dtype).max
        with np.errstate(over="ignore"):
            points = np.clip((points - self.shift) / self.scale, -limit, limit).astype(
                dtype
            )
        with jax.enable_x64(dtype == np.float64):
            if reduce:
                scores = np.asarray(_scores(self.expansion, points, reduce), float)
            else:
                expansion = (
                    jax.device_put(self.expansion)
                    if len(points) > _BATCHES[-1]
                    else self.expansion
                )
                starts = range(0, len(points), _BATCHES[-1])
                batches = (_padded(points[i : i + _BATCHES[-1]]) for i in starts)
                pending = [_scores(expansion, batch, ()) for batch in batches]
                scores = np.concatenate(pending, dtype=float)[: len(points)]
        if not np.isfinite(scores).all():
            raise ValueError(
                f"The kernel is not finite in {dtype} at row "
                f"{np.isfinite(scores).all(1).argmin()} of X; check its size and units."
            )
        return scores


def _padded(batch: np.ndarray) -> np.ndarray:
    size = next(size for size in _BATCHES if size >= len(batch))
    return batch[np.arange(size) % len(batch)]


@eqx.filter_jit
def _scores(
    expansion: Expansion, points: ArrayLike, reduce: tuple[Reduce, ...]
) -> Array:
    def embedded(features: FiniteVec) -> FiniteVec:
        return FiniteVec(features.k, points, reduce)

    return expansion(
        jax.tree.map(
            embedded, expansion.features, is_leaf=lambda v: isinstance(v, FiniteVec)
        )
    )
