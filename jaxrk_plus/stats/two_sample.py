"""Testing whether two samples come from one distribution."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxrk_plus._arrays import in_dtype
from jaxrk_plus.kern import Kernel
from jaxrk_plus.rkhs import FiniteVec, Vec, concatenate
from jaxrk_plus.stats.mmd import mmd_power
from jaxrk_plus.stats.permutation import (
    PermutationResult,
    Statistics,
    conclude,
    generator,
    sort_keys,
)
from jaxrk_plus.stats.samples import (
    Family,
    Kernels,
    Sample,
    as_sample,
    check_comparable,
    with_scale,
)
from jaxrk_plus.tuning import log_normal_penalty, tune

_BANDWIDTHS = 4
_MOST_LEARNING_ROWS = 1024  # From each sample.


def mmd_test(
    X: Sample,
    Y: Sample,
    kernel: Kernels = None,
    *,
    permutations: int = 999,
    learn: bool = False,
    key: PRNGKeyArray | int = 0,
) -> PermutationResult:
    """Test whether `X` and `Y` are samples of one distribution, by permuting their MMD.

    All permutations share one pass over each kernel, in tiles. The level is exact for
    any number of rows, as long as they are independent draws.

    >>> mmd_test(range(20), range(1000, 1020), permutations=99).pvalue
    0.01

    Args:
        X: Points, or a vector of RKHS elements such as `embed_bags` gives.
        Y: The same, of any length.
        kernel: A kernel, or a list to combine. By default Gaussian. One kernel
            with no length scale is tried at four widths, on standardised columns.
        permutations: How many random permutations to compare with.
        learn: Whether to tune the kernel for power on half of each sample, up to 1,024
            rows, and test on the rest. By default it learns a length scale for each
            column, which pays where few of many columns differ.
        key: A JAX key or an integer, for the permutations and the split.
    """
    x, y = (as_sample(v, name, 4 if learn else 1) for v, name in ((X, "X"), (Y, "Y")))
    check_comparable(x, y, X, Y)
    rng = generator(key)
    # In shuffled order, the observed arrangement is rounded like any other.
    order = rng.permutation(len(x) + len(y))
    with jax.enable_x64():
        pooled = concatenate([x, y]) if isinstance(x, Vec) else np.vstack([x, y])
        family = Family.of(pooled[order], kernel, rng, _BANDWIDTHS, 0.05)
    in_first = order < len(x)
    if learn:
        family, in_first = _learned(family, in_first)
    seed, n = int(rng.integers(2**63)), np.count_nonzero(in_first)
    m = len(in_first) - n

    def statistics(dtype: Any) -> Statistics:
        features = family.features(dtype)
        first, second = dtype(1 / n), dtype(-1 / m)
        batches = []
        for keys in sort_keys(~in_first, permutations, seed):
            chosen = keys <= np.partition(keys, n - 1)[:, n - 1, None]
            found = [_norms(f, chosen, first, second) for f in features]
            norms, heights = zip(*jax.device_get(found), strict=True)
            batches.append(norms)
        values, length = np.hstack(batches), np.sqrt(1 / n + 1 / m)
        noise = 8 * np.finfo(dtype).eps * length * np.array(heights, float)[:, None]
        return Statistics(values.astype(float), noise)

    kernels = list(map(family.reported, family.kernels))
    return conclude(statistics, kernels, family.needs_float64())


@eqx.filter_jit
def _norms(
    features: FiniteVec, chosen: Any, first: Array, second: Array
) -> tuple[Array, Array]:
    """Return the MMD² of each split into `chosen` and not, and the kernel's size."""
    weights = jnp.where(chosen, first, second)
    return (
        features.combine(weights.T).diag_inner(),
        jnp.abs(features.diag_inner()).mean(),
    )


def _learned(family: Family, in_first: np.ndarray) -> tuple[Family, np.ndarray]:
    """Tune on some rows, and return the kernel with the other rows."""
    halves = [np.flatnonzero(in_first == side) for side in (True, False)]
    halves = [rows[: min(len(rows) // 2, _MOST_LEARNING_ROWS)] for rows in halves]
    rest = np.delete(np.arange(len(in_first)), np.concatenate(halves))
    dtype = np.float64 if family.needs_float64() else np.float32
    with jax.enable_x64(dtype == np.float64):
        x, y = (in_dtype(family.rows[rows], dtype) for rows in halves)
        starts: list[Any] = family.kernels
        loss = _minus_power
        if family.unit is not None:
            ones = np.ones_like(family.unit)
            starts = [with_scale(k, k.length_scale * ones) for k in starts[1:]]
            loss = _with_prior
        runs = [tune(loss, k, args=(k, x, y), tol=1e-3, max_iter=40) for k in starts]
        best = min(runs, key=lambda run: np.nanmin(run.history.losses)).params
        return (
            Family(family.rows[rest], [in_dtype(best, float)], family.unit),
            in_first[rest],
        )


def _minus_power(kernel: Kernel, start: Kernel, x: Any, y: Any) -> Array:
    return -mmd_power(kernel, x, y)


def _with_prior(kernel: Any, start: Any, x: Any, y: Any) -> Array:
    """Half the squared power is a log likelihood, so it can be set against a prior."""
    power = mmd_power(kernel, x, y)
    prior = log_normal_penalty(kernel.length_scale, start.length_scale, 2.0)
    return prior - power * jnp.abs(power) / 2 - power
