"""The maximum mean discrepancy (Gretton et al., JMLR 13, 2012)."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrk_plus.kern import Kernel
from jaxrk_plus.rkhs import FiniteVec, concatenate
from jaxrk_plus.stats.samples import Sample, as_sample, check_comparable, recentred


def mmd2(
    kernel: Kernel, X: Sample, Y: Sample, *, unbiased: bool = False
) -> Float[Array, ""]:
    r"""Return the squared distance $\|\mu_X - \mu_Y\|^2$ of two mean embeddings.

    It takes one pass over half the pooled Gram matrix, in tiles, as does its gradient.

    >>> from jaxrk_plus.kern import GaussianKernel
    >>> print(f"{mmd2(GaussianKernel(1.0), [0, 1], [0, 1, 2]):.4f}")
    0.1179

    Args:
        kernel: The kernel.
        X: Points, or a vector of RKHS elements.
        Y: The same, of any length.
        unbiased: Whether to leave out each point's pair with itself. The result may
            then be negative.
    """
    return _mmd2(
        *_pooled(kernel, X, Y, 2 if unbiased else 1, move=True), bool(unbiased)
    )


def witness(kernel: Kernel, X: Sample, Y: Sample) -> FiniteVec:
    r"""Return the function $\mu_X - \mu_Y$, which is positive where `X` has more mass.

    Its norm is the MMD. Call it on points to evaluate it.
    """
    pooled, n = _pooled(kernel, X, Y, 1)
    weights = np.where(np.arange(len(pooled)) < n, 1 / n, -1 / (len(pooled) - n))
    return pooled.combine(weights[:, None])


def mmd_power(kernel: Kernel, X: Sample, Y: Sample) -> Float[Array, ""]:
    """Return the unbiased MMD² over its standard error, which measures a test's power.

    This is the criterion of Sutherland et al. (ICLR 2017). Tune a kernel by minus it,
    and test on other rows.
    """
    return _power(*_pooled(kernel, X, Y, 2))


def _pooled(
    kernel: Kernel, X: Sample, Y: Sample, least: int, move: bool = False
) -> tuple[FiniteVec, int]:
    x, y = as_sample(X, "X", least), as_sample(Y, "Y", least)
    check_comparable(x, y, X, Y)
    if move:
        x, y = recentred(kernel, x, y)
    return concatenate([FiniteVec(kernel, x), FiniteVec(kernel, y)]), len(x)


@eqx.filter_jit
def _mmd2(pooled: FiniteVec, n: int, unbiased: bool) -> Array:
    m, index = len(pooled) - n, jnp.arange(len(pooled))
    # Shuffled together, the samples cancel within each tile. Taken one after the other,
    # a small MMD would be lost in the rounding of three large sums.
    order = jnp.argsort(jnp.where(index < n, index / n, (index - n) / m))
    x, y = (order < n).astype(pooled.dtype) / n, (order >= n).astype(pooled.dtype) / m
    mixed = pooled[order]
    if not unbiased:
        return jnp.maximum(mixed.combine((x - y)[:, None]).diag_inner()[0], 0)
    biased, xx, yy = mixed.combine(jnp.column_stack([x - y, x, y])).diag_inner()
    own = mixed.diag_inner()
    return (
        biased + (xx - jnp.sum(x * own)) / (n - 1) + (yy - jnp.sum(y * own)) / (m - 1)
    )


@eqx.filter_jit
def _power(pooled: FiniteVec, n: int) -> Array:
    m, first = len(pooled) - n, jnp.arange(len(pooled)) < n
    member = jnp.column_stack([first, ~first]).astype(pooled.dtype)
    own = pooled.diag_inner()
    sums = pooled.inner(pooled.combine(member)) - member * own[:, None]
    means = sums / (jnp.array([n, m]) - member)
    values = means[:, 0] - means[:, 1]  # The witness at each point, without that point.
    x, y = values[:n], values[n:]
    # The floor keeps a kernel that sees nothing from scoring by its rounding errors.
    floor = (1e-4 * own.mean()) ** 2
    variance = 4 * (x.var() + floor) / n + 4 * (y.var() + floor) / m
    return (x.mean() - y.mean()) / jnp.sqrt(variance)
