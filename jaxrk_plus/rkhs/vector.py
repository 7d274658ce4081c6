"""Vectors of RKHS elements."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxrk_plus._arrays import is_traced, known_equal
from jaxrk_plus.kern import Kernel
from jaxrk_plus.kern.points import as_points, common_points
from jaxrk_plus.reduce import Center, LinearReduce, Mean, Reduce, Sum, Take
from jaxrk_plus.reduce.base import lengths
from jaxrk_plus.rkhs.products import inner_products, same_space, squared_norms


class FiniteVec(eqx.Module):
    r"""A vector of RKHS elements $\phi_i = \sum_j A_{ij}\,k(x_j, \cdot)$.

    A single element is a vector of length one.

    >>> from jaxrk_plus.kern import GaussianKernel
    >>> embedding = FiniteVec(GaussianKernel(1.0), [[0.0], [1.0]]).mean()
    >>> print(len(embedding), f"{inner(embedding)[0, 0]:.4f}")
    1 0.8033

    Args:
        k: The kernel.
        insp_pts: The points $x_j$ in the input space, shaped (n, d). They set the
            precision of everything computed from the vector.
        reduce: The reductions that make up $A$, first to last.
    """

    k: Kernel
    insp_pts: Float[Array, "n d"]
    reduce: tuple[Reduce, ...]

    def __init__(
        self, k: Kernel, insp_pts: ArrayLike, reduce: Sequence[Reduce] = ()
    ) -> None:
        if not isinstance(k, Kernel):
            raise TypeError(
                f"k must be a Kernel, but got {k!r}. Wrap a function in FunctionKernel."
            )
        if isinstance(reduce, Reduce) or not all(isinstance(r, Reduce) for r in reduce):
            raise TypeError(f"reduce must be a list of reductions, but got {reduce!r}.")
        self.k = k
        self.insp_pts = as_points(insp_pts, "insp_pts", k.resolution())
        self.reduce = tuple(reduce)
        lengths(self.reduce, len(self.insp_pts))

    def __len__(self) -> int:
        return lengths(self.reduce, len(self.insp_pts))[-1]

    def __call__(self, points: ArrayLike) -> Float[Array, "len m"]:
        """Evaluate each element at each of the m `points`."""
        return self.inner(self.embed(points))

    def __getitem__(self, index: Any) -> "FiniteVec":
        """Pick elements by an integer, a slice, integers or a mask."""
        if not is_traced(index):
            index = np.arange(len(self))[index]
        return self.extend_reduce([Take(index.reshape(-1))])

    def embed(self, points: ArrayLike) -> "FiniteVec":
        r"""Return the elements $k(z, \cdot)$ of this vector's space at `points`."""
        return FiniteVec(self.k, as_points(points, "points", self.k.resolution()))

    def inner(self, other: "FiniteVec | None" = None) -> Float[Array, "len other"]:
        """Return the inner products with the elements of `other`; see `inner`."""
        other = self if other is None else other
        if not isinstance(other, FiniteVec):
            raise TypeError(
                f"An inner product needs two vectors, but got {type(other).__name__}. "
                "Call a vector to evaluate it at points."
            )
        x, y = common_points(self.insp_pts, other.insp_pts)
        return inner_products(
            same_space(self.k, other.k),
            x,
            None if known_equal(x, y) else y,
            self.reduce,
            None if other is self else other.reduce,
        )

    def diag_inner(self) -> Float[Array, " len"]:
        """Return each element's squared norm: the diagonal of `inner(self)`."""
        return squared_norms(self.k, self.insp_pts, self.reduce)

    def extend_reduce(self, reduce: Sequence[Reduce]) -> "FiniteVec":
        """Return the vector with more reductions applied."""
        return FiniteVec(self.k, self.insp_pts, (*self.reduce, *reduce))

    def combine(self, coef: Float[ArrayLike, "len c"]) -> "FiniteVec":
        """Return one linear combination of the elements for each column of `coef`."""
        return self.extend_reduce([LinearReduce(np.transpose(coef))])

    def sum(self) -> "FiniteVec":
        """Return the sum of the elements."""
        return self.extend_reduce([Sum()])

    def mean(self) -> "FiniteVec":
        """Return the mean of the elements."""
        return self.extend_reduce([Mean()])

    def centered(self) -> "FiniteVec":
        """Return the elements less their mean."""
        return self.extend_reduce([Center()])


def inner(u: FiniteVec, v: FiniteVec | None = None) -> Float[Array, "u v"]:
    r"""Return the matrix of inner products $\langle u_i, v_j\rangle = A\,k(X,Y)\,B^T$.

    It is computed in tiles, and so is its gradient: $k(X, Y)$ is never held. Vectors
    on the same points cost half as much. `v` defaults to `u`.

    Raises:
        ValueError: If the vectors' kernels or columns differ.
    """
    return u.inner(v)
