"""Gram operators: all that a solver may ask of a kernel matrix."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jaxrk_plus.linalg.precision import matmul


class Gram(eqx.Module):
    """A symmetric positive-semidefinite n × n matrix, however it is held.

    A subclass needs only `apply` and `diag`. One that holds a different matrix for
    each column it is applied to gives `diag`, `columns` and `dense` a leading axis.
    """

    @abc.abstractmethod
    def apply(self, v: Float[Array, "n c"]) -> Float[Array, "n c"]:
        """Return the product with the columns of `v`."""

    @abc.abstractmethod
    def diag(self) -> Float[Array, "*c n"]:
        """Return the diagonal."""

    def columns(self, index: Int[Array, " r"]) -> Float[Array, "*c n r"]:
        """Return the columns at `index`."""
        chosen = jnp.arange(len(self))[:, None] == index
        return self.apply(chosen.astype(self.dtype))

    def block(
        self, rows: Int[Array, " q"], columns: Int[Array, " r"]
    ) -> Float[Array, "*c q r"]:
        """Return the entries at these rows and columns."""
        return self.columns(columns)[..., rows, :]

    def take(self, index: Int[Array, " r"]) -> "Gram":
        """Return the Gram matrix of the elements at `index`."""
        return StoredGram(self.block(index, index))

    def dense(self) -> Float[Array, "*c n n"]:
        """Return the whole matrix."""
        return self.columns(jnp.arange(len(self)))

    @property
    def dtype(self) -> jnp.dtype:
        return eqx.filter_eval_shape(self.diag).dtype

    def __len__(self) -> int:
        return eqx.filter_eval_shape(self.diag).shape[-1]

    def __matmul__(self, v: Float[Array, "n *c"]) -> Float[Array, "n *c"]:
        return self.apply(v.reshape(len(v), -1)).reshape(v.shape)


class StoredGram(Gram):
    """A matrix held in memory."""

    matrix: Float[Array, "n n"]

    def apply(self, v: Float[Array, "n c"]) -> Float[Array, "n c"]:
        return matmul(self.matrix, v)

    def diag(self) -> Float[Array, " n"]:
        return jnp.diagonal(self.matrix)

    def columns(self, index: Int[Array, " r"]) -> Float[Array, "n r"]:
        return jnp.take(self.matrix, index, axis=0, mode="clip").T  # Rows are quicker.

    def block(
        self, rows: Int[Array, " q"], columns: Int[Array, " r"]
    ) -> Float[Array, "q r"]:
        return self.matrix.at[rows[:, None], columns].get(mode="promise_in_bounds")

    def dense(self) -> Float[Array, "n n"]:
        return self.matrix


class LowRankGram(Gram):
    r"""$UU^\top + \operatorname{diag}(d)$; see `pivoted_cholesky`."""

    factor: Float[Array, "n r"]
    remainder: Float[Array, " n"]

    def apply(self, v: Float[Array, "n c"]) -> Float[Array, "n c"]:
        low_rank = matmul(self.factor, matmul(self.factor.T, v))
        return low_rank + self.remainder[:, None] * v

    def diag(self) -> Float[Array, " n"]:
        return jnp.sum(self.factor**2, 1) + self.remainder

    def solve(self, b: Float[Array, "n *c"], ridge: ArrayLike) -> Float[Array, "n *c"]:
        """Solve with this matrix plus a positive `ridge` on its diagonal, in O(nr²)."""
        root = jnp.sqrt(self.remainder + ridge)[:, None]
        factor, scaled = self.factor / root, b.reshape(len(b), -1) / root
        small = matmul(factor.T, factor) + jnp.eye(factor.shape[1], dtype=factor.dtype)
        inside = jax.scipy.linalg.solve(small, matmul(factor.T, scaled), assume_a="pos")
        return ((scaled - matmul(factor, inside)) / root).reshape(b.shape)


class OffsetGram(Gram):
    """Another Gram matrix plus a constant: the prior variance of a bias.

    The constant is kept apart, so that it cannot round away a faint kernel.
    """

    gram: Gram
    offset: Float[Array, ""]

    def apply(self, v: Float[Array, "n c"]) -> Float[Array, "n c"]:
        return self.gram.apply(v) + self.offset * v.sum(0)

    def diag(self) -> Float[Array, "*c n"]:
        return self.gram.diag() + self.offset

    def columns(self, index: Int[Array, " r"]) -> Float[Array, "*c n r"]:
        return self.gram.columns(index) + self.offset

    def dense(self) -> Float[Array, "*c n n"]:
        return self.gram.dense() + self.offset


class PerColumnGram(Gram):
    """One Gram matrix for each column of what it multiplies, such as each class."""

    grams: tuple[Gram, ...]

    def apply(self, v: Float[Array, "n c"]) -> Float[Array, "n c"]:
        return jnp.stack([g @ u for g, u in zip(self.grams, v.T, strict=True)], 1)

    def diag(self) -> Float[Array, "c n"]:
        return jnp.stack([gram.diag() for gram in self.grams])

    def columns(self, index: Int[Array, " r"]) -> Float[Array, "c n r"]:
        return jnp.stack([gram.columns(index) for gram in self.grams])

    def dense(self) -> Float[Array, "c n n"]:
        return jnp.stack([gram.dense() for gram in self.grams])
