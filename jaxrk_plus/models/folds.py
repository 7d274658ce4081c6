"""Cross-validation folds, as masks over one set of rows."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray

from jaxrk_plus._arrays import is_traced


class Folds(eqx.Module):
    """Which rows each fold trains on, and which it is scored on.

    As masks, all folds share one Gram matrix and one compiled program.
    """

    train: Bool[Array | np.ndarray, "q n"]
    test: Bool[Array | np.ndarray, "q n"]

    def __check_init__(self) -> None:
        if is_traced(self):
            return
        train, test = np.asarray(self.train), np.asarray(self.test)
        masks = train.dtype == test.dtype == bool and train.ndim == 2
        if not masks or train.shape != test.shape or np.any(train & test):
            raise ValueError(
                "folds must be two boolean masks shaped (folds, rows), and no fold may "
                "train on a row that it holds out."
            )

    @classmethod
    def random(cls, key: PRNGKeyArray, n: int, count: int) -> "Folds":
        """Deal n rows into `count` folds of equal size, to within one."""
        if not 2 <= count <= n:
            raise ValueError(f"{n} rows allow 2 to {n} folds, but got {count}.")
        test = jax.random.permutation(key, n) % count == jnp.arange(count)[:, None]
        return cls(~test, test)

    @classmethod
    def shuffled(cls, key: PRNGKeyArray, n: int, n_train: int, count: int) -> "Folds":
        """Split n rows `count` times independently, training on `n_train` each time."""
        if not 0 < n_train < n:
            raise ValueError(
                f"{n} rows allow n_train from 1 to {n - 1}, not {n_train}."
            )
        rows = jnp.broadcast_to(jnp.arange(n) < n_train, (count, n))
        train = jax.random.permutation(key, rows, axis=1, independent=True)
        return cls(train, ~train)

    @classmethod
    def from_labels(cls, labels: ArrayLike) -> "Folds":
        """Make one fold of the rows that share each label."""
        if is_traced(labels):
            raise TypeError(
                "Traced fold labels hide the number of folds. Build "
                "Folds.from_labels(labels) outside `jit`, and pass that in."
            )
        names, index = np.unique(np.asarray(labels), return_inverse=True)
        if index.ndim != 1 or len(names) < 2:
            raise ValueError("folds must label each row with one of two or more folds.")
        test = index == np.arange(len(names))[:, None]
        return cls(~test, test)

    @classmethod
    def from_splits(cls, splits: Iterable[tuple[Any, Any]], n: int) -> "Folds":
        """Read (train, test) index pairs, as a scikit-learn splitter yields them."""
        pairs = list(splits)
        masks = np.zeros((2, len(pairs), n), bool)
        for fold, (train, test) in enumerate(pairs):
            masks[0, fold, train] = masks[1, fold, test] = True
        return cls(masks[0], masks[1])


def as_folds(folds: Folds | ArrayLike, n: int, key: PRNGKeyArray | None) -> Folds:
    """Read folds given as masks, as a label for each row, or as a count and a key."""
    if isinstance(folds, Integral):
        if key is None:
            raise ValueError("Random folds need a key, such as key=jax.random.key(0).")
        return Folds.random(key, n, int(folds))
    masks = folds if isinstance(folds, Folds) else Folds.from_labels(folds)
    if masks.test.shape[1] != n:
        raise ValueError(f"folds cover {masks.test.shape[1]} rows, but there are {n}.")
    return masks
