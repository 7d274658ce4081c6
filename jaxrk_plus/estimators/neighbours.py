"""What nearest neighbours say of the noise, with no model at all."""

from typing import NamedTuple

import numpy as np
from sklearn.neighbors import NearestNeighbors

from jaxrk_plus.estimators.sample import Sample
from jaxrk_plus.estimators.tables import rescaled

_QUERIES = 1024


class Neighbours(NamedTuple):
    """The differences between rows and their nearest neighbours.

    Attributes:
        distance: The median distance, in the units given.
        noise: An upper bound on the noise of a row of weight 1, averaged over the
            outputs. A model that finds more has missed structure at this distance.
    """

    distance: float
    noise: float

    @classmethod
    def of(cls, sample: Sample, units: np.ndarray) -> "Neighbours":
        points, count = rescaled(sample.points, 0 * units, units), min(
            len(sample), _QUERIES
        )
        apart, pairs = (
            NearestNeighbors(n_neighbors=2).fit(points).kneighbors(points[:count])
        )
        gaps = np.diff(sample.targets[pairs], axis=1)[:, 0]
        noise = np.mean(gaps**2 / (1 / sample.weights[pairs]).sum(1, keepdims=True))
        return cls(float(np.median(apart[:, 1])), float(noise * (1.3 + 5 / count**0.5)))
