"""Linear kernels on sparse rows, whose products need no Gram matrix even in tiles."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrk_plus._arrays import cast_like
from jaxrk_plus.kern import Kernel, LinearKernel, PolynomialKernel, ScaledKernel
from jaxrk_plus.kern.base import per_column
from jaxrk_plus.kern.rows import SparseRows
from jaxrk_plus.linalg import matmul
from jaxrk_plus.linalg.sparse import SparseMatrix
from jaxrk_plus.reduce.algebra import transpose
from jaxrk_plus.reduce.base import apply_all
from jaxrk_plus.rkhs.base import Vec
from jaxrk_plus.rkhs.tiled import TiledGram
from jaxrk_plus.rkhs.vector import FiniteVec


class Affine(NamedTuple):
    """The kernel `amplitude` * (`part` without its offset + `offset`)."""

    amplitude: Any
    part: LinearKernel | PolynomialKernel
    offset: Any


def affine_form(kernel: Kernel) -> Affine | None:
    """Take a kernel v·xᵀy + s apart, or return `None` for any other."""
    if isinstance(kernel, ScaledKernel):
        form = affine_form(kernel.kernel)
        return form and form._replace(amplitude=form.amplitude * kernel.amplitude)
    if type(kernel) is LinearKernel:
        return Affine(1.0, kernel, 0.0)
    if type(kernel) is PolynomialKernel and kernel.degree == 1:
        return Affine(1.0, kernel, kernel.offset)
    return None


def is_sparse_linear(vector: Any) -> bool:
    """Whether `vector` is built on sparse rows by a linear kernel."""
    return (
        isinstance(vector, FiniteVec)
        and isinstance(vector.insp_pts, SparseRows)
        and affine_form(vector.k) is not None
    )


class SparseLinearGram(TiledGram):
    r"""$v\,X(X^\top\cdot) + s$, in time and memory for the entries of $X$ alone."""

    likes_batches: ClassVar[bool] = False  # What it gathers would leave the cache.
    vector: FiniteVec
    weighted: SparseMatrix
    origin: Float[Array, " u"]
    weighted_origin: Float[Array, " u"]
    offset: Float[Array, ""]
    norms: Float[Array, " n"]

    def __init__(self, vector: Any) -> None:
        rows, form = vector.insp_pts, affine_form(vector.k)
        assert form is not None
        scale = per_column(form.part.length_scale, rows, "length_scale")
        weights = cast_like(form.amplitude, rows) * jnp.atleast_1d(1 / scale) ** 2
        origin = _origin(vector)
        self.vector, self.origin = vector, rows.on_used(origin)
        self.norms = vector.diag_inner()
        self.weighted = rows.table.weighted(rows.on_used(weights))
        self.weighted_origin = rows.on_used(weights * origin)
        # On the columns that hold nothing, every row differs from the origin alike.
        unused = origin.at[rows.used].set(0, mode="drop")
        constant = cast_like(form.amplitude * form.offset, rows)
        self.offset = constant + jnp.sum(weights * unused * unused)

    def apply(self, v: Float[Array, "n c"]) -> Float[Array, "n c"]:
        rows: Any = self.vector.insp_pts
        coef = on_atoms(self.vector, v)
        total = coef.sum(0)
        slopes = rows.sums(coef) - self.origin[:, None] * total
        constant = self.offset * total - matmul(self.weighted_origin, slopes)
        scores = (self.weighted @ slopes)[rows.index] + constant
        return apply_all(self.vector.reduce, scores)

    def diag(self) -> Float[Array, " n"]:
        return self.norms


def on_slopes(features: Any, coef: Float[Array, "n c"]) -> tuple[FiniteVec, Array]:
    """Write c linear functions on c + 1 dense points: their slopes, and the origin.

    Returns:
        The vector of those points, and the functions' coefficients on it.
    """
    rows, coef, origin = features.insp_pts, on_atoms(features, coef), _origin(features)
    rest = 1 - coef.sum(0)
    points = (
        (rest[:, None] * origin).at[:, rows.used].add(rows.sums(coef).T, mode="drop")
    )
    own = jnp.eye(len(points), dtype=points.dtype)
    return FiniteVec(features.k, jnp.vstack([points, origin])), jnp.vstack([own, -rest])


def on_atoms(vector: Vec, coef: Array) -> Array:
    """Turn coefficients on the elements of `vector` into those on its atoms."""
    return apply_all(transpose(vector.reduce, vector.n_atoms), coef)


def _origin(vector: Any) -> Float[Array, " d"]:
    rows, form = vector.insp_pts, affine_form(vector.k)
    assert form is not None
    origin = per_column(form.part.origin, rows, "origin", default=0.0)
    return jnp.broadcast_to(origin, rows.shape[1:])
