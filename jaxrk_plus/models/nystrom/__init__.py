r"""Nyström ridge regression and its path (Rudi, Camoriano and Rosasco, NIPS 2015).

Over the span of m centres, `fit` minimises the weighted mean squared error plus
$\lambda\|f\|^2$:

$$(K_{nm}^\top K_{nm} + n\lambda K_{mm})\,\alpha = K_{nm}^\top Y.$$

Rows stream through in tiles, so it takes O(nm²) time and O(m²) memory beyond the data.
`path` scores every number of centres and every penalty for little more.

>>> import jax, numpy as np
>>> from jaxrk_plus.kern import GaussianKernel
>>> from jaxrk_plus.rkhs import FiniteVec
>>> x = np.linspace(0, 6, 500)[:, None]
>>> features, y = FiniteVec(GaussianKernel(1.0), x), np.sin(x[:, 0])
>>> model = fit(features, y, centers=features[::25], ridge=1e-6)
>>> print(f"{model([[1.0]])[0]:.2f}")
0.84
"""

from jaxrk_plus.models.nystrom.centers import choose_centers
from jaxrk_plus.models.nystrom.model import NystromModel, fit, holdout_loss
from jaxrk_plus.models.nystrom.scoring import Plateau
from jaxrk_plus.models.nystrom.search import Path, path

__all__ = [
    "NystromModel",
    "Path",
    "Plateau",
    "choose_centers",
    "fit",
    "holdout_loss",
    "path",
]
