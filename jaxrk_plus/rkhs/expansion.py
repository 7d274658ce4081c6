"""The kernel expansion that every fitted model predicts with."""

import equinox as eqx
import jax.numpy as jnp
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


def _scores(features: Vec, coef: Array, inputs: object) -> Array:
    functions = features.combine(coef)
    if isinstance(inputs, Vec):
        return functions.inner(inputs).T
    return functions(inputs).T  # type: ignore[arg-type]
