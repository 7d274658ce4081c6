"""The matrices A and B of the product A·k(X, Y)·Bᵀ, in forms that act tile by tile."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxrk_plus.linalg.precision import einsum, fence


class Tile(eqx.Module):
    """A run of `size` rows from row `first`.

    The last tile slides back to fit, and masks the rows it shares with its neighbour.
    This way no input or result is padded or copied.
    """

    first: Int[Array, ""] | int
    size: int = eqx.field(static=True)
    total: int = eqx.field(static=True)

    @property
    def start(self) -> Int[Array, ""]:
        return jnp.minimum(jnp.int32(self.first), self.total - self.size)

    def take(self, array: Array) -> Array:
        """Return this tile's rows of `array`."""
        if self.size == self.total:
            return array
        return lax.dynamic_slice_in_dim(array, self.start, self.size)

    def mask(self, rows: Array, axis: int = 0) -> Array:
        """Zero the rows that belong to the tile before."""
        if self.total % self.size == 0:
            return rows
        own = self.start + jnp.arange(self.size) >= self.first
        others = [k for k in range(rows.ndim) if k != axis]
        return jnp.where(jnp.expand_dims(own, others), rows, 0)


class Side(eqx.Module):
    """A linear map from n points to `len(self)` elements."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def offset(self, tile: Tile) -> Int[Array, ""]:
        """The first element that the points of `tile` contribute to."""

    @abc.abstractmethod
    def reduce(self, block: Array, tile: Tile, axis: int) -> Array:
        """Map `axis` of `block` from the tile's points to elements from `offset` on."""


class Identity(Side):
    """Each point is an element."""

    length: int = eqx.field(static=True)

    def __len__(self) -> int:
        return self.length

    def offset(self, tile: Tile) -> Int[Array, ""]:
        return tile.start

    def reduce(self, block: Array, tile: Tile, axis: int) -> Array:
        return tile.mask(block, axis)


class Dense(Side):
    """Element j weighs the points by column j of `weights`."""

    weights: Float[Array, "n m"]

    def __len__(self) -> int:
        return self.weights.shape[1]

    def offset(self, tile: Tile) -> Int[Array, ""]:
        return jnp.int32(0)

    def reduce(self, block: Array, tile: Tile, axis: int) -> Array:
        weights = tile.mask(tile.take(self.weights))
        if len(self) == 1:  # XLA's matrix-vector product would use one CPU core.
            # Fused into the sum, the kernel would run up to ten times slower.
            terms = fence(block) * weights.swapaxes(0, axis)
            return fence(jnp.sum(terms, axis, keepdims=True))
        if axis == 0:
            return einsum("im,ij->mj", weights, block)
        return einsum("ij,jm->im", block, weights)

    def diagonal(self, block: Array, rows: Tile, columns: Tile) -> Array:
        """Return the diagonal of the block once it is reduced on both axes."""
        weights = rows.mask(rows.take(self.weights))
        return fence(jnp.sum(fence(weights * self.reduce(block, columns, 1)), 0))


class Segments(Side):
    """Each element is a weighted sum of a run of consecutive points.

    Args:
        element: The element of each point: ascending, with none skipped.
        weights: The weight of each point.
        length: The number of elements.
        shortest: A lower bound on the points in a run.
        longest: An upper bound on the points in a run.
    """

    element: Int[Array, " n"]
    weights: Float[Array, " n"]
    length: int = eqx.field(static=True)
    shortest: int = eqx.field(static=True)
    longest: int = eqx.field(static=True)

    def __len__(self) -> int:
        return self.length

    def offset(self, tile: Tile) -> Int[Array, ""]:
        first = tile.take(self.element)[0].astype(jnp.int32)
        return jnp.minimum(first, self.length - self._span(tile))

    def reduce(self, block: Array, tile: Tile, axis: int) -> Array:
        weights = tile.mask(tile.take(self.weights))
        sums = jax.ops.segment_sum(
            weights[:, None] * block.swapaxes(0, axis),
            tile.take(self.element) - self.offset(tile),
            self._span(tile),
            indices_are_sorted=True,
        )
        return sums.swapaxes(0, axis)

    def diagonal(self, block: Array, rows: Tile, columns: Tile) -> Array:
        """Return the diagonal of the block once it is reduced on both axes."""
        within = rows.take(self.element)[:, None] == columns.take(self.element)
        sums = Dense(self.weights[:, None]).reduce(block * within, columns, 1)
        return self.reduce(sums, rows, 0)[:, 0]

    def spans(self, rows: Tile, columns: Tile) -> Bool[Array, ""]:
        """Whether some run has points both in `rows` and in the later `columns`."""
        return rows.take(self.element)[-1] >= columns.take(self.element)[0]

    def _span(self, tile: Tile) -> int:
        return min(self.length, tile.size // self.shortest + 2)
