"""Reading the arrays that users pass in, whether concrete or traced."""

from numbers import Integral
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array


def is_traced(value: Any) -> bool:
    """Whether any part of `value` is hidden by `jit`, `grad` or `vmap`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def as_real(value: Any, name: str) -> Any:
    """Return floating-point numbers that do not alias the caller's memory.

    Host values stay in NumPy, so that float64 survives until a computation picks
    its precision.
    """
    if is_traced(value) or (isinstance(value, jax.Array) and value.dtype.kind == "f"):
        array: Any = jnp.asarray(value)
    else:
        array = np.array(value)
    if jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize >= 4:
        return array
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"{name} must be real, but got complex numbers.")
    try:
        return array.astype(float)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold numbers: {error}.") from None


def as_finite(value: Any, name: str) -> Any:
    """Like `as_real`, and reject NaN and infinity where the values are known."""
    array = as_real(value, name)
    if not is_traced(array) and not np.isfinite(array).all():
        raise ValueError(f"{name} contains NaN or infinity; remove or impute them.")
    return array


def as_weights(value: Any, count: int, name: str) -> Any:
    """Return `count` weights that are not negative and not all zero."""
    weights = np.ones(count) if value is None else as_finite(value, name)
    if weights.shape != (count,):
        raise ValueError(
            f"{name} must have shape ({count},), one per row, but got {weights.shape}."
        )
    if not is_traced(weights):
        if np.any(np.asarray(weights) < 0):
            raise ValueError(f"{name} contains a negative weight; use 0 to drop a row.")
        if not np.any(np.asarray(weights)):
            raise ValueError(f"{name} is all zero; give some row a positive weight.")
    return weights


def as_count(value: Any, name: str, least: int = 1) -> int:
    """Return a whole number that is at least `least`."""
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name} must be an integer ≥ {least}, but got {value!r}.")
    return int(value)


def as_setting(value: Any, name: str, dtype: Any) -> Array:
    """Return one number that is not negative, as an array so that none recompiles."""
    array = as_finite(value, name)
    if array.ndim or not (is_traced(array) or np.asarray(array) >= 0):
        raise ValueError(f"{name} must be one number, not below zero, but got {value}.")
    return array.astype(dtype)


def bucket(n: int) -> int:
    """Round a length up by at most 63 or 3%, so that near lengths share programs."""
    return n + -n % max(64, 2 ** (int(n).bit_length() - 6))


def known_equal(a: Any, b: Any) -> bool:
    """Whether two arrays are one object, or are both concrete and equal."""
    return a is b or (not is_traced((a, b)) and np.array_equal(a, b))


def cast_like(value: Any, reference: Any) -> Array:
    """Return `value` in the precision of `reference`."""
    return jnp.asarray(value, reference.dtype)


def in_dtype(tree: Any, dtype: Any) -> Any:
    """Return `tree` with its floating-point arrays as NumPy arrays of `dtype`."""
    return jax.tree.map(
        lambda a: np.array(a, dtype) if eqx.is_inexact_array(a) else a, tree
    )
