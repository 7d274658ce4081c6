"""Solving and measuring a block of the path: many sizes and penalties on one basis."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxrk_plus._arrays import bucket
from jaxrk_plus.models.folds import Folds
from jaxrk_plus.models.nystrom.equations import Basis, Equations, Rows, equations_of
from jaxrk_plus.models.nystrom.scoring import Score
from jaxrk_plus.rkhs import Vec

_MOST_SCORES = 2**24  # How many predictions are held at a time.


@dataclass
class Measurer:
    """Fits and measures models on the folds of some rows, and keeps the time.

    Attributes:
        rows: The rows, with their targets as the user gave them.
        shift: What is taken off the targets for fitting.
        folds: The folds.
        score: The error.
        seconds: The time spent so far on each kind of work.
        equations: Each fold's equations, from the last call of `errors`.
    """

    rows: Rows
    shift: np.ndarray
    folds: Folds
    score: Score
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    equations: list[Equations] = field(default_factory=list)

    @contextmanager
    def timing(self, work: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[work] += time.perf_counter() - start

    def equations_of(self, basis: Basis, mask: Any) -> Equations:
        """Return the equations of some rows."""
        index, weights = self._padded(mask)
        y: Any = np.asarray(self.rows.y)[index] - self.shift
        return jax.block_until_ready(
            equations_of(basis, Rows(self.rows.features, index, y, weights))
        )

    def errors(
        self, basis: Basis, ridges: np.ndarray, sizes: np.ndarray, training: bool
    ) -> tuple[Float[np.ndarray, "2 r s"], Float[np.ndarray, "r s folds c 1+m"]]:
        """Return the held-out and training errors, and each model's coefficients."""
        errors, solutions = (
            np.full((len(self.folds.test), 2, len(ridges), len(sizes)), np.nan),
            [],
        )
        with self.timing("kernel"):
            self.equations = [
                self.equations_of(basis, train) for train in self.folds.train
            ]
        for fold, equations in enumerate(self.equations):
            with self.timing("fit"):
                solutions.append(
                    np.asarray(_solutions(basis, equations, ridges, sizes))
                )
            with self.timing("evaluation"):
                for side, masks in enumerate(
                    [self.folds.test, self.folds.train][: 1 + training]
                ):
                    found = list(
                        self._measured(basis.centers, solutions[-1], masks[fold])
                    )
                    errors[fold, side] = np.reshape(found, errors.shape[2:])
        held = self.folds.test @ np.asarray(self.rows.weights)
        return np.average(errors, 0, held), np.stack(solutions, 2)

    def held_out(
        self, centers: Vec, solutions: Float[np.ndarray, "folds c 1+m"]
    ) -> np.ndarray:
        """Return each fold's predictions for the rows that it holds out."""
        found = np.full(self.rows.y.shape, np.nan)
        for solution, test in zip(solutions, self.folds.test, strict=True):
            found[test] = self._scores(centers, solution[None], test)[0]
        return found

    def _padded(self, mask: Any) -> tuple[Any, Any]:
        """Number some rows, and others of weight zero so that programs are reused."""
        used = np.flatnonzero(mask)
        index = np.resize(used, bucket(len(used))).astype(np.int32)
        return index, np.asarray(self.rows.weights)[index] * (
            np.arange(len(index)) < len(used)
        )

    def _scores(self, centers: Vec, solutions: np.ndarray, mask: Any) -> np.ndarray:
        scores = _predict(
            centers, solutions, self.shift, self.rows.features, self._padded(mask)[0]
        )
        return np.asarray(scores)[..., : mask.sum()].swapaxes(1, 2)

    def _measured(
        self, centers: Vec, solutions: np.ndarray, mask: Any
    ) -> Iterator[float]:
        y, weights = np.asarray(self.rows.y)[mask], np.asarray(self.rows.weights)[mask]
        models = solutions.reshape(-1, *solutions.shape[2:])
        parts = min(-(-len(models) * y.size // _MOST_SCORES), len(models))
        for part in np.array_split(models, parts):
            for scores in self._scores(centers, part, mask):
                yield (
                    self.score(y, scores, weights)
                    if np.isfinite(scores[0, 0])
                    else np.nan
                )


@eqx.filter_jit
def _solutions(
    basis: Basis, equations: Equations, ridges: Any, sizes: Any
) -> Float[Array, "r s c 1+m"]:
    """Solve for each pair. A leading block of a factor is that size's own factor."""

    def solve(ridge: Array) -> Array:
        system = equations.factor(basis, ridge)
        forward = system.whiten(equations.cross / equations.weight)
        kept = (jnp.arange(len(forward))[:, None] <= sizes)[..., None] * forward[
            :, None
        ]
        coef = basis.coef(system.unwhiten(kept.reshape(len(kept), -1)))
        return jnp.moveaxis(coef.reshape(kept.shape), 0, 2)

    return lax.map(solve, ridges.astype(basis.penalty.dtype))


@eqx.filter_jit
def _predict(
    centers: Vec, solutions: Any, shift: Any, features: Vec, index: Any
) -> Float[Array, "s c n"]:
    functions = centers.combine(solutions[..., 1:].reshape(-1, len(centers)).T)
    scores = functions.inner(features[index]).reshape(*solutions.shape[:2], -1)
    return scores + (solutions[..., 0] + shift)[..., None]
