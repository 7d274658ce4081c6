"""The kernel expansion that every fitted model predicts with."""

from dataclasses import replace
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxrk_plus.kern.points import as_points
from jaxrk_plus.linalg import Gram, PivotedGram, matmul
from jaxrk_plus.rkhs.base import Vec
from jaxrk_plus.rkhs.gram import Features
from jaxrk_plus.rkhs.linear import is_sparse_linear, on_atoms, on_slopes


class Expansion(eqx.Module):
    r"""The functions $f_j = b_j + \sum_i \alpha_{ij}\phi_i$, one for each output.

    Args:
        features: The elements $\phi_i$: one vector, or one for each output. If it is
            only their Gram operator, inputs are the m × n kernel matrix of new rows, as
            anything that has `@`.
        coef: $\alpha$.
        bias: $b$.
    """

    features: Features | Gram
    coef: Float[Array, "n c"]
    bias: Float[Array, " c"]

    def __call__(self, inputs: ArrayLike | Features) -> Float[Array, "m c"]:
        """Return the scores of points, of a vector, or of a vector for each output."""
        if not isinstance(self.features, list | tuple):
            return _scores(self.features, self.coef, inputs) + self.bias
        listed = isinstance(inputs, list | tuple) and isinstance(inputs[0], Vec)
        each = inputs if listed else [inputs] * len(self.features)
        jobs = zip(self.features, self.coef.T, each, strict=True)  # type: ignore[arg-type]
        return jnp.hstack([_scores(f, a[:, None], x) for f, a, x in jobs]) + self.bias

    def reduced(self) -> Self:
        """@private Return the functions on as few elements as their form allows."""
        if not isinstance(self.features, list | tuple):
            features, coef = _fewest(self.features, self.coef)
            return replace(self, features=features, coef=coef)
        pairs = zip(self.features, self.coef.T, strict=True)
        parts = [_fewest(features, coef[:, None]) for features, coef in pairs]
        if len({len(coef) for _, coef in parts}) > 1:
            return self
        vectors, coefs = zip(*parts, strict=True)
        return replace(self, features=vectors, coef=jnp.hstack(coefs))


class MixedExpansion(Expansion):
    """Outputs that are `mixing` times the functions, before the bias is added."""

    mixing: Float[Array, "c p"]

    def __call__(self, inputs: ArrayLike | Features) -> Float[Array, "m c"]:
        functions = Expansion(self.features, self.coef, jnp.zeros((), self.coef.dtype))
        return matmul(functions(inputs), self.mixing.T) + self.bias


def as_queries(features: Vec, inputs: ArrayLike | Vec) -> Vec:
    """Return points, or a vector, as a vector in the space of `features`."""
    return inputs if isinstance(inputs, Vec) else features.embed(inputs)


def _fewest(features: Any, coef: Array) -> tuple[Any, Array]:
    if isinstance(features, Vec) and len(features) > features.n_atoms:
        coef = on_atoms(features, coef)
        features = features._over(features._sources, ())
    return on_slopes(features, coef) if is_sparse_linear(features) else (features, coef)


def _scores(features: Any, coef: Array, inputs: Any) -> Array:
    if isinstance(features, Gram):
        return _through(features, coef, inputs)
    if is_sparse_linear(features):
        features, coef = eqx.filter_jit(on_slopes)(features, coef)
    functions = features.combine(coef)
    if isinstance(inputs, Vec):
        return functions.inner(inputs).T
    return functions(inputs).T


def _through(gram: Gram, coef: Array, cross: Any) -> Array:
    if isinstance(cross, list | tuple) or hasattr(cross, "__array__"):
        cross = as_points(cross, "inputs")
        if gram.mixes or eqx.filter_eval_shape(gram.diag).ndim > 1:
            raise ValueError(
                "The classes have different kernels, so one matrix cannot stand for "
                "new rows. Call the model on an object whose `@` gives their scores."
            )
    if isinstance(gram, PivotedGram):  # New rows are projected, as the old ones were.
        weights = matmul(gram.whitener.T, matmul(gram.factor.T, coef))
        coef = jnp.zeros_like(coef).at[gram.pivots].add(weights)
    if getattr(cross, "shape", (len(coef),))[-1] != len(coef):
        raise ValueError(
            "A model fitted on a Gram operator takes the kernel matrix of new rows "
            f"with all {len(coef)} training rows, but got shape {cross.shape}."
        )
    with jax.default_matmul_precision("highest"):
        return jnp.asarray(cross @ coef)
