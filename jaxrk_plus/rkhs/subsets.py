"""Choosing a few elements that stand for many."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxrk_plus._arrays import as_count
from jaxrk_plus.linalg import matmul
from jaxrk_plus.linalg.lowrank import greedy_basis
from jaxrk_plus.rkhs.base import Vec, checked_vector
from jaxrk_plus.rkhs.gram import TiledGram


def herd(
    target: Vec, count: int, candidates: ArrayLike | Vec | None = None
) -> Int[Array, "len count"]:
    r"""Pick candidates one by one, so that their mean comes ever closer to `target`.

    Pick $t$ maximises $f(x) - k(x, x)/2t - \sum_{i<t} k(x_i, x)/t$, which lowers the
    MMD most. Picks may repeat.

    >>> from jaxrk_plus.kern import GaussianKernel
    >>> from jaxrk_plus.rkhs import FiniteVec
    >>> two_peaks = FiniteVec.element(GaussianKernel(1.0), [[0], [9]], [0.7, 0.3])
    >>> herd(two_peaks, 3).tolist()
    [[0, 1, 0]]

    Args:
        target: Elements $f$ whose weights sum to one, such as mean embeddings.
        count: The number of picks.
        candidates: Points, or a vector; by default, the atoms of `target`.

    Returns:
        For each element of `target`, the numbers of the candidates picked.
    """
    checked_vector(target, "target")
    if candidates is None:
        candidates = target._over(target._sources, ())
    elif not isinstance(candidates, Vec):
        candidates = target.embed(candidates)
    return _herd(
        target.inner(candidates), TiledGram(candidates), as_count(count, "count")
    )


@eqx.filter_jit
def _herd(values: Array, gram: TiledGram, count: int) -> Array:
    diagonal = gram.diag()

    def pick(repulsion: Array, t: Array) -> tuple[Array, Array]:
        best = jnp.argmax(values - (diagonal / 2 + repulsion) / t, 1)
        return repulsion + gram.columns(best).T, best

    return lax.scan(pick, jnp.zeros_like(values), jnp.arange(1, count + 1))[1].T


class InducingSet(NamedTuple):
    """The result of `inducing_set`.

    Attributes:
        weights: `features[mask].combine(weights.T)` is the projection of `features`.
        mask: Which elements are in the set.
        errors: Each element's squared distance from its projection.
    """

    weights: Float[Array, "n r"]
    mask: Bool[np.ndarray, " n"]
    errors: Float[Array, " n"]


def inducing_set(features: Vec, penalty: float) -> InducingSet:
    """Choose the few elements whose span comes closest to all of them.

    Elements join in the order of pivoted Cholesky, and the set is cut where the mean
    squared error plus `penalty` times its size is lowest. As that size depends on the
    values, this cannot run under `jit`.
    """
    if not (np.ndim(penalty) == 0 and 0 <= penalty < np.inf):
        raise ValueError(
            f"penalty must be a number that is not negative, not {penalty}."
        )
    gram = TiledGram(checked_vector(features, "features"))
    diagonal, rank = np.asarray(gram.diag()), min(32, len(features))
    while True:
        pivots, whitener = jax.device_get(greedy_basis(gram, rank))
        coordinates = matmul(gram.columns(pivots), whitener.T)
        explained = np.cumsum(np.mean(np.asarray(coordinates) ** 2, 0))
        cost = diagonal.mean() - explained + penalty * np.arange(1, rank + 1)
        size = int(cost.argmin()) + 1
        if (
            penalty * rank >= cost.min()
            or not whitener[-1].any()
            or rank == len(features)
        ):
            break
        rank = min(4 * rank, len(features))
    kept, order = coordinates[:, :size], np.argsort(pivots[:size])
    return InducingSet(
        matmul(kept, whitener[:size, order]),
        np.isin(np.arange(len(features)), pivots[:size]),
        jnp.maximum(diagonal - jnp.sum(kept**2, 1), 0),
    )
