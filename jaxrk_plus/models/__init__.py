"""Models as pure functions of RKHS vectors, which survive `jit`, `vmap` and `grad`."""

from jaxrk_plus.models import conditional, gpr, klr, nystrom
from jaxrk_plus.models.folds import Folds

__all__ = ["Folds", "conditional", "gpr", "klr", "nystrom"]
