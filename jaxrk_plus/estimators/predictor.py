"""A fitted model's predictions, from NumPy to NumPy."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float
from scipy.sparse import csr_array

from jaxrk_plus._arrays import in_dtype
from jaxrk_plus.estimators.columns import as_dense, rescaled
from jaxrk_plus.estimators.inputs import Inputs
from jaxrk_plus.estimators.layout import (
    Bags,
    Layout,
    Points,
    as_pytree,
    in_space_of,
    kernel_of,
)
from jaxrk_plus.kern.base import check_domain
from jaxrk_plus.kern.rows import Rows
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
    sparse: bool = eqx.field(static=True)  # The form that it takes points in.

    def __init__(
        self, model: Expansion, shift: Any, scale: Any, dtype: Any, sparse: bool
    ) -> None:
        slim = jax.tree.map(
            lambda node: node.for_queries() if isinstance(node, Rows) else node,
            jax.device_get(model),
            is_leaf=lambda node: isinstance(node, Rows),
        )
        self.expansion = in_dtype(slim, dtype)
        self.shift, self.scale, self.sparse = shift, scale, sparse

    def __call__(
        self,
        inputs: Inputs,
        query: Query = Expansion.__call__,
        *,
        jointly: bool = False,
    ) -> Float[np.ndarray, "m ..."]:
        """Answer `query` in batches or, if the rows interact, for all at once."""
        dtype, (points, layout, count, _) = self.expansion.coef.dtype, inputs
        if jointly or not (layout.plain or isinstance(layout, Bags)):
            batches: Iterable = [(points, layout)]
        else:
            batches = _batches(points, layout, count)
        with jax.enable_x64(dtype == np.float64):
            model, question = self._on_device(), _Flat.of(query)
            # Plain batches share one layout, which is slow to flatten again and again.
            flat = _Flat.of(layout) if layout.plain else None
            pending = [
                _answer(
                    model,
                    question,
                    as_pytree(self.scaled(p), True),
                    flat or _Flat.of(s),
                )
                for p, s in batches
            ]
            results = np.concatenate(pending, dtype=float)[:count]
        if not (finite := np.isfinite(results).reshape(count, -1).all(1)).all():
            raise ValueError(
                f"The kernel is not finite in {dtype} at row {finite.argmin()} of X; "
                "check its size and units."
            )
        return results

    def scaled(self, points: Points) -> Points:
        """Check `points`, and take them to the columns that the model was fitted on."""
        dtype = self.expansion.coef.dtype
        points = csr_array(points) if self.sparse else as_dense(points)
        with np.errstate(over="ignore"):
            points = rescaled(points, self.shift, self.scale, dtype)
        values = points.data if self.sparse else points
        np.clip(values, np.finfo(dtype).min, np.finfo(dtype).max, out=values)
        first = jax.tree.leaves(self.expansion.features, _is_vector)[0]
        check_domain(kernel_of(first), points)
        return points

    def _on_device(self) -> "_Flat":
        """Copy the model to the device once. The copy is no part of a pickle."""
        if id(self) not in _COPIES:
            _COPIES[id(self)] = jax.device_put(_Flat.of(self.expansion))
            weakref.finalize(self, _COPIES.pop, id(self), None)
        return _COPIES[id(self)]


@jax.tree_util.register_dataclass
@dataclass
class _Flat:
    """A pytree as a list of arrays, which `jit` takes in microseconds."""

    arrays: list
    rest: tuple = field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Any) -> "_Flat":
        leaves, structure = jax.tree.flatten(tree)
        arrays, others = eqx.partition(leaves, eqx.is_array)
        return cls(arrays, (structure, *others))

    def restored(self) -> Any:
        structure, *others = self.rest
        return structure.unflatten(eqx.combine(self.arrays, others))


_COPIES: dict[int, _Flat] = {}


def _batches(points: np.ndarray, layout: Layout, count: int) -> Iterable[tuple]:
    def batch(index: np.ndarray) -> tuple:
        size = next(size for size in _BATCHES if size >= len(index))
        if layout.plain and size == len(index):
            return points[index[0] : index[0] + size], layout
        some, part = layout.take(points, index)
        return part.padded(some, len(index), size)

    return map(
        batch, np.split(np.arange(count), range(_BATCHES[-1], count, _BATCHES[-1]))
    )


@jax.jit
def _answer(model: _Flat, query: _Flat, points: Any, layout: _Flat) -> Array:
    expansion = model.restored()
    queries = jax.tree.map(
        lambda features: in_space_of(features, points, layout.restored()),
        expansion.features,
        is_leaf=_is_vector,
    )
    return query.restored()(expansion, queries)


def _is_vector(node: Any) -> bool:
    return isinstance(node, Vec)
