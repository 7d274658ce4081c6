"""Inner products and norms of reduced points, computed through the tiled product."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxrk_plus._arrays import is_traced
from jaxrk_plus.kern import Kernel
from jaxrk_plus.linalg import Dense, Segments, product
from jaxrk_plus.reduce import Reduce, Take
from jaxrk_plus.reduce.base import lengths
from jaxrk_plus.reduce.linear import DiagonalReduce
from jaxrk_plus.reduce.plan import plan, transposed_matrix

_DIFFERENT = "The vectors belong to different spaces: their kernels differ"


def same_space(a: Kernel, b: Kernel) -> Kernel:
    """Return `a`, or raise if `b` differs; at run time, where values are traced."""
    leaves, others = jax.tree.leaves(a), jax.tree.leaves(b)
    if len({jax.tree.structure(a), jax.tree.structure(b)}) > 1:
        raise ValueError(f"{_DIFFERENT} ({a!r} and {b!r}).")
    for p, q in zip(leaves, others, strict=True):
        if p is q:
            continue
        # Passing through `jit` may have rounded one copy to float32.
        if is_traced((p, q)):
            differ = ~jnp.allclose(*lax.stop_gradient((p, q)), rtol=2e-7, atol=0)
            a = eqx.error_if(a, differ, f"{_DIFFERENT}.")
        elif not np.allclose(p, q, rtol=2e-7, atol=0):
            raise ValueError(f"{_DIFFERENT} ({a!r} and {b!r}).")
    return a


@eqx.filter_jit
def inner_products(
    kernel: Kernel,
    x: Float[Array, "n d"],
    y: Float[Array, "m d"] | None,
    left: Sequence[Reduce],
    right: Sequence[Reduce] | None,
) -> Float[Array, "a b"]:
    """Return A·k(x, y)·Bᵀ, where `None` means the same points or reductions again."""
    a = plan(x, left)
    b = a if right is None else plan(x if y is None else y, right)
    other = None if a.points is b.points else b.points
    result = product(kernel.pairwise, a.points, other, a.side, b.side)
    for axis, rest in enumerate((a.rest, b.rest)):
        for reduction in rest:
            result = reduction(result, axis)
    return result


@eqx.filter_jit
def squared_norms(
    kernel: Kernel, x: Float[Array, "n d"], reductions: Sequence[Reduce]
) -> Float[Array, " a"]:
    """Return the diagonal of A·k(x, x)·Aᵀ."""
    if not reductions:
        return kernel.paired(x, x)
    *first, last = reductions
    if isinstance(last, Take):
        return last(squared_norms(kernel, x, first))
    if isinstance(last, DiagonalReduce):
        return last(last(squared_norms(kernel, x, first)))
    points, side, rest = plan(x, reductions)
    if isinstance(side, Segments) and not rest:
        return _within_runs(kernel, points, side)
    if isinstance(side, Dense):
        weights = side.weights
        return jnp.sum(weights * product(kernel.pairwise, points, right=side), 0)

    def block(index: Array) -> Array:
        weights = transposed_matrix([*reductions, Take(index[None])], x)
        return jnp.sum(weights * product(kernel.pairwise, x, right=Dense(weights)))

    length = lengths(reductions, len(x))[-1]
    return lax.map(jax.checkpoint(block), jnp.arange(length), batch_size=1024)


def _within_runs(kernel: Kernel, x: Array, runs: Segments) -> Array:
    """Sum each run's own pairs, by pairing every point with those that follow it."""

    @jax.checkpoint
    def add(total: Array, lag: Array) -> tuple[Array, None]:
        y, weights, element = (
            jnp.roll(a, -lag, 0) for a in (x, runs.weights, runs.element)
        )
        paired = (element == runs.element) & (jnp.arange(len(x)) + lag < len(x))
        values = jnp.where(paired, weights * kernel.paired(x, y), 0)
        return total + jnp.where(lag == 0, 1, 2) * values, None

    total = lax.scan(add, jnp.zeros_like(runs.weights), jnp.arange(runs.longest))[0]
    return jax.ops.segment_sum(runs.weights * total, runs.element, len(runs), True)
