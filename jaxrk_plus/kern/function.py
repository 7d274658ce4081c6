"""A kernel from a user's own function."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrk_plus._arrays import as_finite
from jaxrk_plus.constraints import unwrap
from jaxrk_plus.kern.base import Kernel


class FunctionKernel(Kernel):
    """Any JAX function of two points, with named parameters.

    >>> from jaxrk_plus.constraints import Positive
    >>> def cauchy(x, y, width):
    ...     return 1 / (1 + jnp.sum((x - y) ** 2) / width**2)
    >>> kernel = FunctionKernel(cauchy, width=Positive(2.0))
    >>> float(kernel([[0.0]], [[2.0]])[0, 0])
    0.5

    Args:
        function: Takes two points of shape (d,) and `params`, and returns one number.
            It must be symmetric and positive semidefinite; `check_kernel` tests that.
        **params: Numbers, arrays or pytrees of them. Wrap one in a constraint, such as
            `Positive`, for tuning to keep it.
    """

    function: Callable[..., Array] = eqx.field(static=True)
    params: dict[str, Any]

    def __init__(self, function: Callable[..., Array], **params: Any) -> None:
        self.function = function
        self.params = {
            name: jax.tree.map(lambda v, name=name: as_finite(v, name), value)
            for name, value in params.items()
        }

    def pairwise(self, x: Array, y: Array) -> Array:
        params = jax.tree.map(lambda v: jnp.asarray(v, x.dtype), unwrap(self.params))

        def pair(a: Array, b: Array) -> Array:
            value = jnp.asarray(self.function(a, b, **params), x.dtype)
            if value.size != 1:
                raise ValueError(
                    "A kernel function must return one number for two points, but "
                    f"returned shape {value.shape}."
                )
            return value.reshape(())

        return jax.vmap(jax.vmap(pair, (None, 0)), (0, None))(x, y)
