"""Operators of finite rank between two RKHSs."""

import operator
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Complex, Float

from jaxrk_plus._arrays import as_count, as_finite
from jaxrk_plus.linalg import leading_eig, safe_power
from jaxrk_plus.reduce import LinearReduce, Reduce, Scale
from jaxrk_plus.reduce.algebra import Chain, cut_at_waist, transpose, transposed_matrix
from jaxrk_plus.reduce.base import lengths
from jaxrk_plus.rkhs.base import Vec, checked_vector, concatenate, weight_totals
from jaxrk_plus.rkhs.combined import CombVec

_FEW = 64


class ComplexVec(eqx.Module):
    """A vector of complex functions, as two real vectors."""

    real: Vec
    imag: Vec

    def __len__(self) -> int:
        return len(self.real)

    def __getitem__(self, index: Any) -> "ComplexVec":
        return ComplexVec(self.real[index], self.imag[index])

    def __call__(self, points: ArrayLike) -> Complex[Array, "len m"]:
        """Evaluate each function at each of the m `points`."""
        return self.real(points) + 1j * self.imag(points)


class Eigenpairs(NamedTuple):
    """Eigenvalues by decreasing modulus, and a vector of their eigenfunctions."""

    values: Array
    functions: Any


class FiniteOp(eqx.Module):
    r"""The operator $\Psi M \Phi^*$, which maps $f$ to $\sum_{ij} \psi_i M_{ij}
    \langle\phi_j, f\rangle$.

    `op @ v` applies it to each element of a vector, `op(X)` to each point's
    $k(x, \cdot)$, and `op1 @ op2` composes. Operators add, subtract and scale.

    >>> from jaxrk_plus.kern import LinearKernel
    >>> from jaxrk_plus.rkhs import FiniteVec
    >>> axes = FiniteVec(LinearKernel(), [[1, 0], [0, 1]])
    >>> turn = FiniteOp(axes, axes, [[0, -1], [1, 0]])
    >>> (turn @ turn)([[2, 3]]).weights().tolist()
    [[-2.0, -3.0]]

    Args:
        inp_feat: $\Phi$.
        outp_feat: $\Psi$.
        matr: $M$, shaped (len Ψ, len Φ); or a list of reductions that make it, so that
            it is never formed. By default, the identity.
        normalize: Whether to scale each output so that its weights on $\Psi$ sum to
            one. Such an operator is not linear, and can only be applied.
    """

    inp_feat: Vec
    outp_feat: Vec
    chain: Chain
    normalize: bool = eqx.field(static=True)
    __array_ufunc__: ClassVar[None] = None  # Lets a NumPy number multiply an operator.

    def __init__(
        self,
        inp_feat: Vec,
        outp_feat: Vec,
        matr: ArrayLike | Sequence[Reduce] | None = None,
        normalize: bool = False,
    ) -> None:
        self.inp_feat = checked_vector(inp_feat, "inp_feat")
        self.outp_feat = checked_vector(outp_feat, "outp_feat")
        self.normalize = bool(normalize)
        wanted, given = (len(outp_feat), len(inp_feat)), () if matr is None else matr
        if isinstance(given, list | tuple) and all(
            isinstance(r, Reduce) for r in given
        ):
            self.chain = tuple(given)
            shape = lengths(self.chain, len(inp_feat))[-1], len(inp_feat)
        else:
            matrix = as_finite(given, "matr")
            shape = matrix.shape
            self.chain = (LinearReduce(matrix),) if shape == wanted else ()
        if shape != wanted:
            raise ValueError(
                f"outp_feat and inp_feat have lengths {wanted}, so matr must have that "
                f"shape, but it has {shape}."
            )

    @property
    def matr(self) -> Float[Array, "outp inp"]:
        """$M$ as a dense matrix."""
        return transposed_matrix(self.chain, len(self.inp_feat), self.inp_feat.dtype).T

    @property
    def T(self) -> "FiniteOp":
        r"""The adjoint, $\Phi M^T \Psi^*$."""
        self._require_linear()
        chain = transpose(self.chain, len(self.inp_feat))
        return FiniteOp(self.outp_feat, self.inp_feat, chain)

    def __call__(self, points: ArrayLike) -> Vec:
        """Apply the operator to the embedding of each point."""
        return self @ self.inp_feat.embed(points)

    def __matmul__(self, other: Any) -> Any:
        if isinstance(other, FiniteOp):
            other._require_linear()
            middle = LinearReduce(self._factors()[0].inner(other._factors()[1]))
            chain = (*other._halves()[0], middle, *self._halves()[1])
            return FiniteOp(other.inp_feat, self.outp_feat, chain, self.normalize)
        if not isinstance(other, Vec):
            raise TypeError(
                f"An operator applies to a vector or an operator, not to "
                f"{type(other).__name__}. Call it to apply it to points."
            )
        # For many elements, M waits in the result. What is asked of that in the end,
        # such as a mean, often has far fewer columns to solve for.
        left, right = self._factors(early=len(other) > _FEW)
        images = right.combine(left.inner(other))
        if not self.normalize:
            return images
        steps = images.reduce[len(self.outp_feat.reduce) :]
        return images / weight_totals(steps, len(self.outp_feat), images.dtype)

    def __add__(self, other: "FiniteOp") -> "FiniteOp":
        if not isinstance(other, FiniteOp):
            return NotImplemented
        self._require_linear()
        other._require_linear()
        left, right = map(
            concatenate, zip(self._factors(), other._factors(), strict=True)
        )
        return FiniteOp(left, right)

    def __sub__(self, other: "FiniteOp") -> "FiniteOp":
        return self + -other if isinstance(other, FiniteOp) else NotImplemented

    def __neg__(self) -> "FiniteOp":
        return self * -1

    def __mul__(self, factor: ArrayLike) -> "FiniteOp":
        self._require_linear()
        return FiniteOp(self.inp_feat, self.outp_feat, (Scale(factor), *self.chain))

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "FiniteOp":
        return self * (1 / divisor)

    def inner(self, other: "FiniteOp | None" = None) -> Float[Array, ""]:
        """Return the Hilbert-Schmidt inner product; by default, the squared norm."""
        if not isinstance(other, FiniteOp | None):
            raise TypeError(f"Expected an operator, but got {type(other).__name__}.")
        same = other is None or other is self
        return self._tensor().inner(None if same else other._tensor())[0, 0]  # type: ignore[union-attr]

    def eig(self, count: int | None = None) -> Eigenpairs:
        r"""Return the leading eigenpairs of an operator within one space.

        They solve $M(\Phi^*\Psi)w = \mu w$. Values are complex, and the functions
        $\Psi w$ are a `ComplexVec` with unit norms. It costs O(r³) for an $M$ of r
        rows, or of `rank` r.

        Args:
            count: How many; by default, r.
        """
        self._require_linear()
        left, right = self._factors()
        count = checked_count(count, len(left))
        values, weights = leading_eig(left.inner(right), count)
        squares = right.combine(jnp.hstack([weights.real, weights.imag])).diag_inner()
        weights *= safe_power(squares.reshape(2, count).sum(0), -0.5)
        functions = ComplexVec(right.combine(weights.real), right.combine(weights.imag))
        return Eigenpairs(values, functions)

    def _halves(self, early: bool = False) -> tuple[Chain, Chain]:
        return cut_at_waist(self.chain, len(self.inp_feat), early=early)

    def _factors(self, early: bool = False) -> tuple[Vec, Vec]:
        """Return the shortest vectors L and R for which the operator is R·L*."""
        head, tail = self._halves(early)
        left = self.inp_feat.extend_reduce(head)
        return left, self.outp_feat.extend_reduce(transpose(tail, len(left)))

    def _tensor(self) -> Vec:
        self._require_linear()
        return CombVec(*self._factors(), operator.mul).sum()

    def _require_linear(self) -> None:
        if self.normalize:
            raise ValueError(
                "An operator that normalises is not linear, and can only be applied. "
                "Build it with normalize=False."
            )


def checked_count(count: int | None, most: int) -> int:
    """Return how many eigenpairs are wanted, out of `most`."""
    if count is not None and as_count(count, "count") > most:
        raise ValueError(f"count is {count}, but there are only {most} eigenpairs.")
    return most if count is None else int(count)
