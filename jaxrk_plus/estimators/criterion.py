"""What a model tells the search about how to tune it."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Array

from jaxrk_plus.estimators.sample import Sample


class Criterion(eqx.Module):
    """A loss per row, to minimise over the kernel and the model's own settings."""

    @abc.abstractmethod
    def __call__(
        self, features: Any, settings: dict[str, Array], sample: Sample, start: Array
    ) -> tuple[Array, Array]:
        """Return the loss, and the next warm `start`."""

    @abc.abstractmethod
    def stopping(self, sample: Sample) -> dict[str, Any]:
        """Return the options of `tune` that say when to stop."""

    def first_start(self, sample: Sample) -> np.ndarray:
        """Return the `start` of the first evaluation."""
        return np.zeros_like(sample.targets)

    def effective_rows(self, sample: Sample) -> float:
        """Return how many observations the loss is a mean of, beside the hyperprior."""
        weights = sample.counts / sample.counts.max()
        return weights.sum() ** 2 / (weights**2).sum()

    def penalty(self, settings: dict[str, Array]) -> Any:
        """Return minus the log prior of the model's own settings."""
        return 0.0

    def noise(self, settings: dict, loss: float, sample: Sample) -> float:
        """Return the variance left unexplained in a real target, at a weight of 1."""
        return 0.0

    def leeway(self, settings: dict[str, Array]) -> Any:
        """Return the largest k(x, x) times a row's weight that can be solved with."""
        return 1e6


class Expectations(NamedTuple):
    """What a model expects of its kernel, for first guesses and the hyperprior.

    Attributes:
        unit: The natural size of the kernel's `signal`.
        start: The `signal` to start from, in that unit; or `None` if the model has a
            penalty of its own, and needs no amplitude.
        tie: The deviation among the logarithms of a parameter's copies for each column
            or class.
    """

    unit: Any
    start: Any
    tie: Any
