r"""The support vector machine, through its dual.

With $Q_{ij} = y_i y_j k(x_i, x_j)$, `fit` minimises
$\frac12\alpha^TQ\alpha - \sum_i\alpha_i$ subject to $y^T\alpha = 0$ and
$0 \le \alpha_i \le C w_i$. Derivatives come from the KKT conditions. They hold between
the points where a row enters or leaves the margin.

>>> import jax, numpy as np
>>> from jaxrk_plus.kern import GaussianKernel
>>> from jaxrk_plus.rkhs import FiniteVec
>>> def score(length_scale):
...     features = FiniteVec(GaussianKernel(length_scale), [[-1.0], [1.0]])
...     return fit(features, [-1, 1], C=10.0)([[0.5]])[0]
>>> print(f"{score(1.0):.3f} {jax.grad(score)(1.0):.3f}")
0.645 -0.186
"""

from jaxrk_plus.models.svm.model import CrossValidation, cross_validate, cv_loss, fit
from jaxrk_plus.models.svm.schemes import SupportVectorModel

__all__ = ["CrossValidation", "SupportVectorModel", "cross_validate", "cv_loss", "fit"]
