"""Models as pure functions of RKHS vectors, which survive `jit`, `vmap` and `grad`."""

from jaxrk_plus.models import conditional, gpc, gpr, klr, nystrom, rbfnet, svm
from jaxrk_plus.models.folds import Folds
from jaxrk_plus.models.hierarchy import Hierarchy, TreeScores, expected_losses

__all__ = [
    "Folds",
    "Hierarchy",
    "TreeScores",
    "conditional",
    "expected_losses",
    "gpc",
    "gpr",
    "klr",
    "nystrom",
    "rbfnet",
    "svm",
]
