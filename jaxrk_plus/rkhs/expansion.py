"""The kernel expansion that every fitted model predicts with."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxrk_plus.rkhs.base import Vec
from jaxrk_plus.rkhs.gram import Features


class Expansion(eqx.Module):
    r"""The functions $f_j = b_j + \sum_i \alpha_{ij}\phi_i$, one for each output.

    Args:
        features: The elements $\phi_i$: one vector, or one for each output.
        coef: $\alpha$.
        bias: $b$.
    """

    features: Features
    coef: Float[Array, "n c"]
    bias: Float[Array, " c"]

    def __call__(self, inputs: ArrayLike | Features) -> Float[Array, "m c"]:
        """Return the scores of points, of a vector, or of a vector for each output."""
        if isinstance(self.features, Vec):
            return _scores(self.features, self.coef, inputs) + self.bias
        listed = isinstance(inputs, list | tuple) and isinstance(inputs[0], Vec)
        each = inputs if listed else [inputs] * len(self.features)
        jobs = zip(self.features, self.coef.T, each, strict=True)  # type: ignore[arg-type]
        return jnp.hstack([_scores(f, a[:, None], x) for f, a, x in jobs]) + self.bias


def as_queries(features: Vec, inputs: ArrayLike | Vec) -> Vec:
    """Return points, or a vector, as a vector in the space of `features`."""
    return inputs if isinstance(inputs, Vec) else features.embed(inputs)


def in_blocks(answer: Callable[[Vec], Array], queries: Vec, size: int) -> Array:
    """Return `answer(queries)`, which has a row for each, from `size` at a time."""
    m = len(queries)
    if m <= size:
        return answer(queries)
    blocks = jnp.arange(m + -m % size).reshape(-1, size) % m
    rows = lax.map(jax.checkpoint(lambda index: answer(queries[index])), blocks)
    return rows.reshape(-1, *rows.shape[2:])[:m]


def _scores(features: Vec, coef: Array, inputs: object) -> Array:
    functions = features.combine(coef)
    if isinstance(inputs, Vec):
        return functions.inner(inputs).T
    return functions(inputs).T  # type: ignore[arg-type]
