"""Differentiable RKHS vectors, and kernel models that tune themselves.

- The `jaxrk_plus.estimators`, also importable from here, scale, tune and fit in one
  call.
- `jaxrk_plus.kern`, `jaxrk_plus.reduce` and `jaxrk_plus.rkhs` hold kernels, reductions,
  vectors of RKHS elements and operators between them.
- `jaxrk_plus.models` holds the models as pure functions, which `jax.grad` passes
  through, and `tune` minimises any loss over any pytree.
- `jaxrk_plus.stats` holds the MMD, the HSIC and their permutation tests.
"""

from typing import TYPE_CHECKING, Any

from jaxrk_plus import constraints, kern, linalg, models, reduce, rkhs, stats, tuning
from jaxrk_plus.tuning import tune

if TYPE_CHECKING:
    from jaxrk_plus.estimators import GPClassifier as GPClassifier
    from jaxrk_plus.estimators import GPRegressor as GPRegressor
    from jaxrk_plus.estimators import (
        KernelLogisticRegression as KernelLogisticRegression,
    )
    from jaxrk_plus.estimators import NystromClassifier as NystromClassifier
    from jaxrk_plus.estimators import NystromRegressor as NystromRegressor
    from jaxrk_plus.estimators import RBFNetClassifier as RBFNetClassifier
    from jaxrk_plus.estimators import RBFNetRegressor as RBFNetRegressor
    from jaxrk_plus.estimators import SVMClassifier as SVMClassifier

__all__ = [
    "constraints",
    "estimators",
    "kern",
    "linalg",
    "models",
    "reduce",
    "rkhs",
    "stats",
    "tune",
    "tuning",
]
_ESTIMATORS = (
    "GPClassifier",
    "GPRegressor",
    "KernelLogisticRegression",
    "NystromClassifier",
    "NystromRegressor",
    "RBFNetClassifier",
    "RBFNetRegressor",
    "SVMClassifier",
)


def __getattr__(name: str) -> Any:
    # Estimators load on first use, so that the core does not import scikit-learn.
    if name not in _ESTIMATORS:
        raise AttributeError(f"module 'jaxrk_plus' has no attribute {name!r}")
    from jaxrk_plus import estimators

    return getattr(estimators, name)
