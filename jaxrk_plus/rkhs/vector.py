"""Vectors whose atoms are a kernel at points."""

from collections.abc import Hashable, Sequence
from typing import Any, Literal

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxrk_plus._arrays import as_count, as_finite, is_traced
from jaxrk_plus.kern import Kernel, LinearKernel
from jaxrk_plus.kern.base import read_points
from jaxrk_plus.kern.composed import check_takes_elements, checked_kernel
from jaxrk_plus.kern.density import as_density
from jaxrk_plus.kern.points import common_points
from jaxrk_plus.kern.precomputed import GramRows, checked_gram
from jaxrk_plus.kern.rows import Rows
from jaxrk_plus.linalg import nonnegative
from jaxrk_plus.reduce import LinearReduce, Reduce
from jaxrk_plus.reduce.algebra import Chain
from jaxrk_plus.rkhs import mixtures
from jaxrk_plus.rkhs.base import Vec, as_chain
from jaxrk_plus.rkhs.products import Atoms


class FiniteVec(Vec):
    r"""A vector of RKHS elements $\phi_i = \sum_j A_{ij}\,k(x_j, \cdot)$.

    `Vec` has its arithmetic and inner products. The methods here read each element as
    a mixture of densities centred on the points.

    >>> from jaxrk_plus.kern import GaussianKernel
    >>> embedding = FiniteVec(GaussianKernel(1.0), [[0.0], [1.0]]).mean()
    >>> print(len(embedding), f"{embedding.inner()[0, 0]:.4f}")
    1 0.8033

    Args:
        k: The kernel.
        insp_pts: The points $x_j$ in the input space, shaped (n, d), dense or
            sparse. They set the precision of everything computed from the vector. Or
            another vector, whose elements are then the points.
        reduce: The reductions that make up $A$, first to last.
    """

    k: Kernel
    insp_pts: Float[Array, "n d"] | Rows | Vec
    reduce: Chain

    def __init__(
        self, k: Kernel, insp_pts: ArrayLike | Rows | Vec, reduce: Sequence[Reduce] = ()
    ) -> None:
        self.k = checked_kernel(k, "k")
        if isinstance(insp_pts, Vec | GramRows):
            check_takes_elements(k)
            self.insp_pts = insp_pts
        else:
            self.insp_pts = read_points(k, insp_pts, "insp_pts")
        self.reduce = as_chain(reduce)

    @classmethod
    def element(
        cls, k: Kernel, points: ArrayLike | Vec, weights: ArrayLike | None = None
    ) -> "FiniteVec":
        r"""Return the one element $\sum_j w_j k(x_j, \cdot)$; by default, $w_j = 1$."""
        atoms = cls(k, points)
        given = (
            np.ones(len(atoms)) if weights is None else as_finite(weights, "weights")
        )
        return atoms.combine(given.reshape(-1, 1))

    @classmethod
    def estimate(
        cls,
        k: Kernel,
        points: ArrayLike,
        of: Literal["support", "density"] = "support",
    ) -> "FiniteVec":
        r"""Fit one element to `points`, with weights $a \ge 0$ that sum to one.

        It holds the Gram matrix $K$, so it suits up to a few thousand points.

        Args:
            k: The kernel, whose values may not be negative.
            points: The sample.
            of: `"support"` minimises $\sum_i |(Ka)_i - 1|$ and then normalises, which
                is flat where there are points. `"density"` maximises the likelihood
                $\sum_i \log (Ka)_i$.
        """
        solvers = {
            "support": nonnegative.flattest_mixture,
            "density": nonnegative.likeliest_mixture,
        }
        if of not in solvers:
            raise ValueError(f"of must be 'support' or 'density', not {of!r}.")
        atoms = cls(k, points)
        weights = solvers[of](atoms.inner())
        if not is_traced(weights) and not np.isfinite(weights).all():
            raise ValueError(f"The {of} has no estimate: is {k!r} always positive?")
        return atoms.combine(weights[:, None])

    def embed(self, points: ArrayLike) -> "FiniteVec":
        if isinstance(self.insp_pts, Vec):
            given = isinstance(points, Vec)
            return FiniteVec(self.k, points if given else self.insp_pts.embed(points))
        rows = read_points(self.k, points, "points")
        if isinstance(self.insp_pts, GramRows):
            rows = self.insp_pts.new(rows)
        return FiniteVec(self.k, rows)

    def get_mean_var(self, keepdims: bool = False) -> tuple[Array, Array]:
        """Return the mean and variance of each column, for each normalised element.

        The variance includes the kernel's own. Negative weights can make it negative;
        `dens_proj` repairs them.

        Args:
            keepdims: Whether to keep the shape (len, d) where an axis has length one.
        """
        points = self._points
        own = as_density(self.k).var(points.shape[1]).astype(self.dtype)
        mean, spread = mixtures.moments(points, self.normalized().reduce)
        variance = spread + own
        return (mean, variance) if keepdims else (mean.squeeze(), variance.squeeze())

    def point_representant(
        self, method: Literal["inspace_point", "mean"] = "inspace_point"
    ) -> Float[Array, "len d"]:
        r"""Return one point for each element.

        Args:
            method: `"inspace_point"` gives the $x_j$ whose $k(x_j, \cdot)$ is nearest
                to the element. `"mean"` gives the mean of the normalised element.
        """
        points = self._points
        if method == "mean":
            return self.normalized().expect(points)
        if method != "inspace_point":
            raise ValueError(
                f"method must be 'inspace_point' or 'mean', not {method!r}."
            )
        atoms = FiniteVec(self.k, points)
        return points[jnp.argmin(atoms.diag_inner() - 2 * self.inner(atoms), 1)]

    def pos_proj(self, nsamps: int | None = None) -> "FiniteVec":
        """Return the nearest elements, on the same points, with no negative weight.

        It holds the Gram matrix of the points.

        Args:
            nsamps: The most points that an element may use. They are chosen greedily.
        """
        support = None if nsamps is None else as_count(nsamps, "nsamps")
        atoms = FiniteVec(self.k, self.insp_pts)
        weights = nonnegative.nearest_nonnegative(
            atoms.inner(), self.weights(), support
        )
        return atoms.extend_reduce([LinearReduce(weights)])

    def dens_proj(self, nsamps: int | None = None) -> "FiniteVec":
        """Return each element as a density: normalised, projected and normalised."""
        return self.normalized().pos_proj(nsamps).normalized()

    def sample(self, key: PRNGKeyArray, n: int) -> Float[Array, "len n d"]:
        """Draw n points from each element: a point by its weight, plus kernel noise.

        Raises:
            ValueError: If a weight is negative. Under `jit`, the draws are NaN.
        """
        weights = self.normalized().weights()
        if not is_traced(weights) and np.any(np.asarray(weights) < 0):
            raise ValueError(
                "Cannot sample with negative weights. Call dens_proj() first."
            )
        density = as_density(self.k)
        return mixtures.draw(key, density, self._points, weights, as_count(n, "n"))

    def effective_size(self) -> Float[Array, " len"]:
        r"""Return $(\sum_j A_{ij})^2 / \sum_j A_{ij}^2$: for an even bag, its size."""
        return mixtures.effective_sizes(self.reduce, jnp.ones(self.n_atoms, self.dtype))

    @property
    def _points(self) -> Array:
        if isinstance(self.insp_pts, Vec | Rows):
            raise TypeError(
                "This needs a vector on points, not on RKHS elements or sparse rows."
            )
        return self.insp_pts

    @property
    def _sources(self) -> tuple:
        return (self.insp_pts,)

    @property
    def _form(self) -> Hashable:
        if isinstance(self.insp_pts, Vec):
            return f"a kernel on ({self.insp_pts._form})"
        given = isinstance(self.insp_pts, GramRows)
        return "a precomputed kernel" if given else "a kernel on points"

    def _over(self, sources: Sequence, reduce: Sequence[Reduce]) -> "FiniteVec":
        return FiniteVec(self.k, sources[0], reduce)

    def _between(self, first: Sequence, second: Sequence, diag: bool) -> Array:
        return self.k(first[0], second[0], diag)

    def _atoms(self, other: Any) -> Atoms:
        if not all(eqx.is_array(v.insp_pts) for v in (self, other) if v is not None):
            return super()._atoms(other)
        if other is None:
            return Atoms(self.k, self._points, None)
        return Atoms(self.k, *common_points(self.insp_pts, other.insp_pts))


def precomputed(gram: Float[ArrayLike, "n n"], k: Kernel | None = None) -> FiniteVec:
    """Return the vector whose inner products are `gram`, as the input of any model.

    The points of its space are rows of inner products with these n elements, so a model
    fitted on it takes the m × n kernel matrix of new inputs.

    >>> precomputed([[2.0, 1.0], [1.0, 2.0]]).mean()([[1.0, 0.0]]).tolist()
    [[0.5]]

    Args:
        gram: A symmetric positive-semidefinite matrix.
        k: A kernel on those elements, such as `10.0 * LinearKernel()` for an amplitude.
    """
    matrix = jnp.asarray(checked_gram(gram, "gram"))
    rows = GramRows(jnp.arange(len(matrix)), matrix, jnp.diagonal(matrix))
    return FiniteVec(LinearKernel() if k is None else k, rows)
