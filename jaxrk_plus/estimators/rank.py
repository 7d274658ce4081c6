"""Choosing the rank of a kernel that is too large to hold."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrk_plus.estimators.sample import Sample
from jaxrk_plus.linalg import Gram, require_memory
from jaxrk_plus.rkhs.gram import as_vectors, low_rank_operator

MOST_STORED = 16384  # Rows whose Gram matrix fits in 1 GiB.
_MOST_TILED = 32768
_RANKS = 512, 1024, 2048, 4096
_MOST_ENTRIES = 2**27
_NEGLIGIBLE, _SERIOUS = 0.5, 2.0  # Prior variances of the scores, whose scale is 1.


class LowRank(NamedTuple):
    """An approximate kernel, and the mean variance of the scores that it leaves out."""

    gram: Gram
    rank: int
    missed: float


def at_rank(kernel: Any, sample: Sample, rank: int, keep_diagonal: bool) -> LowRank:
    """Approximate the kernel, or that of each class, on the padded `sample`."""
    entries = len(sample) * rank * (_count(kernel) + 2)
    job = f"A kernel of rank {rank} on {len(sample)} rows"
    require_memory(entries, sample.weights.dtype, job, "Lower rank.")
    gram, missed = _approximated(kernel, sample, rank, keep_diagonal)
    return LowRank(gram, rank, float(missed))


def at_least_rank(
    kernel: Any, sample: Sample, keep_diagonal: bool, report: Callable
) -> LowRank | None:
    """Double the rank until it misses next to nothing, or fills its memory.

    Returns:
        `None` if it still misses much, and the exact kernel is affordable in tiles.
    """
    most = max(_MOST_ENTRIES // (len(sample) * _count(kernel)) // 64 * 64, 256)
    for rank in sorted({min(rank, most) for rank in _RANKS}):
        report(f"approximating the kernel at rank {rank}")
        found = None  # Frees the last factor before the next is made.
        found = at_rank(kernel, sample, rank, keep_diagonal)
        if found.missed <= _NEGLIGIBLE:
            return found
    if len(sample) <= _MOST_TILED:
        return None
    if found and found.missed > _SERIOUS:
        warnings.warn(
            f"At rank {found.rank} the kernel lacks a variance of {found.missed:.3g} "
            "in the scores. rank=None is slower but exact, and a number also tunes the "
            "kernel for that rank.",
            stacklevel=7,
        )
    return found


def _count(kernel: Any) -> int:
    return len(kernel) if isinstance(kernel, tuple) else 1


@eqx.filter_jit
def _approximated(
    kernel: Any, sample: Sample, rank: int, keep_diagonal: bool
) -> tuple[Gram, Array]:
    features = sample.features(kernel)
    gram = low_rank_operator(features, rank, keep_diagonal)
    parts: Any = gram.grams if isinstance(kernel, tuple) else [gram]  # type: ignore[attr-defined]
    missed = [
        jnp.average(v.diag_inner() - part.diag() + part.remainder, 0, sample.weights)
        for v, part in zip(as_vectors(features), parts, strict=True)
    ]
    return gram, jax.nn.relu(jnp.stack(missed)).mean()
