"""Measuring the points of a path, and deciding when to stop along it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from jaxrk_plus._arrays import as_count

Score = Callable[[np.ndarray, np.ndarray, np.ndarray], float]


@dataclass(frozen=True)
class Plateau:
    """A stopping rule: stop once the last `window` errors have stopped falling.

    It compares an old error e₀ with a new one e₁, and stops when
    e₁/e₀ ≥ 1 - `threshold` or when e₀ is zero.

    >>> rule = Plateau("simple", 3)
    >>> rule([5.0, 2.0, 1.0, 1.5]), rule([2.0, 1.0, 2.1])
    (False, True)

    Args:
        kind: `"simple"` takes the window's ends. `"averaged"` and `"median"` take the
            mean or median of a tenth of it at each end. `"linear"` takes the ends of
            a line fitted to it.
        window: How many errors to look at. With fewer, it never stops.
        threshold: The share by which errors must fall.
    """

    kind: Literal["simple", "averaged", "median", "linear"] = "linear"
    window: int = 10
    threshold: float = 0.0

    def __post_init__(self) -> None:
        as_count(self.window, "window", 2)
        if self.kind not in ("simple", "averaged", "median", "linear"):
            raise ValueError(
                "A stopping rule is 'simple', 'averaged', 'median' or 'linear', not "
                f"{self.kind!r}."
            )

    def __call__(self, errors: Sequence[float]) -> bool:
        recent = np.asarray(errors, float)[-self.window :]
        if len(recent) < self.window:
            return False
        if self.kind == "linear":
            steps = np.arange(self.window) - (self.window - 1) / 2
            slope = steps @ (recent - recent[0]) / (steps @ steps)
            old, new = recent.mean() + slope * steps[[0, -1]]
        else:
            count = 1 if self.kind == "simple" else math.ceil(self.window / 10)
            typical: Any = np.median if self.kind == "median" else np.mean
            old, new = typical(recent[:count]), typical(recent[-count:])
        return bool(old <= 0 or new >= (1 - self.threshold) * old)


def rmse(y: np.ndarray, predicted: Any, sample_weight: np.ndarray) -> float:
    """Return the root of the weighted mean over rows of ‖y - predicted‖²."""
    errors = (y - predicted).reshape(len(y), -1)
    total = np.einsum("ij,ij,i->", errors, errors, sample_weight)
    return math.sqrt(total / sample_weight.sum())


def _misclassified(
    y: np.ndarray, predicted: np.ndarray, sample_weight: np.ndarray
) -> float:
    return np.average(
        (y != predicted).reshape(len(y), -1).any(1), weights=sample_weight
    )


def _coded(scores: np.ndarray, low: int) -> np.ndarray:
    """Give 1 or `low`: by the side of their midpoint, or by the best of several."""
    if scores.ndim == 2 and scores.shape[1] > 1:
        return np.where(np.arange(scores.shape[1]) == scores.argmax(1)[:, None], 1, low)
    return np.where(scores > (1 + low) / 2, 1, low)


def scorer(
    error: str | Callable, coding: str | Callable | None, y: np.ndarray, flat: bool
) -> Score:
    """Return the function of targets, scores and weights that the settings describe."""
    lows = {"sign": -1, "binary": 0}
    if coding is None and error == "misclassification":
        coding = "sign" if y.min() < 0 else "binary"
    if isinstance(coding, str) and coding not in lows:
        raise ValueError(
            f"coding must be 'sign', 'binary' or a function, not {coding!r}."
        )
    if isinstance(coding, str) and not np.isin(y, [lows[coding], 1]).all():
        raise ValueError(
            f"With the coding {coding!r}, y must hold {lows[coding]} and 1 alone."
        )
    measure = {"rmse": rmse, "misclassification": _misclassified}.get(error, error)  # type: ignore[arg-type]
    if not callable(measure):
        raise ValueError(
            f"error must be 'rmse', 'misclassification' or a function, not {error!r}."
        )

    def score(y: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> float:
        if flat:
            y, scores = y[:, 0], scores[:, 0]
        if coding is not None:
            scores = (
                _coded(scores, lows[coding])
                if isinstance(coding, str)
                else coding(scores)
            )
        return float(measure(y, np.asarray(scores), sample_weight=weights))

    return score
