r"""The radial basis function network: a few kernels whose centres are trained.

With $f(x) = \sum_j w_j\,k(x, c_j)$, `fit` minimises

$$\frac1{2n}\sum_i \|f(x_i) - y_i\|^2
+ \frac\rho2\Big(\|w\|^2 + \sum_j \|c_j\|^2\Big).$$

It is not convex in the centres, so the result depends on where they start. The basis
function $\exp(-r^2/\sigma^2)$ is `GaussianKernel(σ / √2)`.

>>> import jax, numpy as np
>>> from jaxrk_plus.kern import GaussianKernel
>>> from jaxrk_plus.rkhs import FiniteVec
>>> x = np.linspace(-4, 4, 50)[:, None]
>>> y = np.exp(-((x[:, 0] - 1.5) ** 2) / 2)
>>> features = FiniteVec(GaussianKernel(1.0), x)
>>> network = fit(features, y, centers=1, ridge=1e-8, key=jax.random.key(0))
>>> print(f"{network.features.insp_pts[0, 0]:.2f}")
1.50
"""

from jaxrk_plus.models.rbfnet.model import Network, fit
from jaxrk_plus.models.rbfnet.validation import Grid, cv_loss, grid_search

__all__ = ["Grid", "Network", "cv_loss", "fit", "grid_search"]
