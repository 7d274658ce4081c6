r"""The prior on the training rows, exact or through inducing points.

Every approximation here multiplies it by Gaussian sites of some precision $D$. Then the
posterior covariance of two inputs is $k(x, x') - c(x)^T E\,c(x')$, where $c$ is `cross`
and $E$ is the gain. The two priors differ only in how they get those.
"""

import abc
from dataclasses import replace
from typing import Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrk_plus.linalg import Cholesky, Gram, StoredGram, fence, matmul, row_sums
from jaxrk_plus.linalg.factor import factorise, plus_diagonal, with_rounding_jitter
from jaxrk_plus.linalg.gaussian import inverse_and_log_det
from jaxrk_plus.linalg.triangular import outer_square
from jaxrk_plus.models.softmax import SoftmaxCurvature
from jaxrk_plus.rkhs import Vec

Precision = Float[Array, " n"]
Square = Float[Array, "m m"]


class Prior(Gram):
    """The covariance of the training rows, and the m elements that span the mean."""

    basis: eqx.AbstractVar[Vec]
    matrix: eqx.AbstractVar[Float[Array, "m n"]]  # `cross` of the training rows.

    def for_queries(self) -> Self:
        """Return the prior without its training rows, as predictions need it."""
        return replace(self, matrix=None)  # type: ignore[arg-type]

    @abc.abstractmethod
    def cross(self, queries: Vec) -> Float[Array, "m q"]:
        """Return the coordinates of `queries`."""

    @abc.abstractmethod
    def on_basis(self, coef: Float[Array, "n c"]) -> Float[Array, "m c"]:
        """Turn weights on the training rows into weights on `basis`."""

    @abc.abstractmethod
    def system(self, precision: Precision) -> Square:
        """Return a symmetric matrix with the determinant of I + DK."""

    @abc.abstractmethod
    def gain(self, system: Cholesky, precision: Precision, cross: Array) -> Array:
        """Return E·`cross`."""

    @abc.abstractmethod
    def gain_matrix(self, inverse: Square, precision: Precision) -> Square:
        """Return E, from the inverse of `system`."""

    @abc.abstractmethod
    def variances(self, inverse: Square, precision: Precision) -> Float[Array, " n"]:
        """Return the posterior variances of the training rows, from that inverse."""

    @abc.abstractmethod
    def posterior_mean(
        self, inverse: Square, precision: Precision, shift: Array
    ) -> Array:
        """Return (K⁻¹ + D)⁻¹·`shift`, from that inverse."""

    @abc.abstractmethod
    def solve(self, system: Cholesky, precision: Precision, b: Array) -> Array:
        """Return (I + DK)⁻¹·`b`."""

    @abc.abstractmethod
    def softmax_sites(self, curvature: SoftmaxCurvature) -> Float[Array, "n c"]:
        """Return precisions that, with the `offset`, stand for the softmax Hessian."""

    @abc.abstractmethod
    def offset(self, total: Precision) -> tuple[Square, Float[Array, ""]]:
        """Describe the shift of all classes' scores at a row, which softmax ignores.

        Args:
            total: The sum of the classes' precisions.

        Returns:
            Its prior precision, and the log determinant of that plus the sites'.
        """


class ExactPrior(StoredGram, Prior):
    """The kernel itself (Rasmussen and Williams, section 3.4.3)."""

    basis: Vec

    @classmethod
    def of(cls, features: Vec) -> "ExactPrior":
        return cls(matrix=features.inner(), basis=features)

    def cross(self, queries: Vec) -> Array:
        return self.basis.inner(queries).astype(self.basis.dtype)

    def on_basis(self, coef: Array) -> Array:
        return coef

    def system(self, precision: Array) -> Array:
        return plus_diagonal(_scaled(self.matrix, _root(precision)), 1)

    def gain(self, system: Cholesky, precision: Array, cross: Array) -> Array:
        root = _root(precision)[:, None]
        return root * system.solve(root * cross)

    def gain_matrix(self, inverse: Array, precision: Array) -> Array:
        return _scaled(inverse, _root(precision))

    def variances(self, inverse: Array, precision: Array) -> Array:
        # This equals (1 - diag(inverse)) / precision, without its cancellation.
        root = _root(precision)
        return matmul(fence(inverse * self.matrix), root) / root

    def posterior_mean(self, inverse: Array, precision: Array, shift: Array) -> Array:
        root = _root(precision)[:, None]
        return matmul(inverse, root * self.apply(shift)) / root

    def solve(self, system: Cholesky, precision: Array, b: Array) -> Array:
        return b - self.gain(system, precision, self.apply(b))

    def softmax_sites(self, curvature: SoftmaxCurvature) -> Array:
        return curvature.weights * curvature.probabilities

    def offset(self, total: Array) -> tuple[Array, Array]:
        unused = total == 0
        return jnp.diag(unused.astype(total.dtype)), jnp.log(total + unused).sum()


class InducingPrior(Prior):
    """The rows' projections on the span of m inducing points.

    Predictions get back the variance that the projection loses. This is the
    deterministic training conditional of Seeger, Williams and Lawrence (2003).
    """

    matrix: Float[Array, "m n"]
    basis: Vec
    factor: Cholesky

    @classmethod
    def of(cls, features: Vec, inducing: Vec) -> "InducingPrior":
        factor = factorise(with_rounding_jitter(inducing.inner())[0])
        return cls(
            matrix=factor.whiten(inducing.inner(features)),
            basis=inducing,
            factor=factor,
        )

    def apply(self, v: Array) -> Array:
        return matmul(fence(matmul(self.matrix, v).T), self.matrix).T

    def diag(self) -> Array:
        return fence(jnp.sum(self.matrix**2, 0))

    def columns(self, index: Int[Array, " r"]) -> Array:
        return matmul(fence(self.matrix[:, index].T), self.matrix).T

    def cross(self, queries: Vec) -> Array:
        return self.factor.whiten(self.basis.inner(queries).astype(self.basis.dtype))

    def on_basis(self, coef: Array) -> Array:
        return self.factor.unwhiten(matmul(self.matrix, coef))

    def system(self, precision: Array) -> Array:
        return plus_diagonal(outer_square(self.matrix * _root(precision)), 1)

    def gain(self, system: Cholesky, precision: Array, cross: Array) -> Array:
        return cross - system.solve(cross)

    def gain_matrix(self, inverse: Array, precision: Array) -> Array:
        return plus_diagonal(-inverse, 1)

    def variances(self, inverse: Array, precision: Array) -> Array:
        return fence(jnp.sum(fence(matmul(inverse, self.matrix) * self.matrix), 0))

    def posterior_mean(self, inverse: Array, precision: Array, shift: Array) -> Array:
        return matmul(matmul(inverse, matmul(self.matrix, shift)).T, self.matrix).T

    def solve(self, system: Cholesky, precision: Array, b: Array) -> Array:
        weights = system.solve(matmul(self.matrix, b))
        return b - precision[:, None] * matmul(weights.T, self.matrix).T

    def softmax_sites(self, curvature: SoftmaxCurvature) -> Array:
        # The true Hessian would couple all m·c weights. These sites keep each row's
        # trace, and are exact for a row that is torn between two classes, or evenly.
        own = curvature.diagonal()
        shares = own / (row_sums(own) + jnp.finfo(own.dtype).eps)
        return own / jnp.maximum(1 - row_sums(shares**2), 0.5)

    def offset(self, total: Array) -> tuple[Array, Array]:
        loose = jnp.finfo(total.dtype).eps ** 0.6 * jnp.eye(
            len(self.matrix), dtype=total.dtype
        )
        sites = outer_square(self.matrix * _root(total))
        return loose, inverse_and_log_det(sites + loose)[1]


def _root(precision: Array) -> Array:
    """The floor keeps slopes finite, and is far too small to change a result."""
    floor = jnp.finfo(precision.dtype).eps ** 3
    return fence(jnp.sqrt(jnp.maximum(precision, floor)))


def _scaled(matrix: Array, root: Array) -> Array:
    return root[:, None] * matrix * root
