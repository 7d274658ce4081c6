"""Whether Markov chains have mixed (Gelman et al., Bayesian Data Analysis, 11.4-5)."""

import jax.numpy as jnp
from jaxtyping import Array, Float


def split_r_hat(draws: Float[Array, "chains t *shape"]) -> Float[Array, "*shape"]:
    """Return R̂, which nears 1 as the halves of all the chains come to agree."""
    within, total = _variances(_halves(draws))
    return jnp.sqrt(jnp.where(total == 0, 1, total / within))


def effective_size(draws: Float[Array, "chains t *shape"]) -> Float[Array, "*shape"]:
    """Return how many independent draws would estimate the mean as well."""
    halves = _halves(draws)
    (within, total), (count, length) = _variances(halves), halves.shape[:2]
    spectrum = jnp.fft.rfft(halves - halves.mean(1, keepdims=True), 2 * length, 1)
    lagged = jnp.fft.irfft(jnp.abs(spectrum) ** 2, axis=1).mean(0) / (length - 1)
    correlation = 1 - (within - lagged[: length - length % 2]) / total
    # Geyer's rule: sum neighbouring lags in pairs, for as long as those stay positive.
    pairs = correlation[::2] + correlation[1::2]
    time = 2 * jnp.sum(jnp.where(jnp.cumprod(pairs > 0, 0), pairs, 0), 0) - 1
    return count * length / jnp.maximum(time, 1)


def _halves(draws: Array) -> Array:
    half = draws.shape[1] // 2
    return jnp.concatenate([draws[:, :half], draws[:, -half:]])


def _variances(draws: Array) -> tuple[Array, Array]:
    within = draws.var(1, ddof=1).mean(0)
    return within, draws.var(1).mean(0) + draws.mean(1).var(0, ddof=1)
