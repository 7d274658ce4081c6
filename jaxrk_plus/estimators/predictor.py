"""A fitted model's predictions, from NumPy to NumPy."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float
from scipy.sparse import csr_array, issparse

from jaxrk_plus._arrays import in_dtype
from jaxrk_plus.estimators.inputs import Inputs
from jaxrk_plus.estimators.layout import (
    Bags,
    Layout,
    Points,
    as_pytree,
    in_space_of,
    kernel_of,
)
from jaxrk_plus.estimators.tables import as_dense, rescaled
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
        # Sparse rows may be written out, so they are scaled a batch at a time.
        later = self.sparse or issparse(points)
        points = points if later else self.scaled(points)

        def ready(some: Points) -> Any:
            return as_pytree(self.scaled(some), coarse=True) if later else some

        with jax.enable_x64(dtype == np.float64):
            model, question = self._on_device(), _Flat.of(query)
            pending = [
                _answer(model, question, ready(some), part)
                for some, part in _batches(points, layout, count, jointly)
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
            # Once it has freed a block this large, glibc keeps smaller ones for reuse.
            # Otherwise each batch faults its pages in anew, and takes thrice as long.
            np.empty(30 * 2**20, np.uint8)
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


def _batches(
    points: Points, layout: Layout, count: int, jointly: bool
) -> Iterator[tuple[Points, _Flat]]:
    plain, flat = layout.plain, _Flat.of(layout)
    if jointly or not (plain or isinstance(layout, Bags)):
        yield points, flat
        return
    for start in range(0, count, _BATCHES[-1]):
        length = min(count - start, _BATCHES[-1])
        size = next(size for size in _BATCHES if size >= length)
        if not plain:
            some, part = layout.take(points, start + np.arange(length))
            some, part = part.padded(some, length, size)
            yield some, _Flat.of(part)
        elif size == length:  # Modules are slow to build, so these share their layout.
            yield points[start : start + size], flat
        else:
            yield points[start + np.arange(size) % length], flat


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
