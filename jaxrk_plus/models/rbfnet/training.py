"""A network's objective, its exact weights, and the two ways to train its centres."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float

from jaxrk_plus.linalg import Cholesky, fence, matmul
from jaxrk_plus.linalg.factor import factorise, plus_diagonal
from jaxrk_plus.models.rbfnet.descent import Descent, Limits, minimise
from jaxrk_plus.models.rbfnet.layer import Layer, Shape

Values = Float[Array, "m n"]
Weights = Float[Array, "m c"]


class Method(NamedTuple):
    """How to train; see `jaxrk_plus.models.rbfnet.fit`."""

    training: str
    learn_width: bool
    optimizer: Any
    limits: Limits

    @property
    def moves(self) -> bool:
        """Whether there is anything to train."""
        return self.training != "fixed" or self.learn_width


class Objective(eqx.Module):
    """Half the mean squared error, plus the penalties on the weights and the centres.

    Attributes:
        layer: The hidden layer.
        y: The targets.
        shares: The rows' weights, which sum to one.
        ridge: The penalty on the output weights.
        center_ratio: That on each column of the centres, as a multiple of `ridge`.
        used: Which centres take part, so that networks of several sizes can batch.
    """

    layer: Layer
    y: Float[Array, "n c"]
    shares: Float[Array, " n"]
    ridge: Float[Array, ""]
    center_ratio: Float[Array, "*d"]
    used: Bool[Array, " m"]

    def values(self, shape: Shape) -> Values:
        return fence(self.used[:, None] * self.layer.values(shape))

    def error(self, values: Values, weights: Weights) -> Float[Array, ""]:
        residuals = matmul(weights.T, values) - self.y.T
        return fence(jnp.sum(fence(self.shares * residuals**2))) / 2

    def __call__(self, shape: Shape, values: Values, weights: Weights) -> Array:
        points = self.used[:, None] * self.layer.points(shape.places)
        size = jnp.sum(weights**2) + jnp.sum(fence(self.center_ratio * points**2))
        return self.error(values, weights) + self.ridge * size / 2

    def exact_weights(self, values: Values) -> Weights:
        """Solve for the best weights by QR, which does not square the conditioning."""
        m, root = len(values), jnp.sqrt(jnp.maximum(self.shares, 1e-30))
        ridge = self.ridge + self.jitter(values)
        stacked = jnp.vstack(
            [(values * root).T, jnp.sqrt(ridge) * jnp.eye(m, dtype=root.dtype)]
        )
        q, r = jnp.linalg.qr(stacked)
        return jax.scipy.linalg.solve_triangular(
            r, matmul(q[:-m].T, root[:, None] * self.y)
        )

    def jitter(self, values: Values) -> Float[Array, ""]:
        """What `exact_weights` adds to the ridge: the square of its rounding error."""
        return (16 * jnp.finfo(values.dtype).eps) ** 2 * self._size(values) + 1e-30

    def train(self, start: Shape, method: Method) -> tuple[Shape, Descent]:
        """Move the centres, and any width that is learnt. No derivatives pass."""
        self, start = lax.stop_gradient((self, start))
        values = self.values(start)
        # The normal equations are quicker than QR, but need this much more ridge.
        extra = 16 * jnp.finfo(values.dtype).eps * self._size(values) + 1e-30
        first, system = self._normal_weights(values, extra)
        joint = method.training == "joint"
        # Joint steps measure the weights in units about as stiff as the centres' are.
        total = self.error(values, 0 * first)
        unit = jnp.sqrt(total) * self.layer.spread()
        whitener = system.unwhiten(unit * jnp.eye(len(values), dtype=values.dtype))
        flat, unravel = ravel_pytree(
            (start, jnp.zeros_like(first[: joint * len(first)]))
        )

        def unpack(x: Array) -> tuple[Shape, Array]:
            (places, width), change = unravel(x)
            places = start.places if method.training == "fixed" else places
            return Shape(places, width if method.learn_width else start.width), change

        def objective(x: Array) -> Array:
            shape, change = unpack(x)
            values = self.values(shape)
            if joint:
                weights = first + matmul(whitener, change)
            else:  # At their optimum, the weights' change has no first-order effect.
                weights = self._normal_weights(lax.stop_gradient(values), extra)[0]
            return self(shape, values, weights) + extra * jnp.sum(weights**2) / 2

        found = minimise(objective, flat, method.limits, total / 1000, method.optimizer)
        return unpack(found.x)[0], found

    def _normal_weights(self, values: Values, extra: Array) -> tuple[Weights, Cholesky]:
        weighted = values * self.shares
        system = factorise(
            plus_diagonal(matmul(weighted, values.T), self.ridge + extra)
        )
        return system.solve(matmul(weighted, self.y)), system

    def _size(self, values: Values) -> Array:
        return lax.stop_gradient(fence(jnp.sum(fence(self.shares * values**2))))
