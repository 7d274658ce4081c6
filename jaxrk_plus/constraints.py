"""Constraints on parameters, which `jaxrk_plus.tune` keeps.

Parameters are stored in their natural units, so `jax.grad` of a loss with respect to a
kernel holds the derivative in the length scale itself. A constraint only tells the
tuner which coordinates to move in. Declare one on a field of a module,

>>> import equinox as eqx
>>> class Ridge(eqx.Module):
...     penalty: float = constrained(Positive)

or wrap a loose value, as in `tune(loss, {"penalty": Positive(0.1)})`.
"""

import abc
import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxrk_plus._arrays import as_real, is_traced

__all__ = [
    "Constraint",
    "Frozen",
    "Interval",
    "NonNegative",
    "Positive",
    "PositiveDefinite",
    "PositiveSemidefinite",
    "Real",
    "check_constraints",
    "constrained",
    "constraints_of",
    "unwrap",
]


def _parameter(value: Any) -> Any:
    return None if value is None else as_real(value, "A parameter")


class Constraint(eqx.Module):
    """A value, with a smooth map from free coordinates onto the values allowed."""

    value: Any = eqx.field(converter=_parameter)

    @abc.abstractmethod
    def to_free(self, value: Array) -> Array:
        """Map an allowed value to free coordinates of the same shape."""

    @abc.abstractmethod
    def from_free(self, free: Array) -> Array:
        """Map free coordinates to an allowed value."""

    def violation(self, value: np.ndarray) -> str | None:
        """Say what `value` must be, if it is not allowed."""
        return None


class Real(Constraint):
    """Any real value. This is the default."""

    def to_free(self, value: Array) -> Array:
        return value

    def from_free(self, free: Array) -> Array:
        return free


class Frozen(Real):
    """A value, or a whole pytree, that tuning leaves alone."""

    value: Any


class NonNegative(Constraint):
    """A value ≥ 0, tuned as its logarithm. Entries that start at 0 stay there."""

    def to_free(self, value: Array) -> Array:
        return jnp.log(value)

    def from_free(self, free: Array) -> Array:
        return jnp.exp(free)

    def violation(self, value: np.ndarray) -> str | None:
        return None if np.all(value >= 0) else "zero or positive"


class Positive(NonNegative):
    """A value > 0, tuned as its logarithm."""

    def violation(self, value: np.ndarray) -> str | None:
        return None if np.all(value > 0) else "positive"


class Interval(Constraint):
    """A value in [low, high], tuned as a logit. Entries at an end stay there."""

    low: float = eqx.field(static=True)
    high: float = eqx.field(static=True)

    def to_free(self, value: Array) -> Array:
        return jnp.log(value - self.low) - jnp.log(self.high - value)

    def from_free(self, free: Array) -> Array:
        return self.low + (self.high - self.low) * jax.nn.sigmoid(free)

    def violation(self, value: np.ndarray) -> str | None:
        inside = np.all((self.low <= value) & (value <= self.high))
        return None if inside else f"between {self.low} and {self.high}"


class PositiveDefinite(Constraint):
    """A positive-definite matrix, tuned as a Cholesky factor with a log diagonal."""

    def to_free(self, value: Array) -> Array:
        factor = jnp.linalg.cholesky(value)
        return jnp.tril(factor, -1) + jnp.diag(jnp.log(jnp.diag(factor)))

    def from_free(self, free: Array) -> Array:
        factor = jnp.tril(free, -1) + jnp.diag(jnp.exp(jnp.diag(free)))
        return jnp.matmul(factor, factor.T, precision="highest")

    def violation(self, value: np.ndarray) -> str | None:
        square = value.ndim == 2 and value.shape[0] == value.shape[1]
        if square and np.allclose(value, value.T) and np.linalg.eigvalsh(value)[0] > 0:
            return None
        return "a symmetric positive-definite matrix"


class PositiveSemidefinite(PositiveDefinite):
    """A matrix that may be singular. Tuning starts just inside the definite ones."""

    def to_free(self, value: Array) -> Array:
        return super().to_free(value + _margin(value, jnp))

    def violation(self, value: np.ndarray) -> str | None:
        square = value.ndim == 2 and value.shape[0] == value.shape[1]
        if square and np.abs(value - value.T).max() <= 1e-5 * np.abs(value).max():
            with contextlib.suppress(np.linalg.LinAlgError):
                np.linalg.cholesky(value + _margin(value.astype(float), np))
                return None
        return "a symmetric positive-semidefinite matrix"


def _margin(matrix: Any, xp: Any) -> Any:
    """A ridge that outweighs the rounding errors of a matrix made in float32."""
    return (1e-6 * xp.trace(matrix) + 1e-30) * xp.eye(len(matrix), dtype=matrix.dtype)


def constrained(constraint: Callable[[Any], Constraint], **options: Any) -> Any:
    """Declare a field of an Equinox module as a parameter under `constraint`.

    Args:
        constraint: Wraps a value, such as `Positive` or `lambda v: Interval(v, 0, 2)`.
        **options: Passed to `equinox.field`, such as `default`.
    """
    metadata = {"constraint": constraint}
    return eqx.field(converter=_parameter, metadata=metadata, **options)


def constraints_of(tree: PyTree) -> list[tuple[str, Any, Constraint]]:
    """List the name, value and constraint of each leaf of `tree`, in order."""

    def walk(node: Any, name: str, rule: Constraint) -> Any:
        if isinstance(node, Constraint) and not isinstance(rule, Frozen):
            yield from walk(node.value, name, node)
            return
        if jax.tree_util.all_leaves([node]):
            yield name.lstrip("."), node, rule
            return
        fields = dataclasses.fields(node) if isinstance(node, eqx.Module) else ()
        declared = {f".{f.name}": f.metadata.get("constraint") for f in fields}
        for path, child in jax.tree.leaves_with_path(node, lambda x: x is not node):
            key = jax.tree_util.keystr(path)
            wrap = None if isinstance(rule, Frozen) else declared.get(key)
            yield from walk(child, name + key, wrap(None) if wrap else rule)

    return list(walk(tree, "", Real(None)))


def check_constraints(tree: PyTree) -> None:
    """Raise `ValueError` if a concrete parameter in `tree` breaks its constraint."""
    for name, value, rule in constraints_of(tree):
        if is_traced(value) or not eqx.is_inexact_array(value):
            continue
        known = np.asarray(value)
        if wanted := rule.violation(known) if np.isfinite(known).all() else "finite":
            name = name or "The parameter"
            raise ValueError(f"{name} must be {wanted}, but got {value}.")


def unwrap(tree: PyTree) -> PyTree:
    """Replace each loose `Constraint` by its value. Modules keep theirs."""
    return jax.tree.map(
        lambda node: unwrap(node.value) if isinstance(node, Constraint) else node,
        tree,
        is_leaf=lambda node: isinstance(node, eqx.Module),
    )
