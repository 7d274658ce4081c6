"""The Gram operator of a vector: stored if it fits, tiled if it does not."""

from collections.abc import Sequence
from typing import Any, Literal

from jaxrk_plus.linalg import (
    Gram,
    PerColumnGram,
    PivotedGram,
    StoredGram,
    pivoted_cholesky,
)
from jaxrk_plus.rkhs.base import Vec
from jaxrk_plus.rkhs.linear import SparseLinearGram, is_sparse_linear
from jaxrk_plus.rkhs.tiled import TiledGram

Features = Vec | Sequence[Vec]
Storage = Literal["auto", "stored", "tiled"]

# Differentiating a stored matrix briefly takes about four times its size.
_MOST_STORED_BYTES = 2**30


def gram_operator(features: Features, storage: Storage = "auto") -> Gram:
    """Return the Gram operator of a vector, or of one vector for each output.

    Args:
        features: A vector, or a sequence of equally long ones.
        storage: `"auto"` stores matrices that take at most 1 GiB in all. That of a
            linear kernel on sparse rows is never formed, unless this is `"stored"`.
    """
    vectors = as_vectors(features)
    if storage not in ("auto", "stored", "tiled"):
        raise ValueError(f"Storage is 'auto', 'stored' or 'tiled', not {storage!r}.")
    store = storage == "stored" or (storage == "auto" and can_store(vectors))

    def operator(vector: Vec) -> Gram:
        if storage != "stored" and is_sparse_linear(vector):
            return SparseLinearGram(vector)
        return StoredGram(vector.inner()) if store else TiledGram(vector)

    grams = tuple(map(operator, vectors))
    return grams[0] if isinstance(features, Vec) else PerColumnGram(grams)


def low_rank_operator(features: Features, rank: int, keep_diagonal: bool) -> Gram:
    """Like `gram_operator`, with each matrix approximated by `pivoted_cholesky`."""
    grams = tuple(
        pivoted_cholesky(TiledGram(vector), rank, keep_diagonal=keep_diagonal)
        for vector in as_vectors(features)
    )
    return grams[0] if isinstance(features, Vec) else PerColumnGram(grams)


def can_store(vectors: Sequence[Vec]) -> bool:
    """Whether the Gram matrices of `vectors` are small enough to hold."""
    return sum(len(v) ** 2 * v.dtype.itemsize for v in vectors) <= _MOST_STORED_BYTES


def as_seen_by(gram: Gram | Storage, features: Any) -> Any:
    """Return the elements that `gram` stands for: at low rank, their projections.

    A model fitted at low rank must predict with those, or it would be another model.
    """
    if isinstance(gram, PerColumnGram) and isinstance(features, tuple):
        return tuple(map(as_seen_by, gram.grams, features))
    if not (isinstance(gram, PivotedGram) and isinstance(features, Vec)):
        return features
    basis = features[gram.pivots].compact().combine(gram.whitener.T)
    return basis.combine(gram.factor.T)


def as_vectors(features: Features) -> tuple[Vec, ...]:
    """Return one vector, or one for each output, as a checked tuple."""
    vectors = tuple(features) if isinstance(features, list | tuple) else (features,)
    checked = tuple(v for v in vectors if isinstance(v, Vec))
    if not checked or len(checked) != len(vectors):
        raise TypeError(
            "features must be an RKHS vector, such as FiniteVec(kernel, X), or a list "
            f"of them, but got {type(features).__name__}."
        )
    if len(sizes := {len(v) for v in checked}) > 1:
        raise ValueError(f"features must be equally long, but got {sorted(sizes)}.")
    return checked
