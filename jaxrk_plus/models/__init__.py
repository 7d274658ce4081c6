"""Models as pure functions of RKHS vectors, which survive `jit`, `vmap` and `grad`."""

from jaxrk_plus.models import conditional, gpc, gpr, klr, nystrom, rbfnet, svm
from jaxrk_plus.models.folds import Folds

__all__ = ["Folds", "conditional", "gpc", "gpr", "klr", "nystrom", "rbfnet", "svm"]
