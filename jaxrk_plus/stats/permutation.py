"""From permuted statistics, of one kernel or several, to a p-value."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from jaxrk_plus._arrays import as_count

# Permutations are made in batches of at most this many entries.
_BATCH_ENTRIES = 2**24


class PermutationResult(NamedTuple):
    """The result of a permutation test.

    Attributes:
        statistic: The biased MMD² or HSIC under `kernel`.
        pvalue: The share of arrangements, the observed one included, that are at least
            as extreme as it. So it is never below 1 / (1 + permutations).
        kernel: The kernel that saw the difference best; for independence, a pair.
        null: The statistic under `kernel` for each permutation.
    """

    statistic: float
    pvalue: float
    kernel: Any
    null: Float[np.ndarray, " permutations"]


class Statistics(NamedTuple):
    """Each kernel's statistic for the observed arrangement, then for each permutation.

    `noise` is how far rounding may set apart two of a kernel's values that are equal.
    """

    values: Float[np.ndarray, "kernels arrangements"]
    noise: Float[np.ndarray, "kernels 1"]


def generator(key: PRNGKeyArray | int) -> np.random.Generator:
    """Return NumPy's generator for `key`, as NumPy sorts far faster than XLA."""
    if isinstance(key, jax.Array):
        return np.random.default_rng(np.asarray(jax.random.key_data(key)))
    return np.random.default_rng(as_count(key, "key", 0))


def sort_keys(
    observed: np.ndarray, permutations: int, seed: int
) -> Iterator[np.ndarray]:
    """Yield batches of rows to sort by: `observed`, then one for each permutation."""
    rng, total = np.random.default_rng(seed), as_count(permutations, "permutations") + 1
    size = max(_BATCH_ENTRIES // len(observed), 1)
    for start in range(0, total, size):
        batch = rng.random((min(size, total - start), len(observed)))
        if start == 0:
            batch[0] = observed
        yield batch


def conclude(
    statistics: Callable[[Any], Statistics], kernels: list, float64: bool
) -> PermutationResult:
    """Compute `statistics` in the cheapest precision that can rank them, and rank them.

    Arrangements are ordered by their best rank under any kernel, and ties by their
    largest standard score. That treats them all alike, so the level stays exact.
    """
    for dtype in [np.float64] if float64 else [np.float32, np.float64]:
        with jax.enable_x64(dtype == np.float64):
            values, noise = statistics(dtype)
        spread = values.std(1, keepdims=True)
        if np.all(noise <= 0.02 * spread):
            break
    if not np.isfinite(values).all():
        raise ValueError(
            "The kernel is not finite on these rows; check its size and units."
        )
    values = np.where(np.abs(values - values[:, :1]) <= noise, values[:, :1], values)
    ranks = np.array([np.searchsorted(np.sort(row), row, "right") for row in -values])
    scores = (values - values.mean(1, keepdims=True)) / np.maximum(
        spread, noise + 1e-300
    )
    rank, score = ranks.min(0), scores.max(0)
    extreme = (rank < rank[0]) | ((rank == rank[0]) & (score >= score[0]))
    best = np.lexsort([-scores[:, 0], ranks[:, 0]])[0]
    return PermutationResult(
        max(float(values[best, 0]), 0.0),
        float(extreme.mean()),
        kernels[best],
        values[best, 1:],
    )
