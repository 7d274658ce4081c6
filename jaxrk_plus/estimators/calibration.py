"""Probabilities from the scores of classifiers that give none."""

from typing import NamedTuple, Self, TypeVar

import numpy as np
from jaxtyping import Float
from scipy.optimize import minimize
from scipy.special import expit, log_softmax, logsumexp

USUAL_SLOPE = 2.5  # The log odds on an SVM's margin.
_MOST_ROWS = 20_000


class Link(NamedTuple):
    """Makes probabilities proportional to softplus(score / `width`) to a `power`.

    Least-squares scores already estimate probabilities, but stray below zero. The link
    is the same for each class and rises, so the best score stays the likeliest class.
    """

    width: float = 0.05
    power: float = 1.0

    def __call__(self, scores: Float[np.ndarray, "n c"]) -> Float[np.ndarray, "n c"]:
        """Return log probabilities, up to a constant for each row."""
        z = scores / self.width
        softplus = np.logaddexp(0, np.maximum(z, -30))
        return self.power * (np.log(softplus) + np.minimum(z + 30, 0))


class Temperature(NamedTuple):
    """Makes log probabilities proportional to the scores."""

    slope: float

    def __call__(self, scores: Float[np.ndarray, "n c"]) -> Float[np.ndarray, "n c"]:
        return self.slope * scores


L = TypeVar("L", Link, Temperature)


def calibrated(
    first: L, scores: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> L:
    """Move `first` to minimise the log loss of the held-out `scores` that are known."""
    rows = np.flatnonzero(np.isfinite(scores[:, 0]))[:_MOST_ROWS]
    counts = targets[rows] * weights[rows, None] / weights[rows].mean()
    # One row's worth of doubt, so that a perfect score does not mean certainty.
    counts += 1 / counts.size
    start, known = np.log(first), scores[rows]

    def loss(logs: np.ndarray) -> float:
        fitted = log_softmax(type(first)(*np.exp(logs))(known), 1)
        # The prior is looser downwards, so that useless scores can count for nothing.
        moves = (logs - start) / np.where(logs < start, 3, 1)
        return (moves @ moves / 2 - np.sum(counts * fitted)) / len(rows)

    bounds = np.add.outer(start, [-5, 5])
    found = minimize(loss, start, method="L-BFGS-B", bounds=bounds)
    return type(first)(*np.exp(found.x))


class Coupling(NamedTuple):
    """Turns an SVM's scores into log probabilities, up to a constant for each row.

    Scores against each other class become odds, with a slope for each pair, and those
    combine as in Price, Knerr, Personnaz and Dreyfus (1995). No slope is negative and
    there are no offsets, so two classes are equally likely where the score is zero.
    """

    slopes: Float[np.ndarray, "c c"] | float = USUAL_SLOPE
    temperature: Temperature = Temperature(1.0)

    def __call__(self, scores: Float[np.ndarray, "n c *c"]) -> Float[np.ndarray, "n c"]:
        logits = self.slopes * scores
        return self.temperature(logits if scores.ndim == 2 else -logsumexp(-logits, 2))

    @classmethod
    def fit(cls, scores: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Self:
        """Calibrate on held-out scores."""
        first = cls()
        if scores.ndim == 3:
            first = cls(
                _pair_slopes(scores, targets.argmax(1), weights / weights.mean())
            )
        found = calibrated(first.temperature, first(scores), targets, weights)
        return first._replace(temperature=found)


def _pair_slopes(
    scores: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Fit each pair's sigmoid by bisection, under a log-normal prior on its slope."""
    margins, classes = scores[np.arange(len(labels)), labels], scores.shape[1]
    members = (labels == np.arange(classes)[:, None]) * weights
    logs = np.zeros((classes, classes))
    for step in 2.0 ** np.arange(1, -29, -1):
        logits = USUAL_SLOPE * np.exp(logs)[labels] * margins
        pull = members @ (logits * expit(-logits))
        logs += step * np.sign(pull + pull.T - logs)
    return USUAL_SLOPE * np.exp(logs)
