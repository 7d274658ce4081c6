"""Models as pure functions of RKHS vectors, which survive `jit`, `vmap` and `grad`."""

from jaxrk_plus.models import klr
from jaxrk_plus.models.folds import Folds

__all__ = ["Folds", "klr"]
