"""Covariance operators, their spectra and their regularised inverses."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from jaxrk_plus._arrays import is_traced
from jaxrk_plus.linalg import leading_eigh, safe_power
from jaxrk_plus.reduce import Scale
from jaxrk_plus.rkhs.base import Vec, checked_vector
from jaxrk_plus.rkhs.gram import gram_operator
from jaxrk_plus.rkhs.operator import Eigenpairs, FiniteOp, checked_count
from jaxrk_plus.rkhs.ridge import Ridge, checked_digits, ridge


class CrossCovOp(FiniteOp):
    r"""The uncentred cross-covariance operator $\Psi\Phi^*/N$ of N paired samples.

    Pass `centered()` vectors to centre it; its squared norm is then the HSIC.
    """

    def __init__(self, inp_feat: Vec, outp_feat: Vec) -> None:
        super().__init__(
            inp_feat, outp_feat, [Scale(1 / count_pairs(inp_feat, outp_feat))]
        )


class CovOp(FiniteOp):
    r"""The uncentred covariance operator $C = \Phi\Phi^*/N$.

    Kernel PCA is the spectrum of the centred one:

    >>> from jaxrk_plus.kern import GaussianKernel
    >>> from jaxrk_plus.rkhs import FiniteVec
    >>> centred = FiniteVec(GaussianKernel(1.0), [[0.0], [1.0]]).centered()
    >>> variances, axes = CovOp(centred).eigh(1)
    >>> print(f"{variances[0]:.4f}", centred.inner(axes).shape)
    0.1967 (2, 1)

    Its solves take `regul`, which is $\lambda$ and by default $1/N$, and `rank`.
    An exact solve takes O(N³) time and O(N²) memory. With a `rank` r, the samples are
    projected onto r of them, found by randomly pivoted Cholesky, for O(Nr²) and O(Nr).
    """

    def __init__(self, inp_feat: Vec) -> None:
        super().__init__(
            inp_feat, inp_feat, [Scale(1 / count_pairs(inp_feat, inp_feat))]
        )

    def eigh(self, count: int | None = None) -> Eigenpairs:
        """Return the largest eigenvalues, and their orthonormal eigenfunctions.

        A few need only products with the Gram matrix, in tiles if it is large. Beyond
        the operator's rank, values and functions are zero.

        Args:
            count: How many; by default, N.
        """
        features = self.inp_feat
        count = checked_count(count, len(features))
        values, vectors = leading_eigh(gram_operator(features), count)
        if not is_traced(values) and np.isnan(values).any():
            raise np.linalg.LinAlgError(
                f"The eigenpairs did not converge in {features.dtype}. Centre the "
                "points, narrow the kernel, or work inside `with jax.enable_x64():`."
            )
        functions = features.combine(vectors * safe_power(values, -0.5))
        return Eigenpairs(values / len(features), functions)

    def inverse(
        self, regul: ArrayLike | None = None, *, rank: int | None = None
    ) -> FiniteOp:
        r"""Return the regularised inverse of finite rank, $(C + \lambda)^{-2}C$."""
        solve = self._ridge(regul, rank)
        return FiniteOp(
            solve.basis, solve.basis, (*solve.square, Scale(len(self.inp_feat)))
        )

    def solve(
        self, lhs: Any, regul: ArrayLike | None = None, *, rank: int | None = None
    ) -> Any:
        """Return `inverse(regul) @ lhs`, for a vector or an operator."""
        return self.inverse(regul, rank=rank) @ lhs

    def resolvent(
        self, f: Vec, regul: ArrayLike | None = None, *, rank: int | None = None
    ) -> Vec:
        r"""Return $(C + \lambda)^{-1}f$, which keeps what lies off the samples."""
        solve = self._ridge(regul, rank)
        explained = FiniteOp(solve.basis, solve.samples, solve.chain) @ f
        shift = 1 / (len(self.inp_feat) * solve.precision[0])
        # Dividing by λ magnifies the rounding of the difference. At low rank its
        # weights do not cancel, so a norm is magnified twice over.
        gain = (self.inp_feat.diag_inner().mean() / shift) ** (1 if rank is None else 2)
        ok = checked_digits(gain * jnp.finfo(gain.dtype).eps < 1e-2, gain.dtype)
        return (f - explained) / jnp.where(ok, shift, jnp.nan)

    def _ridge(self, regul: ArrayLike | None, rank: int | None) -> Ridge:
        if np.ndim(regul):  # type: ignore[arg-type]
            raise ValueError(f"regul must be one number, but got {regul}.")
        return ridge(self.inp_feat, regul, rank)


def count_pairs(inp_feat: Vec, outp_feat: Vec) -> int:
    """Return the number of samples, or raise if the vectors do not pair up."""
    n = len(checked_vector(inp_feat, "inp_feat"))
    if n != len(checked_vector(outp_feat, "outp_feat")) or n == 0:
        raise ValueError(
            "inp_feat and outp_feat must hold one element for each sample, but have "
            f"lengths {n} and {len(outp_feat)}."
        )
    return n


def regul_schedule(
    n_samples: int,
    n_reference: int,
    a: float = 0.49999,
    b: float = 0.49999,
    c: float = 0.1,
) -> float:
    """Return a regulariser that falls slowly enough for `Cdo` to be consistent.

    It is max(`n_reference`^(-bc), `n_samples`^(-2ac)), for a and b in (0, ½) and c in
    (0, 1). It is cautious: a held-out criterion finds smaller values.
    """
    if min(n_samples, n_reference) < 1 or not (0 < a < 0.5 > b > 0 and 0 < c < 1):
        raise ValueError("Counts must be positive, a and b in (0, ½), and c in (0, 1).")
    return max(n_reference ** (-b * c), n_samples ** (-2 * a * c))
