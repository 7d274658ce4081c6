"""scikit-learn estimators: validation, labels and NumPy state around the models.

`KernelEstimator` and `KernelClassifier` hold the methods that the estimators share.
Their hooks for subclasses are private.
"""

from jaxrk_plus.estimators.base import KernelEstimator
from jaxrk_plus.estimators.classifier import KernelClassifier
from jaxrk_plus.estimators.logistic import KernelLogisticRegression

__all__ = ["KernelClassifier", "KernelEstimator", "KernelLogisticRegression"]
