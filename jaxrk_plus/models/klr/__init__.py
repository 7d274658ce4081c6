r"""Multiclass kernel logistic regression (Seeger, JMLR 9, 2008).

With $\tilde K = K + \sigma^2 11^T$ and scores $u = \tilde K\alpha$, `fit` minimises

$$\Phi = \sum_i w_i\,[\operatorname{logsumexp}(u_i) - y_i^T u_i]
+ \tfrac12 \alpha^T \tilde K \alpha.$$

The kernel's amplitude is the only regulariser: it plays the part of an SVM's C.

>>> import jax, numpy as np
>>> from jaxrk_plus.kern import GaussianKernel
>>> from jaxrk_plus.rkhs import FiniteVec
>>> x = np.linspace(-3, 3, 30)[:, None]
>>> y = abs(x[:, 0]) < 1.5
>>> fit(FiniteVec(10.0 * GaussianKernel(1.0), x), y)([[0.0], [3.0]]).argmax(1).tolist()
[1, 0]
>>> def criterion(kernel):
...     return cv_loss(FiniteVec(kernel, x), y, np.arange(30) % 5)
>>> bool(jax.grad(criterion)(10.0 * GaussianKernel(1.0)).amplitude < 0)
True
"""

from jaxrk_plus.models.klr.model import (
    CrossValidation,
    LogisticModel,
    cross_validate,
    cv_loss,
    fit,
)

__all__ = ["CrossValidation", "LogisticModel", "cross_validate", "cv_loss", "fit"]
