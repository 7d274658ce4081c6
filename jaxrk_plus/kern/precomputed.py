"""Rows of a kernel matrix that the user has computed."""

from dataclasses import replace
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrk_plus._arrays import is_traced
from jaxrk_plus.kern.points import Elements, as_points
from jaxrk_plus.kern.rows import Rows


class GramRows(Rows, Elements):
    """Elements known only by their inner products with n training elements.

    Attributes:
        table: Those products; or `None` for training elements that meet only new ones.
        norms: The squared norms of the training elements, or `None` for new ones.
    """

    table: Float[Array, "m n"] | None
    norms: Float[Array, " n"] | None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self._known.shape[-1]

    @property
    def dtype(self) -> jnp.dtype:
        return self._known.dtype

    def for_queries(self) -> Self:
        return replace(self, table=None)

    def new(self, products: Any) -> Self:
        """Return the elements that have these products with the training ones."""
        if products.shape[1] != self.shape[1]:
            raise ValueError(
                f"Expected products with all {self.shape[1]} training rows, but got "
                f"{products.shape[1]} columns."
            )
        return type(self)(jnp.arange(len(products)), products, None)

    def products(self, other: Any, diag: bool) -> tuple[Array, Array, Array]:
        """@private"""
        if not isinstance(other, GramRows) or (
            self.norms is None and other.norms is None
        ):
            raise ValueError(
                "This needs the kernel among new rows, which a precomputed matrix does "
                "not hold. Give a TableKernel over all rows, with row numbers as X."
            )
        xx, yy = (
            jnp.full(len(r), jnp.nan, r.dtype) if r.norms is None else r.norms[r.index]
            for r in (self, other)
        )
        if diag and other is self:
            return xx, xx, xx
        rows, columns = self.index if diag else self.index[:, None], other.index
        if self.table is None or other.norms is None:
            dots = jnp.asarray(other.table)[columns, rows]
        else:
            dots = jnp.asarray(self.table)[rows, columns]
        return dots, xx if diag else xx[:, None], yy

    @property
    def _known(self) -> Any:
        return self.table if self.norms is None else self.norms


def checked_gram(value: Any, name: str) -> Float[Any, "n n"]:
    """Return a precomputed Gram matrix, or raise if it evidently is none."""
    matrix = as_points(value, name)
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(
            f"{name} must be the square kernel matrix of the training rows, but has "
            f"shape {matrix.shape}."
        )
    if is_traced(matrix):
        return matrix
    known = np.asarray(matrix)
    bound = np.sqrt(np.maximum(np.diagonal(known), 0))
    slack = 1e-4 * max(known.max(), -known.min())
    for rows in (slice(i, i + 256) for i in range(0, len(known), 256)):
        if np.abs(known[rows] - known[:, rows].T).max() > slack:
            raise ValueError(f"{name} must be symmetric, as a kernel matrix is.")
        if np.any(np.abs(known[rows]) > np.outer(bound[rows], bound) + 10 * slack):
            raise ValueError(
                f"{name} is not positive semidefinite: an entry exceeds its diagonal. "
                "Give similarities, not distances."
            )
    return matrix
