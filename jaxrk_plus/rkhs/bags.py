"""Bags of points as RKHS elements."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Float, Int

from jaxrk_plus._arrays import is_traced
from jaxrk_plus.kern import Kernel, NestedKernel, ScaledKernel
from jaxrk_plus.kern.points import as_points
from jaxrk_plus.reduce import SparseReduce
from jaxrk_plus.rkhs.vector import FiniteVec


def embed_bags(kernel: Kernel, bags: Iterable[ArrayLike]) -> FiniteVec:
    r"""Return one element for each bag of points, ready to be the input of any model.

    With a kernel on points, the elements are the bags' mean embeddings. With a
    `NestedKernel`, they are its outer kernel at those; an outer Gaussian gives
    $\exp(-\mathrm{MMD}^2 / 2\ell^2)$.

    >>> from jaxrk_plus.kern import LinearKernel
    >>> embed_bags(LinearKernel(), [[[1.0], [3.0]], [[5.0]]]).inner().tolist()
    [[4.0, 10.0], [10.0, 25.0]]

    Args:
        kernel: A kernel on points, or a `NestedKernel`.
        bags: Arrays shaped (points, d), of any lengths.
    """
    points, sizes = stack_bags(bags, "bags")
    average = [SparseReduce.from_sizes(sizes)]
    if levels := nested_levels(kernel):
        return FiniteVec(levels[1], FiniteVec(levels[0], points, average))
    return FiniteVec(kernel, points, average)


def stack_bags(
    bags: Iterable[ArrayLike], name: str
) -> tuple[Float[Any, "n d"], Int[np.ndarray, " m"]]:
    """Return the points of all bags in one array, and the size of each bag."""
    given = list(bags)
    arrays = [as_points(bag, f"Bag {i} of {name}") for i, bag in enumerate(given)]
    if len({tuple(bag.columns) for bag in given if hasattr(bag, "columns")}) > 1:
        raise ValueError(
            f"The frames in {name} must have the same columns, in one order."
        )
    if not arrays:
        raise ValueError(f"{name} must hold at least one bag.")
    for i, array in enumerate(arrays):
        if len(array) == 0 or array.shape[1] != arrays[0].shape[1]:
            raise ValueError(
                f"Bag {i} of {name} has shape {array.shape}, but each bag needs at "
                f"least one point with {arrays[0].shape[1]} columns."
            )
    xp: Any = jnp if is_traced(arrays) else np
    return xp.vstack(arrays), np.array([len(array) for array in arrays])


def nested_levels(kernel: Kernel) -> tuple[Kernel, Kernel] | None:
    """Return the inner and outer kernel, if `kernel` is a scaled or plain nest."""
    if isinstance(kernel, NestedKernel):
        return kernel.inner, kernel.outer
    if isinstance(kernel, ScaledKernel) and (levels := nested_levels(kernel.kernel)):
        return levels[0], ScaledKernel(levels[1], kernel.amplitude)
    if any(isinstance(k, NestedKernel) for k in _terms(kernel)):
        raise ValueError(
            f"A NestedKernel on bags cannot be part of another, as in {kernel!r}. "
            "Combine kernels inside it, or combine the vectors with CombVec."
        )
    return None


def _terms(kernel: Kernel) -> list:
    return jax.tree.leaves(kernel, lambda node: isinstance(node, NestedKernel))
