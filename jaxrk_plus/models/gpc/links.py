"""The two-class likelihoods, and their integrals against a normal density."""

import abc
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import logsumexp
from jaxtyping import Array, ArrayLike, Float

from jaxrk_plus.linalg import fence, row_sums
from jaxrk_plus.models.softmax import Likelihood

SIGNS: Any = np.array([-1, 1], np.int8)  # Of the first class and the second.

_LOG_ROOT_2PI = math.log(2 * math.pi) / 2
_RULE = np.array(np.polynomial.legendre.leggauss(12))
_DEVIATIONS = np.array([-9, -3, 3, 9], np.int8)
_BENDS = np.array([-500, -120, -36, -10, -3, 0, 3, 10, 36], np.int16)

Three = tuple[Array, Array, Array]


class Link(eqx.Module):
    """A log-concave probability p(z) of the class whose latent value is z."""

    @abc.abstractmethod
    def terms(self, z: Float[Array, "..."]) -> Three:
        """Return log p(z), its slope, and minus its second derivative."""

    def averaged(self, mean: Array, variance: Array, power: ArrayLike = 1.0) -> Three:
        """Return log E[p(z)^power] for normal z, and its `terms` in the mean.

        The error is about 1e-9 of the expectation itself, at any mean and variance:
        Gauss-Legendre panels follow the integrand's peak, its tails and the bend in p.
        """
        mean, variance, power = (
            a[..., None] for a in jnp.broadcast_arrays(mean, variance, power)
        )
        deviation = jnp.sqrt(jnp.maximum(variance, 1e-20))
        edges = self._edges(*lax.stop_gradient((mean, deviation, power)))[..., None]
        half = jnp.diff(edges, axis=-2) / 2
        nodes, weights = _RULE.astype(mean.dtype)
        t, widths = (
            a.reshape(*mean.shape[:-1], -1)
            for a in (edges[..., 1:, :] - half * (1 + nodes), half * weights)
        )
        value, slope, bend = (power * a for a in self.terms(mean + deviation * t))
        logs = value - t**2 / 2 + jnp.log(widths)
        total = fence(logsumexp(logs, -1, keepdims=True))
        shares = jnp.exp(logs - total)
        first = fence(jnp.sum(shares * slope, -1, keepdims=True))
        second = jnp.sum(shares * (bend - (slope - first) ** 2), -1)
        return total[..., 0] - _LOG_ROOT_2PI, first[..., 0], fence(second)

    def log_proba(self, mean: Array, variance: Array) -> Float[Array, "... 2"]:
        """Return both classes' log probabilities, given the second's latent value."""
        first = mean < 0
        rare = self.averaged(jnp.where(first, mean, -mean), variance)[0]
        # Rounding must not let a tie go against the sign of the mean.
        rare = jnp.where(rare > -math.log(2), -math.log(2), rare)
        pair = jnp.stack([rare, jnp.log1p(-jnp.exp(rare))], -1)
        return jnp.where(first[..., None], pair[..., ::-1], pair)

    def _edges(self, mean: Array, deviation: Array, power: Array) -> Array:
        """Return the ends of the panels, in deviations from the mean."""

        def rise(t: Array) -> Array:
            return deviation * power * self.terms(mean + deviation * t)[1] - t

        def halve(_: Array, ends: tuple) -> tuple:
            middle = (ends[0] + ends[1]) / 2
            up = rise(middle) > 0
            return jnp.where(up, middle, ends[0]), jnp.where(up, ends[1], middle)

        zero = jnp.zeros_like(mean)
        far = jnp.minimum(rise(zero), jnp.maximum(-mean, 0) / deviation + 1)
        peak = lax.fori_loop(0, 24, halve, (zero, far))[1]
        bend = power * self.terms(mean + deviation * peak)[2]
        near = _DEVIATIONS * lax.rsqrt(1 + deviation**2 * bend)
        bends = jnp.clip((_BENDS - mean) / deviation - peak, -9, 9)
        edges = jnp.concatenate([near, zero, zero + _DEVIATIONS, bends], -1)
        return peak + jnp.sort(edges, -1)


class Logit(Link):
    """p(z) = 1 / (1 + exp(-z))."""

    def terms(self, z: Float[Array, "..."]) -> Three:
        slope = jax.nn.sigmoid(-z)
        return jax.nn.log_sigmoid(z), slope, slope * jax.nn.sigmoid(z)


class Probit(Link):
    """p(z) = Φ(z), the normal distribution function."""

    def terms(self, z: Float[Array, "..."]) -> Three:
        # Far out, the slope's excess over -z comes from Laplace's continued fraction.
        far = z < -8
        x, inner = jnp.where(far, -z, 8), jnp.where(far, -8, z)
        above, below = jnp.zeros_like(z), jnp.ones_like(z)
        for k in range(12, 0, -1):
            above, below = k * (1 / x) * below, below + (1 / x) * above
        excess = above / below
        chance = lax.erfc(-inner / math.sqrt(2)) / 2
        slope = jnp.where(
            far, x + excess, jnp.exp(-(inner**2) / 2 - _LOG_ROOT_2PI) / chance
        )
        value = jnp.log(jnp.where(far, 1 / (x + excess), chance))
        value -= jnp.where(far, x**2 / 2 + _LOG_ROOT_2PI, 0)
        return value, slope, slope * jnp.where(far, excess, inner + slope)

    def averaged(self, mean: Array, variance: Array, power: ArrayLike = 1.0) -> Three:
        def closed_form() -> Three:
            scale = lax.rsqrt(1 + variance)
            value, slope, bend = self.terms(mean * scale)
            return value, slope * scale, bend * scale**2

        if isinstance(power, float) and power == 1:
            return closed_form()
        return lax.cond(
            jnp.all(power == 1),
            closed_form,
            lambda: Link.averaged(self, mean, variance, power),
        )


class Diagonal(eqx.Module):
    """The Hessian of a loss of one score a row."""

    precision: Float[Array, "n 1"]

    def __call__(self, v: Float[Array, "n 1"]) -> Float[Array, "n 1"]:
        return self.precision * v


class BinaryLoss(Likelihood):
    """Minus the log likelihood of each row's weights for the two classes."""

    counts: Float[Array, "n 2"]
    link: Link

    def origin(self) -> Float[Array, "n 1"]:
        return jnp.zeros_like(self.counts[:, :1])

    def value(self, scores: Float[Array, "n 1"]) -> Float[Array, ""]:
        return -jnp.sum(self.counts * self.link.terms(SIGNS * scores)[0])

    def force(self, scores: Float[Array, "n 1"]) -> Float[Array, "n 1"]:
        return row_sums(self.counts * SIGNS * self.link.terms(SIGNS * scores)[1])

    def curvature(self, scores: Float[Array, "n 1"]) -> Diagonal:
        return Diagonal(row_sums(self.counts * self.link.terms(SIGNS * scores)[2]))
