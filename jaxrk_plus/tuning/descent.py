"""Driving an optax optimiser one evaluation at a time."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxrk_plus.tuning.lbfgs import Search

if TYPE_CHECKING:
    import optax

# A plain descent wanders, so judge its progress over this many evaluations.
_WINDOW = 10


def descend(
    optimizer: "optax.GradientTransformation",
    value_fn: Callable[[Any], Any],
    x: np.ndarray,
    tol: float,
    atol: float,
) -> Search:
    """Yield points, receive the loss and gradient at each, and return if converged."""
    import optax  # Slow to import, and whoever passes an optimiser has done so.

    @jax.jit
    def update(x: Any, value: Any, gradient: Any, state: Any) -> tuple[Any, Any]:
        return optax.with_extra_args_support(optimizer).update(
            gradient, state, x, value=value, grad=gradient, value_fn=value_fn
        )

    state, values = optimizer.init(jax.device_put(x)), []
    value, gradient = yield x
    while True:
        values.append(value)
        scale = max(abs(value), 1e-3 * abs(values[0]))
        if len(values) >= _WINDOW and np.ptp(values[-_WINDOW:]) <= tol * scale + atol:
            return True
        proposed, state = update(x, value, gradient, state)
        step = np.asarray(proposed, float)
        while np.isnan((result := (yield x + step))[0]):
            step = step / 2
        x, (value, gradient) = x + step, result
