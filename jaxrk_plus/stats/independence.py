"""The Hilbert-Schmidt independence criterion (Gretton et al., NIPS 2007)."""

import itertools
import operator
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrk_plus._arrays import as_count
from jaxrk_plus.kern import Kernel
from jaxrk_plus.linalg import fence, matmul, pivoted_cholesky
from jaxrk_plus.reduce import Center
from jaxrk_plus.rkhs import CombVec, FiniteVec, TiledGram, Vec
from jaxrk_plus.stats.permutation import (
    PermutationResult,
    Statistics,
    conclude,
    generator,
    sort_keys,
)
from jaxrk_plus.stats.samples import Family, Kernels, Sample, as_sample, recentred

_BANDWIDTHS = 3
_RANK = 128
_MOST_EXACT_ROWS = 2048


def hsic(kernel_x: Kernel, kernel_y: Kernel, X: Sample, Y: Sample) -> Float[Array, ""]:
    r"""Return the biased HSIC of paired rows, $\operatorname{tr}(HKHL)/n^2$, in tiles.

    It is the squared norm of the centred cross-covariance operator.

    >>> from jaxrk_plus.kern import LinearKernel
    >>> float(hsic(LinearKernel(), LinearKernel(), [-1, 1], [3, 7]))  # Covariance².
    4.0
    """
    x, y = _paired(X, Y, 1)
    return _hsic(
        *(FiniteVec(k, *recentred(k, v)) for k, v in ((kernel_x, x), (kernel_y, y)))
    )


def hsic_test(
    X: Sample,
    Y: Sample,
    kernel_x: Kernels = None,
    kernel_y: Kernels = None,
    *,
    permutations: int = 999,
    rank: int | None = None,
    key: PRNGKeyArray | int = 0,
) -> PermutationResult:
    """Test whether paired rows of `X` and `Y` are independent, by permuting their HSIC.

    Each kernel is evaluated once for all permutations. The level is exact for any
    number of rows, as long as the pairs are independent draws.

    >>> x = np.linspace(-1, 1, 50)
    >>> hsic_test(x, x**2, permutations=99).pvalue
    0.01

    Args:
        X: Points, or a vector of RKHS elements.
        Y: The same, or a label for each row, such as a string.
        kernel_x: A kernel, or a list to combine. By default, Gaussian kernels of three
            widths on the standardised columns.
        kernel_y: The same for `Y`. Every pair of kernels is tried.
        permutations: How many random permutations to compare with.
        rank: Test with approximations of the kernels of this rank, in time and memory
            that are linear in the rows. The level stays exact. By default the kernels
            are exact up to 2,048 rows, and of rank 128 above.
        key: A JAX key or an integer, for the permutations.
    """
    x, y = _paired(_coded(X, "X"), _coded(Y, "Y"), 2)
    rng, n = generator(key), len(x)
    # Pivoting breaks ties by position, so the two orders must not know of each other.
    orders = rng.permutation(n), rng.permutation(n)
    with jax.enable_x64():
        families = [
            Family.of(rows[order], given, rng, _BANDWIDTHS, 0.25)
            for rows, order, given in zip(
                (x, y), orders, (kernel_x, kernel_y), strict=True
            )
        ]
    partner = np.argsort(orders[1])[orders[0]]
    seed = int(rng.integers(2**63))
    width = min(_RANK if rank is None else as_count(rank, "rank"), n)

    def statistics(dtype: Any) -> Statistics:
        sides = [family.features(dtype) for family in families]
        factors = [jax.device_get([_factor(f, width) for f in side]) for side in sides]
        complete = all(left <= 1e-4 for side in factors for _, left, _ in side)
        program: Any
        parts: list
        if complete or rank is not None or n > _MOST_EXACT_ROWS:
            program, parts = _from_factors, [
                _stacked([f for f, *_ in s]) for s in factors
            ]
        else:
            program, parts = _from_grams, [
                jnp.stack(list(map(_centred, s))) for s in sides
            ]
        batches = map(np.argsort, sort_keys(np.argsort(partner), permutations, seed))
        values = np.vstack([program(*parts, batch) for batch in batches], dtype=float)
        heights = np.multiply.outer(
            *([height for *_, height in side] for side in factors)
        )
        noise = 64 * np.finfo(dtype).eps * heights.reshape(-1, 1) / n
        return Statistics(values.reshape(len(values), -1).T / n**2, noise)

    kernels = itertools.product(*(map(f.reported, f.kernels) for f in families))
    return conclude(statistics, list(kernels), any(f.needs_float64() for f in families))


def _paired(X: Sample, Y: Sample, least: int) -> tuple[Any, Any]:
    x, y = as_sample(X, "X", least), as_sample(Y, "Y", least)
    if len(x) != len(y):
        raise ValueError(
            f"X and Y must be paired, but have {len(x)} and {len(y)} rows."
        )
    return x, y


def _coded(value: Any, name: str) -> Any:
    """Give each label of a column of text a column of its own."""
    if isinstance(value, Vec) or (array := np.asarray(value)).dtype.kind not in "OU":
        return value
    text = np.array([isinstance(item, str) for item in array.flat])
    if array.size != len(array) or not text.any():
        return value
    if not text.all():
        raise ValueError(
            f"{name} has no label in row {text.argmin()}; drop or fill it."
        )
    names, index = np.unique(array.astype(str).ravel(), return_inverse=True)
    return np.eye(len(names))[index]


class _Centring(Kernel):
    """What centres a Gram matrix, from its rows' means less half the overall mean."""

    def pairwise(self, x: Array, y: Array) -> Array:
        return -(x + y.T)


@eqx.filter_jit
def _hsic(first: FiniteVec, second: FiniteVec) -> Array:
    def centred(features: FiniteVec) -> CombVec:
        """Like `centered()`, but each tile needs only its own rows."""
        means = features.inner(features.mean())
        return CombVec(
            features, FiniteVec(_Centring(), means - means.mean() / 2), operator.add
        )

    joint = CombVec(centred(first), centred(second), operator.mul)
    return jnp.maximum(joint.mean().diag_inner()[0], 0)


@eqx.filter_jit
def _factor(features: FiniteVec, rank: int) -> tuple[Array, Array, Array]:
    """Return a centred factor, the share of variance it misses, and k's size."""
    low_rank = pivoted_cholesky(TiledGram(features), rank, keep_diagonal=True)
    factor, missed = Center()(low_rank.factor), low_rank.remainder.sum()
    variance = jnp.sum(factor**2) + missed
    return factor, missed / jnp.where(variance > 0, variance, 1), low_rank.diag().mean()


def _stacked(factors: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Set the columns in use side by side, with a matrix of whose each one is."""
    columns = np.hstack(factors)
    owner = np.repeat(np.eye(len(factors), dtype=columns.dtype), factors[0].shape[1], 0)
    used = columns.any(0)
    count = max(-(-used.sum() // 32) * 32, 32)  # Rounded up, to share programs.
    kept = np.argsort(~used, kind="stable")[:count]
    return columns[:, kept], owner[kept]


@jax.jit
def _from_factors(first: tuple, second: tuple, partners: Int[Array, "p n"]) -> Array:
    (f, f_owner), (g, g_owner) = first, second

    def statistic(partner: Array) -> Array:
        return matmul(matmul(f_owner.T, matmul(f.T, g[partner]) ** 2), g_owner)

    return lax.map(statistic, partners)


@eqx.filter_jit
def _centred(features: FiniteVec) -> Array:
    return features.centered().inner()


@jax.jit
def _from_grams(first: Array, second: Array, partners: Int[Array, "p n"]) -> Array:
    def statistic(gram: Array, partner: Array) -> Array:
        rows = gram.at[partner].get(mode="promise_in_bounds")
        permuted = rows.at[:, partner].get(mode="promise_in_bounds")
        return fence(jnp.sum(first * permuted, (1, 2)))

    each = lax.map(lambda gram: lax.map(partial(statistic, gram), partners), second)
    return each.transpose(1, 2, 0)
