"""The softmax log loss and its derivatives."""

import abc

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxrk_plus.linalg import Loss, fence, row_sums
from jaxrk_plus.linalg.krylov import Linear


def softmax(scores: Float[Array, "n c"]) -> Float[Array, "n c"]:
    """`jax.nn.softmax`, with the sum that `row_sums` keeps right under `vmap`."""
    odds = jnp.exp(_below_best(scores))
    return odds / row_sums(odds)


def log_softmax(scores: Float[Array, "n c"]) -> Float[Array, "n c"]:
    """The logarithm of `softmax`."""
    shifted = _below_best(scores)
    return shifted - jnp.log(row_sums(jnp.exp(shifted)))


def _below_best(scores: Array) -> Array:
    return scores - fence(lax.stop_gradient(scores).max(1, keepdims=True))


class SoftmaxCurvature(eqx.Module):
    r"""The Hessian $W$, with one block $w(\operatorname{diag}\pi - \pi\pi^T)$ a row."""

    probabilities: Float[Array, "n c"]
    weights: Float[Array, "n 1"]

    def __call__(self, v: Float[Array, "n c"]) -> Float[Array, "n c"]:
        mean = row_sums(self.probabilities * v)
        return self.weights * self.probabilities * (v - mean)

    def diagonal(self) -> Float[Array, "n c"]:
        return self.weights * self.probabilities * (1 - self.probabilities)


class Likelihood(Loss):
    """Minus the log probability of some labels."""

    @abc.abstractmethod
    def origin(self) -> Float[Array, "n c"]:
        """Return scores of zero."""

    @abc.abstractmethod
    def value(self, scores: Float[Array, "n c"]) -> Float[Array, ""]:
        """Return the loss."""


class SoftmaxLoss(Likelihood):
    """The log loss of scores against `counts`: weighted, and possibly soft, labels."""

    counts: Float[Array, "n c"]

    def origin(self) -> Float[Array, "n c"]:
        return jnp.zeros_like(self.counts)

    def value(self, scores: Float[Array, "n c"]) -> Float[Array, ""]:
        return -jnp.sum(self.counts * log_softmax(scores))

    def force(self, scores: Float[Array, "n c"]) -> Float[Array, "n c"]:
        at = self.curvature(scores)
        return self.counts - at.weights * at.probabilities

    def curvature(self, scores: Float[Array, "n c"]) -> SoftmaxCurvature:
        weights = row_sums(self.counts)
        return SoftmaxCurvature(softmax(scores), weights)

    def on(self, rows: Bool[Array, " n"]) -> "SoftmaxLoss":
        """Return the loss of `rows` alone."""
        return SoftmaxLoss(self.counts * rows[:, None])


class QuadraticLoss(Loss):
    """The second-order expansion of a loss; its optimum is one Newton step away."""

    centre: Float[Array, "n c"]
    force_at_centre: Float[Array, "n c"]
    hessian: Linear

    def force(self, scores: Float[Array, "n c"]) -> Float[Array, "n c"]:
        return self.force_at_centre - self.hessian(scores - self.centre)

    def curvature(self, scores: Float[Array, "n c"]) -> Linear:
        return self.hessian
