"""Held-out criteria for conditional operators, to minimise with `jaxrk_plus.tune`.

By default each sample is left out in turn, in closed form. For a time series, pass
folds that are stretches of time.

>>> import numpy as np
>>> from jaxrk_plus.kern import GaussianKernel
>>> from jaxrk_plus.rkhs import FiniteVec
>>> x = np.linspace(0, 6, 40)[:, None]
>>> outputs = FiniteVec(GaussianKernel(1.0), np.sin(x))
>>> good, bad = (cmo_loss(FiniteVec(GaussianKernel(s), x), outputs) for s in (1, 50))
>>> bool(good < bad)
True
"""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxrk_plus.models.folds import Folds, as_folds
from jaxrk_plus.rkhs import FiniteOp, Vec
from jaxrk_plus.rkhs.conditional import density_operator
from jaxrk_plus.rkhs.covariance import count_pairs
from jaxrk_plus.rkhs.ridge import ridge

__all__ = ["cdo_loss", "cmo_loss"]


def cmo_loss(
    inp_feat: Vec,
    outp_feat: Vec,
    regul: ArrayLike | None = None,
    *,
    rank: int | None = None,
    folds: Folds | ArrayLike | None = None,
    key: PRNGKeyArray | None = None,
) -> Float[Array, ""]:
    """Return the mean squared distance of held-out outputs from a `Cmo`'s estimates.

    Tune the input kernel and `regul` by it. Keep the output kernel fixed: it is the
    yardstick, and a wider one always scores better. That makes this the criterion of
    `koopman` and `perron_frobenius` too, with the successors under a fixed kernel.

    Args:
        inp_feat: As for `Cmo`.
        outp_feat: As for `Cmo`.
        regul: As for `Cmo`.
        rank: As for `Cmo`.
        folds: A `Folds`, a fold label for each sample, or a number of random folds.
        key: The source of random folds.
    """
    return _held_out(inp_feat, outp_feat, regul, rank, folds, key, Vec.diag_inner)


def cdo_loss(
    inp_feat: Vec,
    outp_feat: Vec,
    ref_feat: Vec,
    regul: ArrayLike | None = None,
    *,
    ref_regul: ArrayLike | None = None,
    rank: int | None = None,
    folds: Folds | ArrayLike | None = None,
    key: PRNGKeyArray | None = None,
) -> Float[Array, ""]:
    r"""Return the held-out squared error of a `Cdo`'s densities, less a constant.

    It is the mean of $\frac1m\sum_z \hat p(z \mid x_i)^2 - 2\hat p(y_i \mid x_i)$. Both
    kernels and both regularisers can be tuned by it. Arguments are as for `Cdo` and
    `cmo_loss`.
    """
    to_density = density_operator(ref_feat, ref_regul, rank)
    return _held_out(
        inp_feat,
        outp_feat,
        regul,
        rank,
        folds,
        key,
        _DensityError(to_density, outp_feat, ref_feat),
    )


class _DensityError(eqx.Module):
    to_density: FiniteOp
    outputs: Vec
    reference: Vec

    def __call__(self, errors: Vec) -> Array:
        densities = self.to_density @ (self.outputs - errors)
        spread = jnp.mean(densities.inner(self.reference) ** 2, 1)
        return spread - 2 * densities.diag_inner(self.outputs)


def _held_out(
    inputs: Vec,
    outputs: Vec,
    regul: ArrayLike | None,
    rank: int | None,
    folds: Folds | ArrayLike | None,
    key: PRNGKeyArray | None,
    score: Callable[[Vec], Array],
) -> Array:
    """Average `score`, a function of the outputs' errors, over held-out samples."""
    n = count_pairs(inputs, outputs)
    if folds is None:
        return score(ridge(inputs, regul, rank).left_out_errors(outputs)).mean()
    masks = as_folds(folds, n, key)

    @jax.checkpoint
    def fold(mask: Folds) -> Array:
        errors = outputs - ridge(inputs, regul, rank, mask.train).fitted(outputs)
        return jnp.sum(mask.test * score(errors))

    return lax.map(fold, masks).sum() / jnp.sum(masks.test)
