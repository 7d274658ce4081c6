"""Sequential minimal optimisation on a stored matrix (Fan, Chen and Lin, 2005)."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxrk_plus.models.svm.dual import Box

_BETWEEN_CHECKS = 16


def smo(
    gram: Float[Array, "q q"],
    box: Box,
    coef: Float[Array, " q"],
    slack: Float[Array, " q"],
    tol: Array,
    max_steps: Array,
) -> tuple[Float[Array, " q"], Float[Array, " q"], Int[Array, ""]]:
    """Move pairs of variables until the KKT gap is within `tol`.

    Returns:
        The new `coef` and `slack`, and the number of steps.
    """
    diagonal, index = jnp.diagonal(gram), np.arange(len(gram), dtype=np.int32)
    info = jnp.finfo(gram.dtype)
    flat = info.eps * diagonal.max() + 1e-20  # The least curvature that is believed.

    def step(coef: Array, slack: Array, floor: Array) -> tuple[Array, Array]:
        i = _argmax(jnp.where(coef < box.high, slack - floor, 0))
        first, top = _at(gram, i), _at(slack, i)
        # The partner is the one with which the objective would fall the most.
        excess = jnp.where(coef > box.low, jnp.maximum(top - slack, 0), 0)
        curvature = jnp.maximum(_at(diagonal, i) + diagonal - 2 * first, flat)
        j = _argmax(excess**2 / curvature)

        up, down = _at(box.high, i) - _at(coef, i), _at(coef, j) - _at(box.low, j)
        bend = _at(diagonal, i) + _at(diagonal, j) - 2 * _at(first, j)
        wanted = jnp.maximum(top - _at(slack, j), 0) / jnp.maximum(bend, flat)
        t = jnp.minimum(wanted, jnp.minimum(up, down))
        # A variable that reaches its bound must land on it exactly.
        coef = jnp.where(index == i, jnp.where(t >= up, box.high, coef + t), coef)
        coef = jnp.where(index == j, jnp.where(t >= down, box.low, coef - t), coef)
        return coef, slack - t * (first - _at(gram, j))

    def run(state: tuple) -> tuple:
        coef, slack, (top, bottom), steps = state
        count = jnp.minimum(min(_BETWEEN_CHECKS, len(gram) // 2), max_steps - steps)
        floor = bottom - (top - bottom)
        coef, slack = lax.fori_loop(
            0, count, lambda _, s: step(s[0], s[1], floor), (coef, slack)
        )
        return coef, slack, box.extremes(coef, slack), steps + count

    coef, slack, _, steps = lax.while_loop(
        lambda state: (state[2][0] - state[2][1] > tol) & (state[3] < max_steps),
        run,
        (coef, slack, box.extremes(coef, slack), jnp.int32(0)),
    )
    return coef, slack, steps


def _argmax(values: Array) -> Array:
    """Find about the largest positive value, by a plain maximum, which is quicker.

    Positive floats are ordered like their bits, so the last bits can carry the index.
    """
    mask = (1 << (len(values) - 1).bit_length()) - 1
    bits = lax.bitcast_convert_type(values.astype(jnp.float32), jnp.int32)
    return jnp.max(bits & ~mask | np.arange(len(values), dtype=np.int32)) & mask


def _at(array: Array, i: Array) -> Array:
    return lax.dynamic_index_in_dim(array, i, 0, False, allow_negative_indices=False)
