"""scikit-learn estimators: validation, labels and NumPy state around the models.

`KernelEstimator`, `KernelClassifier` and `KernelRegressor` hold the methods that the
estimators share. Their hooks for subclasses are private.
"""

from jaxrk_plus.estimators.base import KernelEstimator
from jaxrk_plus.estimators.classifier import KernelClassifier
from jaxrk_plus.estimators.gpc import GPClassifier
from jaxrk_plus.estimators.gpr import GPRegressor
from jaxrk_plus.estimators.logistic import KernelLogisticRegression
from jaxrk_plus.estimators.nystrom import (
    NystromClassifier,
    NystromEstimator,
    NystromRegressor,
)
from jaxrk_plus.estimators.rbfnet import (
    RBFNetClassifier,
    RBFNetEstimator,
    RBFNetRegressor,
)
from jaxrk_plus.estimators.regressor import KernelRegressor
from jaxrk_plus.estimators.svm import SVMClassifier

__all__ = [
    "GPClassifier",
    "GPRegressor",
    "KernelClassifier",
    "KernelEstimator",
    "KernelLogisticRegression",
    "KernelRegressor",
    "NystromClassifier",
    "NystromEstimator",
    "NystromRegressor",
    "RBFNetClassifier",
    "RBFNetEstimator",
    "RBFNetRegressor",
    "SVMClassifier",
]
