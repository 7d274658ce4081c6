"""Operators that map an input to the distribution of its output."""

from jaxtyping import ArrayLike

from jaxrk_plus.reduce.algebra import transpose
from jaxrk_plus.rkhs.base import Vec, checked_vector
from jaxrk_plus.rkhs.covariance import CovOp, CrossCovOp, count_pairs
from jaxrk_plus.rkhs.operator import FiniteOp
from jaxrk_plus.rkhs.ridge import ridge


class Cmo(FiniteOp):
    r"""The conditional mean operator $\Psi(\Phi^*\Phi + N\lambda I)^{-1}\Phi^*$.

    `cmo(X)` holds the mean embedding of the output given each point. Its weights are
    those of kernel ridge regression. `jaxrk_plus.models.conditional.cmo_loss` tunes it.

    >>> import numpy as np
    >>> from jaxrk_plus.kern import GaussianKernel
    >>> from jaxrk_plus.rkhs import FiniteVec
    >>> x, k = np.linspace(0, 6, 50)[:, None], GaussianKernel(1.0)
    >>> cmo = Cmo(FiniteVec(k, x), FiniteVec(k, np.sin(x)), 1e-5)
    >>> print(f"{cmo([[1.0]]).expect(np.sin(x))[0, 0]:.2f}")
    0.84

    Args:
        inp_feat: $\Phi$: the N inputs.
        outp_feat: $\Psi$: their outputs.
        regul: $\lambda$: one number, or one for each sample. By default $1/N$.
        rank: As for the solves of `CovOp`.
        normalize: As for `FiniteOp`.
    """

    def __init__(
        self,
        inp_feat: Vec,
        outp_feat: Vec,
        regul: ArrayLike | None = None,
        *,
        rank: int | None = None,
        normalize: bool = False,
    ) -> None:
        count_pairs(inp_feat, outp_feat)
        solve = ridge(inp_feat, regul, rank)
        super().__init__(solve.basis, outp_feat, solve.chain, normalize)


class Cdo(FiniteOp):
    r"""The conditional density operator: `CovOp(ref_feat).solve(Cmo(...))`.

    `cdo(X)` holds the density of the output given each point, relative to that of the
    reference points. For an even grid, normalise it or divide by the grid's volume.
    Weights can be negative, which `dens_proj` repairs.
    `jaxrk_plus.models.conditional.cdo_loss` tunes it.

    Args:
        inp_feat: The N inputs.
        outp_feat: Their outputs.
        ref_feat: m reference points in the outputs' space, which cover the outputs.
        regul: As for `Cmo`.
        ref_regul: The regulariser of the solve on `ref_feat`; by default $1/m$.
        rank: As for the solves of `CovOp`; it applies to both.
        normalize: As for `FiniteOp`.
    """

    def __init__(
        self,
        inp_feat: Vec,
        outp_feat: Vec,
        ref_feat: Vec,
        regul: ArrayLike | None = None,
        *,
        ref_regul: ArrayLike | None = None,
        rank: int | None = None,
        normalize: bool = False,
    ) -> None:
        cmo = Cmo(inp_feat, outp_feat, regul, rank=rank)
        op = density_operator(ref_feat, ref_regul, rank) @ cmo
        super().__init__(op.inp_feat, op.outp_feat, op.chain, normalize)


def density_operator(
    ref_feat: Vec, regul: ArrayLike | None, rank: int | None
) -> FiniteOp:
    """Return the map from embeddings to densities, with weights on the references."""
    inverse = CovOp(checked_vector(ref_feat, "ref_feat")).inverse(regul, rank=rank)
    if rank is None:
        return inverse
    # The weights must be on the points themselves, for their sum to mean anything.
    basis = inverse.outp_feat
    *picks, mix = basis.reduce
    points = basis._over(basis._sources, picks)
    return FiniteOp(basis, points, (*inverse.chain, *transpose([mix], len(points))))


def koopman(
    states: Vec,
    successors: Vec,
    regul: ArrayLike | None = None,
    *,
    rank: int | None = None,
    embedded: bool = False,
) -> FiniteOp:
    r"""Return the Koopman operator, which maps $f$ to $x \mapsto E[f(y) \mid x]$.

    It is the adjoint of `Cmo(states, successors)`; see Klus, Schuster and Muandet
    (J. Nonlinear Sci. 30, 2020). Its `eig` gives the slow modes of the dynamics.

    Args:
        states: The embedded states $x_i$.
        successors: The states $y_i$ one step later, in the same space.
        regul: As for `Cmo`.
        rank: As for `Cmo`.
        embedded: Whether it acts on embeddings $Cf$ of functions, not on functions.
    """
    return perron_frobenius(
        states, successors, regul, rank=rank, embedded=not embedded
    ).T


def perron_frobenius(
    states: Vec,
    successors: Vec,
    regul: ArrayLike | None = None,
    *,
    rank: int | None = None,
    embedded: bool = False,
) -> FiniteOp:
    """Return the Perron-Frobenius operator, which advances a density by one step.

    Densities are relative to the distribution of `states`. With `embedded`, it advances
    mean embeddings instead. The other arguments are as for `koopman`.
    """
    count_pairs(states, successors)
    states, successors = states._in_one_space(successors)
    if embedded:
        return Cmo(states, successors, regul, rank=rank)
    return CovOp(states).solve(CrossCovOp(states, successors), regul, rank=rank)
