"""The terms of a normal density, with gradients that cost one inverse.

Differentiating the factorisation itself would cost five times as much. Every result
is NaN if the covariance is not positive definite.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxrk_plus.linalg.factor import factorise
from jaxrk_plus.linalg.precision import fence, matmul


@jax.custom_jvp
def log_normal(
    covariance: Float[Array, "n n"],
    y: Float[Array, "n c"],
    rough: Bool[Array, ""] | None = None,
) -> Float[Array, ""]:
    """Sum the log densities of the columns of `y`, less their terms in log 2π.

    Where `rough` is true, a derivative does its cubic work in float32.
    """
    system = factorise(covariance)
    return -(jnp.sum(system.whiten(y) ** 2) + y.shape[1] * system.log_det()) / 2


@log_normal.defjvp
def _log_normal_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (covariance, y, rough), (d_covariance, d_y, _) = primals, tangents

    def terms(dtype: jnp.dtype) -> tuple[Array, Array, Array]:
        system = factorise(covariance.astype(dtype))
        coef = system.solve(y.astype(dtype)).astype(y.dtype)
        log_det = 2 * jnp.log(jnp.diagonal(system.factor).astype(y.dtype)).sum()
        return coef, log_det, system.inverse().astype(y.dtype)

    if rough is None:
        coef, log_det, inverse = terms(y.dtype)
    else:
        coef, log_det, inverse = lax.cond(
            rough, lambda: terms(jnp.float32), lambda: terms(y.dtype)
        )
    slope = (matmul(coef, coef.T) - y.shape[1] * inverse) / 2
    # In this form an error in `coef` counts only to second order.
    fit = jnp.sum(coef * (y if rough is None else 2 * y - matmul(covariance, coef)))
    value = -(fit + y.shape[1] * log_det) / 2
    return value, jnp.sum(slope * d_covariance) - jnp.sum(coef * d_y)


@jax.custom_jvp
def inverse_and_log_det(
    matrix: Float[Array, "n n"],
) -> tuple[Float[Array, "n n"], Float[Array, ""]]:
    """Return both. Under `jit`, an inverse that nothing needs is not computed."""
    system = factorise(matrix)
    return system.inverse(), system.log_det()


@inverse_and_log_det.defjvp
def _inverse_and_log_det_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    (inverse, log_det), (change,) = inverse_and_log_det(*primals), tangents
    d_inverse = -matmul(matmul(inverse, change), inverse)
    return (inverse, log_det), (d_inverse, jnp.sum(inverse * change))


@jax.custom_jvp
def solve_with_diagonal(
    covariance: Float[Array, "n n"], y: Float[Array, "n c"]
) -> tuple[Float[Array, "n c"], Float[Array, " n"]]:
    """Return covariance⁻¹·y and the inverse's diagonal, for leaving one out."""
    system = factorise(covariance)
    return system.solve(y), jnp.diagonal(system.inverse())


@solve_with_diagonal.defjvp
def _solve_with_diagonal_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    (covariance, y), (d_covariance, d_y) = primals, tangents
    system = factorise(covariance)
    coef, inverse = system.solve(y), system.inverse()
    d_coef = matmul(inverse, d_y - matmul(d_covariance, coef))
    d_diagonal = -fence(jnp.sum(matmul(inverse, d_covariance) * inverse, 1))
    return (coef, jnp.diagonal(inverse)), (d_coef, d_diagonal)


@jax.custom_jvp
def square_root(covariance: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Return the symmetric root of a covariance that may be singular."""
    roots, vectors = _spectrum(covariance)
    return matmul(vectors * roots, vectors.T)


@square_root.defjvp
def _square_root_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    roots, vectors = _spectrum(primals[0])
    sums = roots[:, None] + roots
    change = matmul(matmul(vectors.T, tangents[0]), vectors)
    change *= (sums > 0) / jnp.where(sums > 0, sums, 1)
    return square_root(*primals), matmul(matmul(vectors, change), vectors.T)


def _spectrum(covariance: Array) -> tuple[Array, Array]:
    values, vectors = jnp.linalg.eigh(covariance)
    return jnp.sqrt(jnp.maximum(values, 0)), vectors
