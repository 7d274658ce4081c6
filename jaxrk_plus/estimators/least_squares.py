"""What the estimators that fit a few centres by ridge regression share."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrk_plus.estimators.base import KernelEstimator
from jaxrk_plus.estimators.calibration import Link, calibrated
from jaxrk_plus.estimators.candidate import Candidate
from jaxrk_plus.estimators.classifier import KernelClassifier
from jaxrk_plus.estimators.criterion import Criterion, Expectations
from jaxrk_plus.estimators.sample import Sample
from jaxrk_plus.estimators.search import Search


class LeastSquaresEstimator(KernelEstimator):
    """Tunes the kernel and a `ridge` by the logarithm of a held-out squared error."""

    def _calibrate(self, scores: np.ndarray, sample: Sample) -> None:
        """Learn what there is to learn from held-out scores."""

    def _expectations(self, sample: Sample) -> Expectations:
        return Expectations(sample.counts.mean(), None, tie=1.5)

    def _settings(self, sample: Sample) -> dict[str, tuple[float, bool]]:
        if is_one(self.ridge):
            return {"ridge": (np.ravel(self.ridge)[0], True)}
        return {"ridge": (0.1 / min(len(sample), 2048), False)}

    def _first_candidate(self, search: Search, mode: bool | str) -> Candidate:
        candidate = super()._first_candidate(search, mode)
        return replace(candidate, held=("ridge",) * is_one(self.ridge))

    def _can_learn(
        self, candidate: Candidate, sample: Sample, refine: Callable | None
    ) -> bool:
        """Whether the targets vary, and the kernel has something to tune."""
        return np.ptp(sample.targets, axis=0).any() and bool(
            refine or candidate.free_names()
        )

    def _loss_by_chance(self, sample: Sample) -> float:
        mean = np.average(sample.targets, 0, sample.weights)
        variance = np.average((sample.targets - mean) ** 2, 0, sample.weights).sum()
        return np.log(variance or 1) / 2 - 0.03


class LeastSquaresClassifier(LeastSquaresEstimator, KernelClassifier):
    """Regresses on class indicators, and calibrates on their held-out scores."""

    _link = Link()

    def _calibrate(self, scores: np.ndarray, sample: Sample) -> None:
        self._link = calibrated(Link(), scores, sample.targets, sample.weights)

    def _scores(self, X: Any, *args: Any, **options: Any) -> np.ndarray:
        scores = super()._scores(X, *args, **options)
        return self._link(scores)


class LogError(Criterion):
    """The log of a held-out RMSE, which is a normal log likelihood for each row."""

    def barrier(self, ridge: Array) -> Array:
        """Zero, until a tuned `ridge` nears rounding error."""
        return jnp.minimum(jnp.log(ridge / 1e-10), 0) ** 2

    def stopping(self, sample: Sample) -> dict[str, Any]:
        return {
            "tol": 0.0,
            "atol": 5e-4 if len(sample) <= 8192 else 2e-3,
            "max_iter": 100,
        }

    def noise(self, settings: dict, loss: float, sample: Sample) -> float:
        return np.exp(2 * loss) * sample.weights.mean() / sample.targets.shape[1]

    def leeway(self, settings: dict) -> Any:
        return np.inf


def is_one(value: Any) -> bool:
    """Whether a setting is a single value, and not several or `None`."""
    return value is not None and np.size(value) == 1
