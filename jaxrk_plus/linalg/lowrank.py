"""Low-rank approximations of a Gram matrix, by pivoted Cholesky."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrk_plus._arrays import as_count
from jaxrk_plus.constraints import Frozen
from jaxrk_plus.linalg.factor import cholesky, factorise, with_rounding_jitter
from jaxrk_plus.linalg.gram import Gram, LowRankGram
from jaxrk_plus.linalg.precision import fence, matmul

_MOST_GREEDY = 256  # Each greedy pivot costs a pass over the whole factor.
_CANDIDATES = 8  # Rows considered for each pivot beyond that.
_ROUNDS = 8


class PivotedGram(LowRankGram):
    """The Gram matrix of the elements' projections on the span of the `pivots`.

    Row i of `whitener` holds the weights, on the pivots, of the orthonormal element
    that column i of `factor` belongs to.
    """

    pivots: Int[Array, " r"] = eqx.field()
    whitener: Float[Array, "r r"] = eqx.field(metadata={"constraint": Frozen})


@eqx.filter_jit
def pivoted_cholesky(
    gram: Gram, rank: int, *, keep_diagonal: bool = False
) -> PivotedGram:
    """Approximate `gram` from `rank` of its columns, each little explained by the rest.

    Up to 256 are chosen greedily, and more are drawn in blocks. It costs O(n·rank²),
    and is differentiable at the pivots chosen. If `gram` has a lower rank, the spare
    columns of the factor are zero or negligible.

    Args:
        gram: The matrix to approximate.
        rank: The number of columns.
        keep_diagonal: Whether to add what the true diagonal has left over.
    """
    rank = min(as_count(rank, "rank"), len(gram))
    pivots, whitener = (greedy_basis if rank <= _MOST_GREEDY else _drawn)(gram, rank)
    factor = matmul(gram.columns(pivots), whitener.T)
    remainder = jnp.maximum(gram.diag() - fence(jnp.sum(factor**2, 1)), 0)
    return PivotedGram(factor, remainder * keep_diagonal, pivots, whitener)


def _drawn(gram: Gram, rank: int) -> tuple[Int[Array, " r"], Float[Array, "r r"]]:
    pool = np.random.default_rng(0).permutation(len(gram))[: _CANDIDATES * rank]
    some = jnp.asarray(pool, jnp.int32)
    chosen = random_pivots(jax.random.key(0), gram.take(some), some >= 0, rank)
    corner = with_rounding_jitter(gram.block(some[chosen], some[chosen]))[0]
    return some[chosen], factorise(corner).whiten(jnp.eye(rank, dtype=corner.dtype))


def random_pivots(
    key: PRNGKeyArray, gram: Gram, usable: Bool[Array, " n"], count: int
) -> Int[Array, " count"]:
    """Draw `usable` rows in blocks, in proportion to what earlier ones leave over."""
    gram, size = lax.stop_gradient(gram), -(-count // _ROUNDS)
    diagonal = gram.diag()
    n, dtype = len(diagonal), diagonal.dtype
    noise = 16 * count * jnp.finfo(dtype).eps * diagonal.mean() + 1e-30

    def pick(state: tuple, step: tuple) -> tuple:
        (factor, left, free), (start, key) = state, step
        pivots = draw_rows(key, free * jnp.maximum(left, noise), size)
        rows = gram.block(pivots, jnp.arange(n)) - matmul(factor[pivots], factor.T)
        corner = rows[:, pivots] + noise * jnp.eye(size, dtype=dtype)
        rows = jnp.nan_to_num(factorise(corner).whiten(rows))
        factor = lax.dynamic_update_slice_in_dim(factor, rows.T, start, 1)
        return (factor, left - jnp.sum(rows**2, 0), free.at[pivots].set(False)), pivots

    start = jnp.zeros((n, _ROUNDS * size), dtype), diagonal, usable
    steps = size * jnp.arange(_ROUNDS), jax.random.split(key, _ROUNDS)
    return lax.scan(pick, start, steps)[1].ravel()[:count]


def draw_rows(key: PRNGKeyArray, weights: Array, count: int) -> Int[Array, " count"]:
    """Draw without replacement. Rows of weight zero come last."""
    noise = jax.random.gumbel(key, weights.shape, jnp.float32)
    return lax.top_k(
        jnp.log(lax.stop_gradient(weights)).astype(jnp.float32) + noise, count
    )[1]


@eqx.filter_jit
def greedy_basis(
    gram: Gram, rank: int, key: PRNGKeyArray | None = None
) -> tuple[Int[Array, " r"], Float[Array, "r r"]]:
    """Return the pivots of `pivoted_cholesky`, and an orthonormal basis of their span.

    Row i holds basis element i's weights on the pivots up to i. Rows beyond the rank
    of `gram` are zero. With a `key`, each pivot is drawn in proportion to what is left
    of its diagonal. That follows the bulk of the data, and not its outliers (Chen,
    Epperly, Tropp and Webber, 2022).
    """
    pivots, live = _pivots(lax.stop_gradient(gram), rank, key)
    corner = jnp.where(
        live[:, None] & live, gram.columns(pivots)[pivots], jnp.diag(~live)
    )
    return pivots, cholesky(corner).whiten(jnp.diag(live).astype(corner.dtype))


def _pivots(
    gram: Gram, rank: int, key: PRNGKeyArray | None
) -> tuple[Int[Array, " r"], Bool[Array, " r"]]:
    diagonal = gram.diag()
    noise = (16 + rank) * jnp.finfo(diagonal.dtype).eps * diagonal.max()
    draws = None if key is None else jax.random.uniform(key, (rank,), jnp.float32)

    def pick(state: tuple[Array, Array], j: Array) -> tuple[tuple, tuple]:
        rows, left = state
        pivot = jnp.argmax(left)
        if draws is not None:
            reach = jnp.cumsum(jnp.where(left > noise, left, 0))
            pivot = jnp.argmax(reach > draws[j] * reach[-1])
        live = left[pivot] > noise
        row = gram.columns(pivot[None])[:, 0] - matmul(rows[:, pivot], rows)
        row = jnp.where(live, row * lax.rsqrt(left[pivot]), 0)
        return (rows.at[j].set(row), left - row**2), (pivot, live)

    rows = jnp.zeros((rank, len(diagonal)), diagonal.dtype)
    return lax.scan(pick, (rows, diagonal), jnp.arange(rank))[1]
