r"""The regularised solve that every inverse of an operator rests on.

With $R = (\Phi^*\Phi + N\lambda I)^{-1}$, the map $R\Phi^*$ gives any element's ridge
weights on the samples. Its low-rank form is the same map for the samples' projections
onto the span of a few of them.
"""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxrk_plus._arrays import as_count, as_finite, is_traced
from jaxrk_plus.linalg import Cholesky, matmul, require_memory, safe_power
from jaxrk_plus.linalg.factor import factorise
from jaxrk_plus.linalg.lowrank import greedy_basis
from jaxrk_plus.reduce import LinearReduce, Prefactors
from jaxrk_plus.reduce.algebra import Chain, Solve
from jaxrk_plus.rkhs.base import Vec, checked_vector
from jaxrk_plus.rkhs.gram import gram_operator

# The pivots are sought among at least this many samples, drawn at random.
_CANDIDATES = 2048


class Ridge(eqx.Module):
    r"""$R\Phi^*$, written as the reductions `chain` after the adjoint of `basis`.

    Attributes:
        basis: The elements that inputs are compared with.
        system: The factor of the matrix that is solved with.
        precision: $1/N\lambda$ for each sample, or zero for one that is left out.
    """

    basis: Vec
    system: Cholesky
    precision: Float[Array, " n"]

    @property
    @abc.abstractmethod
    def chain(self) -> Chain:
        """The map from inner products with `basis` to weights on the samples."""

    @property
    @abc.abstractmethod
    def samples(self) -> Vec:
        """The samples as the solve sees them."""

    @property
    @abc.abstractmethod
    def square(self) -> Chain:
        """`chain` followed by its transpose."""

    @abc.abstractmethod
    def fitted(self, targets: Vec) -> Vec:
        """Return the ridge estimate of `targets` at every sample."""

    @abc.abstractmethod
    def left_out_errors(self, targets: Vec) -> Vec:
        """Return each target less its estimate from all the other samples."""


class _Exact(Ridge):
    gram: Float[Array, "n n"]

    @property
    def chain(self) -> Chain:
        root = Prefactors(safe_power(self.precision, 0.5))
        return root, Solve(self.system), root

    @property
    def samples(self) -> Vec:
        return self.basis

    @property
    def square(self) -> Chain:
        return self.chain * 2

    def fitted(self, targets: Vec) -> Vec:
        return targets.extend_reduce([*self.chain, LinearReduce(self.gram)])

    def left_out_errors(self, targets: Vec) -> Vec:
        root = safe_power(self.precision, 0.5)
        inverse = self.system.inverse() * root
        return targets.combine((inverse / jnp.diagonal(inverse)[:, None]).T)


class _LowRank(Ridge):
    coordinates: Float[Array, "n r"]

    @property
    def chain(self) -> Chain:
        return Solve(self.system), LinearReduce(self._weighted)

    @property
    def samples(self) -> Vec:
        return self.basis.combine(self.coordinates.T)

    @property
    def square(self) -> Chain:
        half = self.system.solve(self._weighted.T)
        return (LinearReduce(matmul(half, half.T)),)

    def fitted(self, targets: Vec) -> Vec:
        few = targets.combine(self.system.solve(self._weighted.T).T)
        return few.combine(self.coordinates.T)

    def left_out_errors(self, targets: Vec) -> Vec:
        leverage = self.precision * jnp.sum(
            self.system.whiten(self.coordinates.T) ** 2, 0
        )
        return (targets - self.fitted(targets)) / (1 - leverage)

    @property
    def _weighted(self) -> Array:
        return self.precision[:, None] * self.coordinates


def ridge(
    features: Vec,
    regul: ArrayLike | None,
    rank: int | None,
    use: Bool[ArrayLike, " n"] | None = None,
) -> Ridge:
    """Factorise the solve for `features`, or for those of them that `use` marks.

    Raises:
        numpy.linalg.LinAlgError: If `regul` is too small for the precision. Under
            `jit`, the results are NaN instead.
    """
    n, dtype = len(checked_vector(features, "inp_feat")), features.dtype
    used = jnp.ones(n, dtype) if use is None else jnp.asarray(use, dtype)
    precision = used if regul is None else used / (used.sum() * _regul(regul, n, dtype))
    if rank is None:
        job, remedy = f"An exact solve on {n} samples", "Pass a rank, such as rank=500."
        require_memory(4 * n**2, dtype, job, remedy)
        solve = _exact(features, precision)
    else:
        solve = _low_rank(features, precision, min(as_count(rank, "rank"), n))
    checked_digits(solve.system.ok, dtype)
    return solve


def checked_digits(ok: Bool[Array, ""], dtype: Any) -> Bool[Array, ""]:
    """Return whether a solve can be trusted, or raise if it is known that it cannot."""
    if not is_traced(ok) and not ok:
        raise np.linalg.LinAlgError(
            f"regul is too small for {dtype}, or the kernel is not positive "
            "semidefinite. Raise regul, or work inside `with jax.enable_x64():`."
        )
    return ok


@eqx.filter_jit
def _exact(features: Vec, precision: Array) -> Ridge:
    gram, root = features.inner(), safe_power(precision, 0.5)
    system = _factor(root[:, None] * gram * root)
    # A factor can exist and yet have no digit right, if the condition number is large.
    largest = jnp.max(root * matmul(jnp.abs(gram), root))
    smallest = jnp.where(precision > 0, jnp.diagonal(system.upper), jnp.inf).min() ** 2
    ok = jnp.finfo(gram.dtype).eps * largest < 0.25 * smallest
    return _Exact(
        features, Cholesky(jnp.where(ok, system.upper, jnp.nan), ok), precision, gram
    )


@eqx.filter_jit
def _low_rank(features: Vec, precision: Array, rank: int) -> Ridge:
    n, most = len(features), max(_CANDIDATES, 2 * rank)
    among = np.sort(np.random.default_rng(0).permutation(n)[:most])
    pivots, whitener = greedy_basis(
        gram_operator(features[among]), rank, jax.random.key(0)
    )
    basis = features[jnp.asarray(among)[pivots]].combine(whitener.T)
    coordinates = features.inner(basis)
    covariance = matmul(precision * coordinates.T, coordinates)
    return _LowRank(basis, _factor(covariance), precision, coordinates)


def _factor(matrix: Array) -> Cholesky:
    return factorise(matrix + jnp.eye(len(matrix), dtype=matrix.dtype))


def _regul(regul: ArrayLike, n: int, dtype: Any) -> Array:
    array = as_finite(regul, "regul")
    if array.shape not in ((), (n,)) or not (is_traced(array) or np.all(array > 0)):
        raise ValueError(
            f"regul must be one positive number, or one for each of the {n} samples, "
            f"but got {regul}."
        )
    return jnp.asarray(array, dtype)
