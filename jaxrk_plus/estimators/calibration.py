"""Probabilities from the scores of a least-squares classifier."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.optimize import minimize
from scipy.special import log_softmax

_MOST_ROWS = 20_000


class Link(NamedTuple):
    """Makes probabilities proportional to softplus(score / `width`) to a `power`.

    Such scores already estimate probabilities, but stray below zero. The link is the
    same for each class and rises, so the best score stays the likeliest class.
    """

    width: float = 0.05
    power: float = 1.0

    def __call__(self, scores: Float[np.ndarray, "n c"]) -> Float[np.ndarray, "n c"]:
        """Return log probabilities, up to a constant for each row."""
        z = scores / self.width
        softplus = np.logaddexp(0, np.maximum(z, -30))
        return self.power * (np.log(softplus) + np.minimum(z + 30, 0))

    @classmethod
    def fit(
        cls, scores: np.ndarray, targets: np.ndarray, weights: np.ndarray
    ) -> "Link":
        """Minimise the log loss of the rows whose held-out `scores` are not NaN."""
        rows = np.flatnonzero(np.isfinite(scores[:, 0]))[:_MOST_ROWS]
        counts = targets[rows] * weights[rows, None] / weights[rows].mean()
        # One row's worth of doubt, so that a perfect score does not mean certainty.
        counts += 1 / counts.size
        start = np.log(cls())

        def loss(logs: np.ndarray) -> float:
            fitted = log_softmax(cls(*np.exp(logs))(scores[rows]), 1)
            return (np.sum((logs - start) ** 2) / 2 - np.sum(counts * fitted)) / len(
                rows
            )

        bounds = np.add.outer(start, [-5, 5])
        return cls(*np.exp(minimize(loss, start, method="L-BFGS-B", bounds=bounds).x))
