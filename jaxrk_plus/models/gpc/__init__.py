r"""Gaussian process classification (Rasmussen and Williams, chapters 3 and 5).

The latent function has mean zero and covariance $K$. Two classes have the likelihood
$\sigma(yf)$ or $\Phi(yf)$; more have the softmax of one function for each class. The
posterior is found by Laplace's method, expectation propagation or sampling.

>>> import jax, numpy as np
>>> from jaxrk_plus.kern import GaussianKernel
>>> from jaxrk_plus.rkhs import FiniteVec
>>> x = np.linspace(-3, 3, 30)[:, None]
>>> y = abs(x[:, 0]) < 1.5
>>> model = fit(FiniteVec(10.0 * GaussianKernel(1.0), x), y, inference="ep")
>>> print(*(f"{p:.1f}" for p in model.predict_proba([[0.0], [2.5], [99.0]])[:, 1]))
1.0 0.0 0.5
>>> def evidence(kernel):
...     return log_evidence(FiniteVec(kernel, x), y)
>>> bool(jax.grad(evidence)(1.0 * GaussianKernel(1.0)).amplitude > 0)
True
"""

from jaxrk_plus.models.gpc.model import approximate, cv_loss, fit, log_evidence
from jaxrk_plus.models.gpc.posterior import (
    GaussianPosterior,
    Posterior,
    SampledPosterior,
)
from jaxrk_plus.models.gpc.sites import Approximation

__all__ = [
    "Approximation",
    "GaussianPosterior",
    "Posterior",
    "SampledPosterior",
    "approximate",
    "cv_loss",
    "fit",
    "log_evidence",
]
