"""Choosing which variables of the dual to optimise next."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxrk_plus.linalg import Gram, StoredGram
from jaxrk_plus.models.svm.dual import Box


class WorkingSet(NamedTuple):
    """Some rows and their Gram matrix, whose rows are right where `known`."""

    members: Int[Array, " q"]
    gram: Float[Array, "q q"]
    known: Bool[Array, " q"]

    @classmethod
    def empty(cls, size: int, dtype: Any) -> "WorkingSet":
        members = jnp.arange(size, dtype=jnp.int32)
        return cls(members, jnp.zeros((size, size), dtype), jnp.zeros(size, bool))

    def renewed(self, gram: Gram, box: Box, coef: Array, slack: Array) -> "WorkingSet":
        """Keep half of the rows, free ones first, and add the worst violators."""
        size, own = len(self.members), box.take(self.members)
        count = size // 2 - size // 4
        worth = self.known * (1 + (own.low < own.high) + own.free(coef[self.members]))
        kept = _top(worth, size - 2 * count)
        members = self.members[kept]
        for movable, violation in ((coef < box.high, slack), (coef > box.low, -slack)):
            # Rows that can move only the other way still come before those that cannot.
            spare = jnp.where(box.low < box.high, -1e30, -2e30)
            ranks = jnp.where(movable, violation, spare).at[members].set(-jnp.inf)
            members = jnp.concatenate([_top(ranks, count), members])

        new = gram.block(members[: 2 * count], members)
        old = jnp.hstack(
            [new[:, 2 * count :].T, StoredGram(self.gram).block(kept, kept)]
        )
        known = jnp.pad(self.known[kept], (2 * count, 0), constant_values=True)
        return WorkingSet(members, jnp.vstack([new, old]), known)


def _top(values: Array, count: int) -> Int[Array, " count"]:
    return lax.top_k(values.astype(jnp.float32), count)[1]
