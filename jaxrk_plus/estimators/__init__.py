"""scikit-learn estimators: validation, labels and NumPy state around the models."""

from jaxrk_plus.estimators.logistic import KernelLogisticRegression

__all__ = ["KernelLogisticRegression"]
