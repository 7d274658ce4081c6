"""Hyperpriors on positive parameters, as penalties to add to a criterion.

Each is minus a log density of the parameter's logarithm, less a constant, summed over
its entries. Divide by the number of rows before adding one to a mean loss.
"""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float


def gamma_penalty(value: ArrayLike, shape: float, rate: ArrayLike) -> Float[Array, ""]:
    """A gamma prior, lowest at `shape / rate`: loose below that, and firm above."""
    return jnp.sum(jnp.multiply(rate, value) - shape * jnp.log(value))


def log_normal_penalty(
    value: ArrayLike, median: ArrayLike, spread: float
) -> Float[Array, ""]:
    """A normal prior with deviation `spread` on the logarithm of `value / median`."""
    return jnp.sum(jnp.log(jnp.divide(value, median)) ** 2) / (2 * spread**2)


def sparsity_penalty(
    weights: ArrayLike, faint: ArrayLike, strength: float = 1.0
) -> Float[Array, ""]:
    """A prior that pushes each weight to zero, unless it gains more than `strength`.

    Halving a weight always earns the same, until it is `faint`. So the few that matter
    are hardly shrunk, as they would be by a penalty on their sum, and tuning ends.
    """
    return strength * jnp.sum(jnp.log1p(jnp.divide(weights, faint)))
