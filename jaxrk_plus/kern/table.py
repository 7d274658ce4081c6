"""A kernel on finitely many symbols."""

import math
from collections.abc import Hashable, Iterable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxrk_plus._arrays import cast_like
from jaxrk_plus.constraints import PositiveSemidefinite, constrained
from jaxrk_plus.kern.base import Kernel


class TableKernel(Kernel):
    r"""$k(i, j) = T_{ij}$, for points that are the numbers of symbols.

    Over several columns it is the product of their values, so rows that are windows of
    a sequence give the k-mer kernel. With row numbers as points, it is a precomputed
    Gram matrix.

    >>> kernel = TableKernel([[1.0, 0.5], [0.5, 2.0]], symbols="ab")
    >>> kernel(kernel.encode(["ab", "bb"])).tolist()
    [[2.0, 1.0], [1.0, 4.0]]

    Args:
        table: $T$, symmetric and positive semidefinite. Tuning keeps it so.
        symbols: What each row of the table stands for, for `encode`.
    """

    table: Float[ArrayLike, "s s"] = constrained(PositiveSemidefinite)
    symbols: tuple[Hashable, ...] | None = eqx.field(static=True, default=None)

    def __init__(self, table: ArrayLike, symbols: Iterable | None = None) -> None:
        self.table = table
        self.symbols = None if symbols is None else tuple(symbols)

    def __check_init__(self) -> None:
        shape = np.shape(self.table)
        if len(shape) != 2 or shape[0] != shape[1]:
            raise ValueError(f"table must be a square matrix, but has shape {shape}.")
        if self.symbols is not None and not (
            len(self.symbols) == len(set(self.symbols)) == shape[0]
        ):
            raise ValueError(f"symbols must be {shape[0]} distinct values, one a row.")

    def encode(self, sequences: Iterable[Iterable]) -> Int[np.ndarray, "n d"]:
        """Return points for equally long sequences of symbols, such as strings."""
        if self.symbols is None:
            raise ValueError("encode needs a kernel that was given symbols.")
        numbers = {symbol: i for i, symbol in enumerate(self.symbols)}
        try:
            rows = [[numbers[symbol] for symbol in row] for row in sequences]
        except KeyError as error:
            raise ValueError(f"{error} is not one of {self.symbols}.") from None
        if len(sizes := set(map(len, rows))) > 1:
            raise ValueError(
                f"sequences have lengths {sorted(sizes)}, but points must be equally "
                "long. Cut each into windows, and make a bag of them."
            )
        return np.array(rows, int)

    def pairwise(self, x: Array, y: Array) -> Array:
        return self.paired(x[:, None], y[None])

    def paired(self, x: Array, y: Array) -> Array:
        table = cast_like(self.table, x).at
        i, j = self._numbers(x, jnp), self._numbers(y, jnp)
        factors = (
            table[i[..., c], j[..., c]].get(mode="fill") for c in range(x.shape[-1])
        )
        return math.prod(factors, start=jnp.ones((), x.dtype))

    def check_points(self, points: np.ndarray) -> None:
        size = np.shape(self.table)[0]
        if len(wrong := points[self._numbers(points, np) == size]):
            raise ValueError(
                f"TableKernel takes the integers 0 to {size - 1}, not {wrong[0]:g}."
            )

    def _numbers(self, points: Any, xp: Any) -> Any:
        """Each point's row of the table. Any other value gets one past the last row."""
        size, nearest = np.shape(self.table)[0], xp.round(points)
        valid = (abs(points - nearest) < 1e-3) & (nearest >= 0) & (nearest < size)
        return xp.where(valid, nearest, size).astype("int32")
