"""L-BFGS for losses that are costly, slightly noisy, and NaN where a solve fails.

It runs on the host, so the loss is compiled once and never inside a line search. No
step is longer than a radius that starts small and must be earned: in log coordinates,
one wild step lands on a plateau from which there is no way back.
"""

from collections import deque
from collections.abc import Generator

import numpy as np

Search = Generator[np.ndarray, tuple[float, np.ndarray], bool]

_MEMORY = 30


def lbfgs(x: np.ndarray, tol: float, atol: float, radius: float) -> Search:
    """Yield points, receive the loss and gradient at each, and return if converged."""
    value, gradient = yield x
    pairs: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=_MEMORY)
    floor, stretch, gain = 1e-3 * abs(value), 1.0, np.inf
    while np.any(gradient):
        size = max(abs(value), floor)
        negligible = tol * size + atol
        step = -stretch * _solve(pairs, gradient)
        # The slope is tested too, as one stiff direction makes every step look small.
        flat = np.abs(gradient).max() <= 3 * np.sqrt(tol) * size + 10 * atol
        if flat and -gradient @ step <= 2 * negligible and gain <= 10 * negligible:
            break
        length = np.abs(step).max() if pairs else np.linalg.norm(step)
        if capped := length > radius or not pairs:
            step *= radius / length

        for attempt in range(20):
            slope = gradient @ step
            new_value, new_gradient = yield x + step
            if new_value <= value + 1e-4 * slope:
                break
            failed = np.isnan(new_value)
            if -slope <= negligible or attempt == 19:
                return not failed
            parabola = slope / (2 * (value + slope - new_value))
            step *= 0.3 if failed else np.clip(parabola, 0.1, 0.5)
            radius, capped = max(np.abs(step).max(), radius / 2), False

        change = new_gradient - gradient
        if step @ change > 1e-3 * -slope:
            pairs.append((step, change))
        # Still falling as steeply: the curvature remembered is too high for here.
        stretch = 2 * stretch if new_gradient @ step < 0.9 * slope else 1.0
        radius *= 1.5 if capped else 1
        x, gain, value, gradient = x + step, value - new_value, new_value, new_gradient
    return True


def _solve(pairs: deque, gradient: np.ndarray) -> np.ndarray:
    """Apply the inverse Hessian that `pairs` imply, by the two-loop recursion."""
    q, weights = gradient.copy(), []
    for s, y in reversed(pairs):
        weights.append(s @ q / (s @ y))
        q -= weights[-1] * y
    if pairs:
        s, y = pairs[-1]
        q *= np.sqrt((s @ s) / (y @ y))  # Between the two usual scalings.
    for s, y in pairs:
        q += (weights.pop() - y @ q / (s @ y)) * s
    return q
