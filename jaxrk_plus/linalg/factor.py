"""Cholesky factors that say when they have failed."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxrk_plus._arrays import is_traced
from jaxrk_plus.linalg.precision import fence
from jaxrk_plus.linalg.triangular import inverse_from_factor


class Cholesky(eqx.Module):
    r"""The lower-triangular $L$ of $A = LL^\top$, for one matrix or a stack.

    Where `ok` is false, `factor` and everything computed from it is NaN.
    """

    # LAPACK stores columns, so it can use the transpose of a JAX array in place.
    upper: Float[Array, "*batch n n"]
    ok: Bool[Array, " *batch"]

    @property
    def factor(self) -> Float[Array, "*batch n n"]:
        """$L$."""
        return self.upper.swapaxes(-1, -2)

    def solve(self, b: Float[Array, "*batch n k"]) -> Float[Array, "*batch n k"]:
        """Return $A^{-1}b$."""
        return jax.scipy.linalg.cho_solve((self.factor, True), b)

    def whiten(self, b: Float[Array, "*batch n k"]) -> Float[Array, "*batch n k"]:
        """Return $L^{-1}b$."""
        return jax.scipy.linalg.solve_triangular(self.factor, b, lower=True)

    def unwhiten(self, b: Float[Array, "*batch n k"]) -> Float[Array, "*batch n k"]:
        r"""Return $L^{-\top}b$."""
        return jax.scipy.linalg.solve_triangular(self.factor, b, "T", lower=True)

    def inverse(self) -> Float[Array, "n n"]:
        """Return $A^{-1}$, where its entries themselves are wanted."""
        return inverse_from_factor(self.factor)

    def log_det(self) -> Float[Array, " *batch"]:
        r"""Return $\log\det A$."""
        return 2 * jnp.log(jnp.linalg.diagonal(self.factor)).sum(-1)


def cholesky(matrix: Float[Array, "*batch n n"]) -> Cholesky:
    """Factorise a positive-definite matrix. No jitter is ever added.

    A pivot that is only rounding noise counts as a failure.

    Raises:
        numpy.linalg.LinAlgError: On failure. Under `jit`, check `ok` instead.
    """
    array = jnp.asarray(matrix)
    result = factorise((array + array.swapaxes(-1, -2)) / 2)
    if not is_traced(result.ok) and not np.all(result.ok):
        raise np.linalg.LinAlgError(
            f"The matrix is not positive definite in {result.factor.dtype}. "
            "Add a ridge to its diagonal, or check that the kernel is valid."
        )
    return result


@jax.jit
def factorise(matrix: Float[Array, "*batch n n"]) -> Cholesky:
    """Like `cholesky` on a matrix known to be symmetric, but it never raises."""
    factor = lax.linalg.cholesky(matrix.swapaxes(-1, -2), symmetrize_input=False)
    noise = jnp.finfo(matrix.dtype).eps * jnp.linalg.diagonal(matrix)
    ok = jnp.all(jnp.linalg.diagonal(factor) ** 2 > 2 * noise, -1)
    return Cholesky(
        jnp.where(ok[..., None, None], factor.swapaxes(-1, -2), jnp.nan), ok
    )


def plus_diagonal(matrix: Float[Array, "m m"], diagonal: ArrayLike) -> Array:
    """Add to the diagonal in place; XLA would write a whole identity out first."""
    index = np.arange(len(matrix), dtype=np.int32)
    return matrix.at[index, index].add(
        diagonal, indices_are_sorted=True, unique_indices=True, mode="promise_in_bounds"
    )


def with_rounding_jitter(
    gram: Float[Array, "m m"],
) -> tuple[Float[Array, "m m"], Array]:
    """Add a Gram matrix's rounding error to its diagonal, so that points may repeat.

    Returns:
        The matrix, and what was added.
    """
    size = jnp.diagonal(gram).mean()
    jitter = (
        (len(gram) + 64) * jnp.finfo(gram.dtype).eps * jnp.where(size == 0, 1, size)
    )
    return plus_diagonal(gram, jitter), jitter


def rough_whitener(matrix: Float[Array, "*batch r r"]) -> Float[Array, "*batch r r"]:
    """Return a Z with Z·matrix·Zᵀ ≈ I, for the small matrices of preconditioners.

    It adds jitter, which changes how fast a solver converges but never what to. It
    eliminates row by row in XLA because LAPACK's threads keep spinning after a call,
    which halves the speed of the matrix products that follow.
    """
    size = matrix.shape[-1]
    index, info = np.arange(size, dtype=np.int32), jnp.finfo(matrix.dtype)
    diagonal = np.eye(size, dtype=matrix.dtype)
    jitter = 2 * info.eps * diagonal

    def eliminate(j: Array, work: Array) -> Array:
        # Left of column j, `work` holds the inverse; the rest is still to be reduced.
        row = lax.dynamic_index_in_dim(work, j, -2)
        pivot = lax.dynamic_index_in_dim(row, j, -1)
        multiples = jnp.where(index > j, row / pivot, 0).swapaxes(-1, -2)
        below = (index[:, None] > j) & (index == j)
        return jnp.where(below, -multiples, work - multiples * row)

    jittered = matrix * (1 + size * jitter) + info.eps**2 * jitter
    work = lax.fori_loop(0, size, eliminate, jittered)
    scale = lax.rsqrt(fence(jnp.sum(work * diagonal, -1, keepdims=True)))
    return scale * jnp.where(index[:, None] > index, work, diagonal)
