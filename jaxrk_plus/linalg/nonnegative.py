"""Convex problems over weights that may not be negative.

A smooth kernel makes them very ill-conditioned and their solutions sparse, which suits
active-set methods. So SciPy solves them on the host, in float64, and derivatives come
from the optimality condition on the weights that are positive.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxrk_plus.linalg.precision import matmul


@partial(jax.jit, static_argnums=2)
def nearest_nonnegative(
    gram: Float[Array, "n n"], rows: Float[Array, "m n"], support: int | None
) -> Float[Array, "m n"]:
    """For each row a, minimise (b - a)ᵀ·gram·(b - a) over b ≥ 0.

    With `support`, at most that many entries are positive, and they are found greedily.
    """
    noise = float(jnp.finfo(gram.dtype).eps)
    found = _on_host(partial(_project, support=support, noise=noise), rows, gram, rows)

    def differentiable(pair: tuple[Array, Array]) -> Array:
        a, b = pair
        kept = jnp.all((a > 0) == (b > 0)) & jnp.all(a >= 0)
        # A row that is kept may have a singular system, so give it a trivial one.
        return _on_support(lambda w: jnp.where(kept, w - a, matmul(gram, w - a)), b)

    return lax.map(differentiable, (rows, found))


@jax.jit
def likeliest_mixture(gram: Float[Array, "n n"]) -> Float[Array, " n"]:
    """Maximise Σ log(gram·a) over the simplex, for a matrix with no negative entry."""
    found = _on_host(_maximise_likelihood, gram[0], gram)
    return _on_support(lambda a: matmul(1 / matmul(gram, a), gram) - len(gram), found)


@jax.jit
def flattest_mixture(gram: Float[Array, "n n"]) -> Float[Array, " n"]:
    """Minimise Σ |gram·a - 1| over a ≥ 0, then scale a to sum to one."""
    found = _on_host(_flatten, gram[0], gram)
    # At a vertex, as many sums equal 1 as there are positive weights.
    fixed = lax.stop_gradient(gram)
    ranks = jnp.argsort(jnp.argsort(jnp.abs(matmul(fixed, found) - 1)))
    exact = jnp.argsort(ranks >= jnp.count_nonzero(found))
    partner = exact[jnp.argsort(jnp.argsort(found == 0))]
    weights = _on_support(lambda a: matmul(gram, a)[partner] - 1, found)
    return weights / weights.sum()


def _on_support(condition: Callable[[Array], Array], found: Array) -> Array:
    """Return `found`, moving so that `condition` stays zero wherever it is positive."""

    def solve(linear: Callable, b: Array) -> Array:
        return jnp.linalg.solve(jax.jacfwd(linear)(found), b)

    return lax.custom_root(
        lambda w: jnp.where(found > 0, condition(w), w), found, lambda _, w: w, solve
    )


def _on_host(function: Callable[..., np.ndarray], like: Array, *arrays: Array) -> Array:
    """Call `function` on NumPy's float64, for a result shaped and typed as `like`."""
    dtype = like.dtype

    # Values travel as bytes, because `jax.enable_x64` does not reach the callback.
    def call(*raw: Array) -> np.ndarray:
        inputs = (np.asarray(r).view(dtype)[..., 0].astype(float) for r in raw)
        return np.ascontiguousarray(function(*inputs), dtype)[..., None].view(np.uint8)

    raw = (lax.bitcast_convert_type(lax.stop_gradient(a), np.uint8) for a in arrays)
    shape = jax.ShapeDtypeStruct((*like.shape, dtype.itemsize), np.uint8)
    result = jax.pure_callback(call, shape, *raw, vmap_method="sequential")
    return lax.bitcast_convert_type(result, dtype)


def _nnls(matrix: np.ndarray, target: np.ndarray) -> np.ndarray:
    from scipy.optimize import nnls  # Slow to import.

    return nnls(matrix, target, maxiter=100 * matrix.shape[1])[0]


def _project(
    gram: np.ndarray, rows: np.ndarray, support: int | None, noise: float
) -> np.ndarray:
    from scipy.linalg.lapack import dpstrf

    if not (np.isfinite(gram).all() and np.isfinite(rows).all()):
        return np.full_like(rows, np.nan)
    # A factor with only as many rows as the numerical rank makes each solve cheap.
    upper, order, rank, _ = dpstrf(gram, tol=16 * noise * gram.diagonal().max())
    factor = np.triu(upper[:rank])[:, np.argsort(order)]

    def project(a: np.ndarray) -> np.ndarray:
        b = a if a.min() >= 0 else _nnls(factor, factor @ a)
        if support is None or np.count_nonzero(b) <= support:
            return b
        return _greedy(factor, factor @ a, support)

    return np.array([project(a) for a in rows])


def _greedy(factor: np.ndarray, target: np.ndarray, support: int) -> np.ndarray:
    """Add the column that helps most and refit, until `support` of them are in use."""
    b, norms = np.zeros(factor.shape[1]), np.linalg.norm(factor, axis=0) + 1e-300
    for _ in range(4 * support):
        gain = np.where(b > 0, 0, (target - factor @ b) @ factor / norms)
        if np.count_nonzero(b) == support or gain.max() <= 0:
            break
        used = np.append(np.flatnonzero(b), gain.argmax())
        b[used] = _nnls(factor[:, used], target)
    return b


def _maximise_likelihood(gram: np.ndarray) -> np.ndarray:
    """The constrained Newton method of Wang (JRSS B 69, 2007); NaN if it fails."""
    n = len(gram)
    a = np.full(n, 1 / n)
    for _ in range(200 if gram.min() >= 0 and gram.diagonal().min() > 0 else 0):
        density = gram @ a
        ratios = gram / density[:, None]
        if ratios.mean(0).max() <= 1 + 1e-7:
            return a
        proposal = _nnls(np.vstack([ratios - 2, np.ones(n)]), np.eye(1, n + 1, n)[0])
        step = proposal / proposal.sum() - a
        change = ratios @ step
        shares = 0.5 ** np.arange(30)
        gains = np.log(np.maximum(1 + np.outer(shares, change), 1e-300)).sum(1)
        a = a + shares[np.argmax(gains >= shares * change.sum() / 3)] * step
    return np.full(n, np.nan)


def _flatten(gram: np.ndarray) -> np.ndarray:
    from scipy import sparse
    from scipy.optimize import linprog

    n, height = len(gram), np.abs(gram).max()
    slack = sparse.eye_array(n)
    result = linprog(
        np.repeat([0, 1, 1], n),
        A_eq=sparse.hstack([sparse.csr_array(gram / height), slack, -slack]),
        b_eq=np.ones(n),
    )
    return (
        np.maximum(result.x[:n], 0) / height if result.success else np.full(n, np.nan)
    )
