"""What all classifiers share: labels in, and labels and probabilities out."""

from typing import Any

import numpy as np
from scipy.special import entr, log_softmax, softmax
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets

from jaxrk_plus.estimators.base import KernelEstimator
from jaxrk_plus.estimators.sample import Sample
from jaxrk_plus.models import expected_losses


class KernelClassifier(ClassifierMixin, KernelEstimator):
    """A classifier whose scores are log probabilities, up to a constant per row."""

    _all_classes: Any = None  # Given where the first rows may lack some.

    def predict(self, X: Any, loss: Any = None) -> np.ndarray:
        """Return the likeliest label of each row, or that of the least expected `loss`.

        Args:
            X: The inputs.
            loss: A matrix whose entry (c, k) is the cost of predicting class c when the
                truth is k, in the order of `classes_`.
        """
        chances = self.predict_proba(X)
        best = (-chances if loss is None else expected_losses(chances, loss)).argmin(1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the class probabilities, with one column for each of `classes_`."""
        return softmax(self._scores(X), 1)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithm of `predict_proba`, without underflow."""
        return log_softmax(self._scores(X), 1)

    def decision_function(self, X: Any) -> np.ndarray:
        """Return the class scores or, for two classes, the log odds of the second."""
        scores = self.predict_log_proba(X)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def _targets(self, y: Any, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        check_classification_targets(y)
        self.classes_ = np.unique(y if self._all_classes is None else self._all_classes)
        totals = np.bincount(self._numbers(y), weights, len(self.classes_))
        self._factors = factors = self._class_factors(totals)
        if (present := np.count_nonzero(factors * totals)) < 2:
            raise ValueError(
                f"y needs two or more classes with positive weight, but has {present} "
                "class. Check y, sample_weight and class_weight."
            )
        return self._encoded(y, weights)

    def _encoded(self, y: Any, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        index = self._numbers(y)
        return np.eye(len(self.classes_))[index], weights * self._factors[index]

    def _numbers(self, y: Any) -> np.ndarray:
        labels, index = np.unique(y, return_inverse=True)
        if stray := set(labels.tolist()) - set(self.classes_.tolist()):
            raise ValueError(
                f"y holds {stray}, but the classes are {self.classes_.tolist()}."
            )
        return np.searchsorted(self.classes_, labels)[index]

    def _loss_by_chance(self, sample: Sample) -> float:
        return 0.95 * float(entr(np.average(sample.targets, 0, sample.weights)).sum())

    def _class_factors(self, totals: np.ndarray) -> np.ndarray:
        if self.class_weight == "balanced":
            return totals[totals > 0].mean() / np.where(totals > 0, totals, np.inf)
        chosen, labels = self.class_weight or {}, self.classes_.tolist()
        # A fold may lack a class, so a stray label is wrong only if one is missing.
        if (stray := set(chosen) - set(labels)) and set(labels) - set(chosen):
            raise ValueError(
                f"class_weight names {stray}, but the classes are {labels}."
            )
        return np.array([chosen.get(label, 1.0) for label in labels], float)
