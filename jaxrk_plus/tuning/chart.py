"""Free coordinates for the parameters in a pytree."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from jaxrk_plus._arrays import as_real
from jaxrk_plus.constraints import Frozen, check_constraints, constraints_of, unwrap


class Chart(eqx.Module):
    """Maps between a pytree and one unconstrained vector of its tunable leaves.

    Floating-point leaves are tunable, unless frozen.
    """

    params: PyTree
    tunable: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, params: PyTree, frozen: Callable[[Any], Any] | None) -> None:
        self.params = jax.tree.map(
            lambda leaf: as_real(leaf, "params") if isinstance(leaf, float) else leaf,
            params,
        )
        leaves, structure = jax.tree.flatten(self.params)
        numbered = jax.tree.unflatten(structure, range(len(leaves)))
        held = set(jax.tree.leaves(frozen(numbered))) if frozen else set()
        self.tunable = tuple(
            i
            for i, (_, leaf, rule) in enumerate(constraints_of(self.params))
            if eqx.is_inexact_array(leaf) and i not in held
            if not isinstance(rule, Frozen)
        )
        if not self.tunable:
            raise ValueError(
                "params has nothing to tune: it needs a floating-point leaf that is "
                "not frozen. Write 1.0, not 1."
            )
        check_constraints(self.params)

    @eqx.filter_jit
    def start(self) -> Float[Array, " p"]:
        """Return the coordinates of `params`."""
        return self._flattened()[0]

    def values(self, coordinates: Float[Array, " p"]) -> list[Array]:
        """Return the tunable leaves at `coordinates`."""
        start, unravel = self._flattened()
        rules = constraints_of(self.params)
        moved = zip(self.tunable, unravel(coordinates.astype(start.dtype)), strict=True)
        return [rules[i][2].from_free(free) for i, free in moved]

    def holding(self, values: list[Array]) -> PyTree:
        """Return `params` with these tunable leaves and no loose constraints."""
        leaves, structure = jax.tree.flatten(self.params)
        for i, value in zip(self.tunable, values, strict=True):
            leaves[i] = value
        return unwrap(jax.tree.unflatten(structure, leaves))

    def _flattened(self) -> tuple[Array, Callable]:
        rules = constraints_of(self.params)
        chosen = (rules[i] for i in self.tunable)
        return ravel_pytree([rule.to_free(jnp.asarray(v)) for _, v, rule in chosen])
