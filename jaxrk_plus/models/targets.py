"""Reading targets: class labels, hard or soft, and real outputs."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxrk_plus._arrays import as_finite, as_weights, is_traced


def class_counts(
    y: ArrayLike, n: int, n_classes: int | None, sample_weight: ArrayLike | None
) -> Float[Array, "n c"]:
    """Return each row's weight for each class.

    Bad values raise `ValueError`. Traced ones cannot, so they turn into NaN.
    """
    weights = as_weights(sample_weight, n, "sample_weight")[:, None]
    y = as_finite(y, "y")
    xp: Any = jnp if is_traced((y, weights)) else np
    if y.ndim not in (1, 2) or len(y) != n:
        raise ValueError(f"y must have shape ({n},) or ({n}, classes), not {y.shape}.")
    if not is_traced(y):
        y = np.asarray(y)
    if y.ndim == 1:
        if n_classes is None and is_traced(y):
            raise TypeError("Traced labels hide the number of classes; pass n_classes.")
        y = y[:, None] == np.arange(n_classes or max(int(y.max()) + 1, 2))
    if y.shape[1] < 2 or n_classes not in (None, y.shape[1]):
        wanted = n_classes or "two or more"
        raise ValueError(f"y must cover {wanted} classes, but covers {y.shape[1]}.")
    valid = (
        abs((jnp if is_traced(y) else np).where(y < 0, np.inf, y * 1.0).sum(1) - 1)
        < 1e-3
    )
    if not is_traced(valid) and not valid.all():
        raise ValueError(
            "y must hold class numbers 0, 1, 2, ..., or rows of probabilities that sum "
            f"to one, but row {np.argmin(valid)} does not."
        )
    return xp.where(valid[:, None] & (weights >= 0), weights * y, np.nan)


def signed_class_counts(
    y: ArrayLike, n: int, n_classes: int | None, sample_weight: ArrayLike | None
) -> Float[Array, "n c"]:
    """Like `class_counts`, where two classes are the default and may be -1 and 1."""
    y, n_classes = _unsigned(y, n_classes)
    return class_counts(y, n, n_classes, sample_weight)


def class_numbers(y: ArrayLike, n: int, n_classes: int | None) -> tuple[Any, int]:
    """Read labels as `signed_class_counts` does, and count the classes.

    Bad values raise `ValueError`. Traced ones cannot, so they turn into -1.
    """
    labels, n_classes = _unsigned(y, n_classes)
    if labels.shape != (n,):
        raise ValueError(f"y must have shape ({n},), not {labels.shape}.")
    classes = n_classes or max(int(labels.max()) + 1, 2)
    valid = (labels >= 0) & (labels < classes) & (labels % 1 == 0)
    if is_traced(labels):
        return jnp.where(valid, labels, -1).astype(jnp.int32), classes
    if not valid.all():
        raise ValueError(
            f"y must hold -1 and 1, or class numbers from 0 to {classes - 1}, but row "
            f"{np.argmin(valid)} does not."
        )
    return labels.astype(np.int32), classes


def _unsigned(y: ArrayLike, n_classes: int | None) -> tuple[Any, int | None]:
    labels = as_finite(y, "y")
    if labels.ndim != 1:
        return labels, n_classes
    xp: Any = jnp if is_traced(labels) else np
    signed = xp.all(xp.abs(labels) == 1)
    return xp.where(signed, xp.maximum(labels, 0), labels), n_classes or (
        2 if is_traced(labels) else None
    )


def as_outputs(y: ArrayLike, n: int, count: int | None = None) -> Float[Array, "n c"]:
    """Return real targets with one column for each output, and `count` if given."""
    array = as_finite(y, "y")
    if array.ndim not in (1, 2) or len(array) != n or array.size == 0:
        raise ValueError(
            f"y must have shape ({n},) or ({n}, outputs), not {array.shape}."
        )
    outputs = array.reshape(n, -1)
    if count not in (None, outputs.shape[1]):
        raise ValueError(f"y must have {count} outputs, but has shape {array.shape}.")
    return outputs


def standardization(y: Any, weights: Any, xp: Any = jnp) -> tuple[Any, Any]:
    """Return each column's weighted mean, and its deviation or 1 if it has none."""
    share = (weights / xp.maximum(weights.sum(), xp.finfo(y.dtype).tiny))[:, None]
    # Measured from a row that counts, a constant column is exactly zero.
    first = y[xp.argmax(weights)]
    mean = (share * (y - first)).sum(0)
    variance = (share * (y - first - mean) ** 2).sum(0)
    return first + mean, xp.sqrt(xp.where(variance > 0, variance, 1))
