"""How classes share functions: along a tree, or by any mixing matrix."""

import abc
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxrk_plus._arrays import as_finite
from jaxrk_plus.constraints import Frozen, Positive, Real, constrained
from jaxrk_plus.models import Hierarchy
from jaxrk_plus.tuning import log_normal_penalty

_LEVEL_SPREAD, _NODE_SPREAD, _ENTRY_SPREAD = 1.5, 0.5, 0.2


class Sharing(eqx.Module):
    """The parameters of a mixing matrix."""

    @abc.abstractmethod
    def matrix(self) -> Float[Array, "c p"]:
        """Return the mixing matrix."""

    @abc.abstractmethod
    def penalty(self) -> Float[Array, ""]:
        """Return minus the log of the default prior."""

    @property
    def functions(self) -> int:
        """The number of functions that the classes mix."""
        return jax.eval_shape(self.matrix).shape[1]


class NodeVariances(Sharing):
    """A variance for each node or level. A class's total is 1 on average.

    Attributes:
        variances: The parameters, up to a common factor.
        ancestors: As for `Hierarchy`.
        group: The parameter of each node.
        level: The level of each parameter.
    """

    group: Int[np.ndarray, " p"]
    level: Int[np.ndarray, " g"]
    variances: Float[Array, " g"] = constrained(Positive)
    ancestors: Float[Array, "c p"] = constrained(Frozen)

    @classmethod
    def of(cls, tree: Hierarchy, by_node: bool) -> "NodeVariances":
        group = np.arange(len(tree.nodes)) if by_node else tree.levels
        level = tree.levels if by_node else np.unique(tree.levels)
        return cls(group, level, np.ones(len(level)), tree.ancestors)  # type: ignore[arg-type]

    def matrix(self) -> Array:
        variances = self.variances[self.group]
        total = jnp.sum(self.ancestors * variances) / len(self.ancestors)
        return self.ancestors * jnp.sqrt(variances / total)

    def penalty(self) -> Array:
        peers = self.level[:, None] == self.level
        count = peers.sum(1)
        typical = jnp.sum(peers * jnp.log(self.variances), 1) / count
        within = log_normal_penalty(self.variances, jnp.exp(typical), _NODE_SPREAD)
        return within + jnp.sum(typical**2 / count) / (2 * _LEVEL_SPREAD**2)


class FreeMixing(Sharing):
    """Any matrix, with a normal prior around where it starts."""

    entries: Float[Array, "c p"] = constrained(Real)
    start: Float[Array, "c p"] = constrained(Frozen)

    @classmethod
    def of(cls, mixing: Any, classes: int) -> "FreeMixing":
        learned = isinstance(mixing, str)
        matrix = np.array(
            np.eye(classes) if learned else as_finite(mixing, "mixing"), float
        )
        if matrix.ndim != 2 or len(matrix) != classes or not matrix.any():
            raise ValueError(
                f"mixing must be a matrix that is not zero, with a row for each of the "
                f"{classes} classes in sorted order, but has shape {matrix.shape}."
            )
        return cls(matrix, matrix)  # type: ignore[arg-type]

    def matrix(self) -> Array:
        return self.entries

    def penalty(self) -> Array:
        size = jnp.sum(self.start**2) / len(self.start)
        return jnp.sum((self.entries - self.start) ** 2) / (2 * _ENTRY_SPREAD**2 * size)


def read_hierarchy(setting: Any, classes: np.ndarray) -> Hierarchy:
    """Return the tree of `classes` that an estimator's `hierarchy` describes."""
    if isinstance(setting, str):
        if not any(isinstance(c, str) and setting in c for c in classes):
            raise ValueError(
                f"hierarchy={setting!r} is to divide the labels into paths, but no "
                "label holds it. For numbered classes, give a list of their paths."
            )
        return Hierarchy.from_paths(classes, setting)
    if isinstance(setting, Hierarchy):
        return setting.over(classes)
    if not isinstance(setting, Mapping):
        return Hierarchy.from_paths(setting).over(classes)
    labels = set(classes.tolist())
    nested = not labels <= set(setting) and not all(
        isinstance(path, str) for path in setting.values()
    )
    tree = Hierarchy.from_tree(setting) if nested else Hierarchy.from_paths(setting)
    if stray := labels - set(tree.labels):  # A dict's order does not number them.
        raise ValueError(f"y holds {stray}, but the hierarchy has {tree.labels}.")
    return tree.over(classes)
