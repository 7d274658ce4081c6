"""One tuner for any loss over any pytree."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxrk_plus.tuning.chart import Chart
from jaxrk_plus.tuning.descent import descend
from jaxrk_plus.tuning.lbfgs import lbfgs

if TYPE_CHECKING:
    import optax


@dataclass
class History:
    """Every evaluation that `tune` made, in order.

    Attributes:
        losses: The loss at each; NaN where the loss or its gradient was not finite.
        params: The parameters at each.
        best: The index of the lowest loss.
        state: The warm-start state from that evaluation.
        converged: Whether tuning met `tol` within `max_iter`.
    """

    losses: list[float] = field(default_factory=list)
    params: list[PyTree] = field(default_factory=list)
    best: int = 0
    state: PyTree = None
    converged: bool = False


class Tuned(NamedTuple):
    """The best parameters seen, and how they were found."""

    params: PyTree
    history: History


def tune(
    loss: Callable[..., Any],
    params: PyTree,
    *,
    args: tuple = (),
    state: PyTree = None,
    frozen: Callable[[Any], Any] | None = None,
    optimizer: "optax.GradientTransformation | None" = None,
    first_step: float = 1.0,
    tol: float = 1e-6,
    atol: float = 0.0,
    max_iter: int = 200,
    callback: Callable[[History], None] | None = None,
) -> Tuned:
    """Minimise `loss` by its gradient, within the constraints on `params`.

    Where the loss is NaN, as a criterion is when its solver fails, tuning steps back.

    >>> from jaxrk_plus.constraints import Positive
    >>> best, history = tune(lambda p: p["x"] + 4 / p["x"], {"x": Positive(9.0)})
    >>> print(f"{best['x']:.2f}", history.converged)
    2.00 True

    Args:
        loss: `loss(params, *args)`, which returns one number. It is compiled once.
        params: Any pytree. Its floating-point leaves are tuned, under the constraints
            of `jaxrk_plus.constraints`; kernels bring their own.
        args: Data for the loss. New data of the same shapes does not recompile.
        state: A warm start, such as a model's coefficients. If given, the loss is
            `loss(params, state, *args)` and returns `(value, new_state)`. Each call
            gets the state from the best evaluation so far.
        frozen: Picks the parts of `params` to leave alone, as in
            `lambda kernel: kernel.amplitude`.
        optimizer: Any optax optimiser; by default, L-BFGS.
        first_step: The length of L-BFGS's first step, in free coordinates: for a
            positive parameter, in its logarithm.
        tol: Stop when the loss is set to fall by less than this share of itself.
        atol: Or by less than this, for a loss with no natural zero, like a log density.
        max_iter: The most evaluations.
        callback: Called with the history after each evaluation. It may raise
            `StopIteration` to end tuning.

    Raises:
        FloatingPointError: If the loss or its gradient is not finite at the start.
    """
    if max_iter < 1:
        raise ValueError(f"max_iter must be at least 1, but got {max_iter}.")
    chart, history = Chart(params, frozen), History(state=state)
    start = np.asarray(chart.start(), float)
    # A value on the boundary of its constraint is infinitely far out, and stays there.
    movable = np.isfinite(start)

    def value_fn(x: Array) -> Array:
        full = jnp.asarray(start).at[np.flatnonzero(movable)].set(x)
        return _objective(loss, full, chart, state, args)[0]

    x = start[movable]
    search = (
        lbfgs(x, tol, atol, first_step)
        if optimizer is None
        else descend(optimizer, value_fn, x, tol, atol)
    )
    point = start.copy()
    point[movable] = next(search)
    while len(history.losses) < max_iter:
        result, gradient = _compiled(loss)(point.copy(), chart, history.state, args)
        value, (current, new_state) = float(result[0]), result[1]
        gradient = np.asarray(gradient, float)[movable]
        if not np.isfinite(value + gradient.sum()):
            if not history.losses:
                raise FloatingPointError(
                    "The loss or its gradient is not finite at the starting values. If "
                    "it holds a fit, that did not converge: start elsewhere, raise its "
                    "max_iter or use float64."
                )
            value = np.nan
        history.losses.append(value)
        history.params.append(chart.holding(current))
        if value <= history.losses[history.best]:
            history.best, history.state = len(history.losses) - 1, new_state
        try:
            if callback:
                callback(history)
            point[movable] = search.send((value, gradient))
        except StopIteration as end:
            history.converged = bool(end.value)
            break
    return Tuned(history.params[history.best], history)


def _objective(
    loss: Callable, point: Array, chart: Chart, state: PyTree, args: tuple
) -> tuple[Array, tuple[PyTree, PyTree]]:
    values = chart.values(point)
    params = chart.holding(values)
    if state is None:
        return loss(params, *args), (values, None)
    value, state = loss(params, state, *args)
    return value, (values, state)


@lru_cache(maxsize=8)  # Bounded, because a loss may close over a whole data set.
def _compiled(loss: Callable) -> Callable:
    def objective(*inputs: Any) -> Any:
        return _objective(loss, *inputs)

    return eqx.filter_jit(eqx.filter_value_and_grad(objective, has_aux=True))
