"""What the Gaussian process estimators share: tuning by a criterion of cubic cost."""

from collections.abc import Callable
from contextlib import nullcontext
from numbers import Integral
from typing import Any

import numpy as np

from jaxrk_plus.estimators.base import KernelEstimator
from jaxrk_plus.estimators.search import Stage, refined
from jaxrk_plus.estimators.threads import one_blas_thread


class EvidenceEstimator(KernelEstimator):
    """Tunes by the evidence, unless some rows must be held out together."""

    _by: str  # The criterion in force.

    def _fit(
        self, X: Any, y: Any, sample_weight: Any, groups: Any, report: Callable
    ) -> None:
        implied = groups is not None or not isinstance(self.cv, Integral)
        auto = "cv" if implied else "evidence"
        self._by = auto if self.criterion == "auto" else self.criterion
        if self.tune and groups is not None and self._by != "cv":
            raise ValueError(
                f"criterion={self.criterion!r} cannot keep groups together. Use 'cv'."
            )
        with (
            one_blas_thread()
            if np.asarray(y, object).shape[:1] <= (2048,)
            else nullcontext()
        ):
            super()._fit(X, y, sample_weight, groups, report)

    def _needs_folds(self) -> bool:
        return bool(self.tune) and self._by == "cv"


def rehearsed(rows: int, refine: Callable | None) -> list[Stage]:
    """Plan to end on `rows` rows, after rehearsals on far fewer."""
    sizes = [n for n in (256, 1024, 4096) if 2.5 * n < rows]
    return refined([*(Stage(n, rehearsal=True) for n in sizes), Stage(rows)], refine)
