"""Gram operators: all that a solver may ask of a kernel matrix."""

import abc
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jaxrk_plus.constraints import Frozen, NonNegative, check_constraints, constrained
from jaxrk_plus.linalg.precision import einsum, fence, matmul

_DATA = {"constraint": Frozen}  # Entries of a matrix, which `tune` must leave alone.


class Gram(eqx.Module):
    """A symmetric positive-semidefinite n × n matrix, however it is held.

    A subclass needs only `apply` and `diag`. One that holds a different matrix for
    each column it is applied to gives `diag`, `columns` and `dense` a leading axis.
    One that mixes the columns does too, and says so by `mixes`.
    """

    # Whether a batch of products is quicker together than one after another.
    likes_batches: ClassVar[bool] = True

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
    def mixes(self) -> bool:
        """Whether a column of a product depends on other columns of `v`."""
        return False

    @property
    def dtype(self) -> jnp.dtype:
        return eqx.filter_eval_shape(self.diag).dtype

    def __len__(self) -> int:
        return eqx.filter_eval_shape(self.diag).shape[-1]

    def __matmul__(self, v: Float[Array, "n *c"]) -> Float[Array, "n *c"]:
        return self.apply(v.reshape(len(v), -1)).reshape(v.shape)


class StoredGram(Gram):
    """A matrix held in memory."""

    matrix: Float[Array, "n n"] = eqx.field(metadata=_DATA)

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

    factor: Float[Array, "n r"] = eqx.field(metadata=_DATA)
    remainder: Float[Array, " n"] = eqx.field(metadata=_DATA)

    def apply(self, v: Float[Array, "n c"]) -> Float[Array, "n c"]:
        # XLA is slow at a product whose large left operand is transposed.
        low_rank = matmul(self.factor, fence(matmul(fence(v.T), self.factor)).T)
        return low_rank + self.remainder[:, None] * v

    def diag(self) -> Float[Array, " n"]:
        return jnp.sum(self.factor**2, 1) + self.remainder

    def columns(self, index: Int[Array, " r"]) -> Float[Array, "n r"]:
        low_rank = matmul(self.factor, fence(self.factor[index].T))
        return low_rank.at[index, jnp.arange(len(index))].add(self.remainder[index])

    def solve(self, b: Float[Array, "n *c"], ridge: ArrayLike) -> Float[Array, "n *c"]:
        """Solve with this matrix plus a positive `ridge` on its diagonal, in O(nr²)."""
        root = jnp.sqrt(self.remainder + ridge)[:, None]
        factor, scaled = self.factor / root, b.reshape(len(b), -1) / root
        small = matmul(factor.T, factor) + jnp.eye(factor.shape[1], dtype=factor.dtype)
        inside = jax.scipy.linalg.solve(small, matmul(factor.T, scaled), assume_a="pos")
        return ((scaled - matmul(factor, inside)) / root).reshape(b.shape)


class OffsetGram(Gram):
    """Another Gram matrix plus a constant: the prior variance of a bias.

    The constant is kept apart, so that it cannot round away a faint kernel. It may be
    one for each column, or the covariance matrix of the columns' biases.
    """

    gram: Gram
    offset: Float[Array, "*c"]

    def bias(self, v: Float[Array, "n c"]) -> Float[Array, " c"]:
        """Return the constant's part of the product with `v`."""
        if jnp.ndim(self.offset) == 2:
            return matmul(self.offset, v.sum(0))
        return self.offset * v.sum(0)

    def apply(self, v: Float[Array, "n c"]) -> Float[Array, "n c"]:
        return self.gram.apply(v) + self.bias(v)

    def diag(self) -> Float[Array, "*c n"]:
        return self.gram.diag() + self._own(1)

    def columns(self, index: Int[Array, " r"]) -> Float[Array, "*c n r"]:
        return self.gram.columns(index) + self._own(2)

    def dense(self) -> Float[Array, "*c n n"]:
        return self.gram.dense() + self._own(2)

    @property
    def mixes(self) -> bool:
        return self.gram.mixes or jnp.ndim(self.offset) == 2

    def _own(self, axes: int) -> Array:
        """Return each column's own constant, to broadcast against `axes` more."""
        if jnp.ndim(self.offset) == 0:
            return self.offset
        own = jnp.diagonal(self.offset) if self.offset.ndim == 2 else self.offset
        return own.reshape(-1, *[1] * axes)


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


class MixedGram(Gram):
    r"""The Gram matrix of c mixtures of p independent functions.

    The block for columns $c$ and $c'$ is $\sum_j B_{cj}B_{c'j}K^{(j)}$.

    Args:
        gram: The $K^{(j)}$: one matrix for all the functions, or one for each.
        mixing: $B$.
    """

    gram: Gram
    mixing: Float[Array, "c p"]

    def apply(self, v: Float[Array, "n c"]) -> Float[Array, "n c"]:
        if self.shares_kernel:  # Then c products with it are enough, however large p.
            return matmul(self.gram.apply(v), matmul(self.mixing, self.mixing.T))
        return matmul(self.gram.apply(matmul(v, self.mixing)), self.mixing.T)

    def diag(self) -> Float[Array, "c n"]:
        return self._own(self.gram.diag())

    def columns(self, index: Int[Array, " r"]) -> Float[Array, "c n r"]:
        return self._own(self.gram.columns(index))

    @property
    def mixes(self) -> bool:
        return True

    @property
    def shares_kernel(self) -> bool:
        """Whether all the functions have one kernel."""
        return eqx.filter_eval_shape(self.gram.diag).ndim == 1

    def _own(self, values: Array) -> Array:
        """Turn entries of the functions' matrices into those of the diagonal blocks."""
        squares = self.mixing**2
        if self.shares_kernel:
            squares, values = squares.sum(1, keepdims=True), values[None]
        return einsum("cp,p...->c...", squares, values)


class SumGram(Gram):
    """A sum of Gram matrices, with a weight for each that is not negative."""

    grams: tuple[Gram, ...] = eqx.field(converter=tuple)
    weights: Float[Array, " k"] = constrained(NonNegative)

    def __check_init__(self) -> None:
        if jnp.shape(self.weights) != (len(self.grams),):
            raise ValueError(
                f"weights must have shape ({len(self.grams)},), one for each matrix, "
                f"but has {jnp.shape(self.weights)}."
            )
        check_constraints({"weights": NonNegative(self.weights)})

    def apply(self, v: Float[Array, "n c"]) -> Float[Array, "n c"]:
        return self._total([gram.apply(v) for gram in self.grams])

    def diag(self) -> Float[Array, "*c n"]:
        return self._total([gram.diag() for gram in self.grams])

    def columns(self, index: Int[Array, " r"]) -> Float[Array, "*c n r"]:
        return self._total([gram.columns(index) for gram in self.grams])

    @property
    def mixes(self) -> bool:
        return any(gram.mixes for gram in self.grams)

    def _total(self, parts: list[Array]) -> Array:
        weights = jnp.asarray(self.weights, parts[0].dtype)
        terms = [weight * part for weight, part in zip(weights, parts, strict=True)]
        return sum(terms[1:], terms[0])
