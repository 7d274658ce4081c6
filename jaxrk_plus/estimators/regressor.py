"""What all regressors share: real targets in, and predictions in their shape out."""

from typing import Any, ClassVar

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin

from jaxrk_plus.estimators.base import KernelEstimator
from jaxrk_plus.models.targets import as_outputs, standardization


class KernelRegressor(MultiOutputMixin, RegressorMixin, KernelEstimator):
    """A regressor of one output or several, fitted to standardised targets."""

    _y_checks: ClassVar[dict[str, bool]] = {"multi_output": True, "y_numeric": True}

    def predict(self, X: Any) -> np.ndarray:
        """Return the prediction for each row, with one column for each output."""
        return self._shaped(self._scores(X) * self._y_scale + self._y_shift)

    def _targets(self, y: Any, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self._flat, outputs = y.ndim == 1, np.asarray(as_outputs(y, len(y)), float)
        self._y_shift, self._y_scale = np.zeros(1), np.ones(outputs.shape[1])
        if self._standardizes():
            # Dividing by the extent first keeps the squares of any unit in range.
            used = outputs[weights > 0]
            extent = np.where(
                np.ptp(used, axis=0) > 0, np.ptp(used, axis=0), abs(used[0])
            )
            extent[extent == 0] = 1
            mean, deviation = standardization(
                (used - used[0]) / extent, weights[weights > 0], np
            )
            self._y_shift, self._y_scale = used[0] + mean * extent, deviation * extent
        return self._encoded(y, weights)

    def _encoded(self, y: Any, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        outputs = np.asarray(as_outputs(y, len(y), len(self._y_scale)), float)
        return (outputs - self._y_shift) / self._y_scale, weights

    def _standardizes(self) -> bool:
        return True

    def _shaped(self, values: np.ndarray) -> np.ndarray:
        """Drop the last axis, for the outputs, if `y` had none."""
        return values[..., 0] if self._flat else values
