"""One Nyström fit, by a direct solve or by conjugate gradients, and its criterion."""

from collections.abc import Callable
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxrk_plus._arrays import as_setting, as_weights
from jaxrk_plus.linalg import Solution, cg, matmul
from jaxrk_plus.models.folds import Folds, as_folds
from jaxrk_plus.models.nystrom.centers import as_centers
from jaxrk_plus.models.nystrom.equations import (
    Basis,
    Equations,
    Rows,
    basis_of,
    equations_of,
)
from jaxrk_plus.models.targets import as_outputs, standardization
from jaxrk_plus.rkhs import Expansion, Vec
from jaxrk_plus.rkhs.base import checked_vector

Solver = Literal["auto", "direct", "cg"]

# The preconditioner is the direct system of this many rows for each centre.
_SKETCH = 3
# Twenty passes over the kernel cost as much as the direct sums for this many centres.
_BREAK_EVEN = 4000


class NystromModel(Expansion):
    """A fitted model, whose `features` are its centres. Call it for predictions.

    They have no axis for outputs if `y` had none.

    Attributes:
        ridge: λ.
        jitter: What was added to the diagonal of the centres' Gram matrix: m + 64
            rounding errors of its entries.
        converged: Whether the solve succeeded. If not, derivatives are NaN.
        steps: Iterations of conjugate gradients, or 1 for a direct solve.
    """

    features: Vec
    ridge: Float[Array, ""]
    jitter: Float[Array, ""]
    converged: Bool[Array, ""]
    steps: Int[Array, ""]
    _state: tuple[Basis, Equations, Array] | None
    _flat: bool = eqx.field(static=True)

    def __call__(self, inputs: Any) -> Float[Array, "m *c"]:
        scores = super().__call__(inputs)
        return scores[:, 0] if self._flat else scores

    def add(
        self, features: Vec, y: ArrayLike, *, sample_weight: ArrayLike | None = None
    ) -> "NystromModel":
        """Return the model of its rows and these together, on the same centres and λ.

        It takes time for the new rows alone. The result has no derivatives.
        """
        if self._state is None:
            raise ValueError(
                "A model fitted by conjugate gradients cannot take more rows."
            )
        basis, equations, shift = self._state
        rows = read_rows(features, y, sample_weight, len(shift))
        self.features._in_one_space(features)
        more = equations_of(basis, rows._replace(y=rows.y - shift))
        return solved(basis, equations.plus(more), shift, self.ridge, self._flat)


def fit(
    features: Vec,
    y: ArrayLike,
    *,
    centers: Vec | ArrayLike,
    ridge: ArrayLike,
    sample_weight: ArrayLike | None = None,
    intercept: bool = False,
    solver: Solver = "auto",
    tol: ArrayLike = 1e-4,
    max_iter: ArrayLike = 200,
    key: PRNGKeyArray | None = None,
) -> NystromModel:
    """Fit on fixed centres.

    The result is differentiable in the kernel, the points, the centres, `y`, `ridge`
    and the weights, for a few more passes over the kernel and no more matrix products.

    Args:
        features: A vector of n elements.
        y: Targets, shaped (n,) or (n, c).
        centers: A vector in the same space; points; or a number of rows to draw.
        ridge: λ, which stands beside the mean squared error.
        sample_weight: A weight of k equals k copies of the row; 0 leaves it out.
        intercept: Whether to fit a constant too, with no penalty.
        solver: `"cg"` is preconditioned conjugate gradients, after Falkon (Rudi,
            Carratino and Rosasco, NIPS 2017), in O(nm) time for each step. `"auto"`
            takes it where m(1 - 3m/n) is 4,000 or more.
        tol: The relative residual at which conjugate gradients stop.
        max_iter: The most steps that they take.
        key: The source of drawn centres.
    """
    rows = read_rows(features, y, sample_weight)
    chosen, dtype = as_centers(features, centers, rows.weights, key), features.dtype
    if solver not in ("auto", "direct", "cg"):
        raise ValueError(f"solver must be 'auto', 'direct' or 'cg', not {solver!r}.")
    iterative = solver == "cg" or (
        solver == "auto" and iterating_pays(len(features), len(chosen))
    )
    limits = as_setting(tol, "tol", dtype), as_setting(max_iter, "max_iter", jnp.int32)
    penalty = as_setting(ridge, "ridge", dtype)
    return _fit(
        rows,
        chosen,
        penalty,
        bool(intercept),
        limits if iterative else None,
        np.ndim(y) == 1,
    )


def holdout_loss(
    features: Vec,
    y: ArrayLike,
    held_out: Folds | ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    **options: Any,
) -> Float[Array, ""]:
    """Return the mean over held-out rows of ‖y - f(x)‖², or NaN if a solve failed.

    Args:
        features: As for `fit`.
        y: As for `fit`.
        held_out: A mask of the rows to hold out; or a `Folds`, to fit each in turn.
        sample_weight: As for `fit`.
        **options: The other options of `fit`.
    """
    rows = read_rows(features, y, sample_weight)
    if not isinstance(held_out, Folds):
        mask = jnp.asarray(held_out)
        if mask.dtype != bool or mask.ndim != 1:
            raise ValueError("held_out must be a boolean for each row, or a Folds.")
        held_out = Folds(~mask[None], mask[None])
    folds = as_folds(held_out, len(features), None)
    options["centers"] = as_centers(
        features, options.get("centers"), rows.weights, options.pop("key", None)
    )

    def squared_error(fold: Folds) -> Array:
        model = fit(
            features, rows.y, sample_weight=fold.train * rows.weights, **options
        )
        errors = jnp.sum(fold.test * rows.weights * ((model(features) - rows.y) ** 2).T)
        return jnp.where(model.converged, errors, jnp.nan)

    return lax.map(squared_error, folds).sum() / jnp.sum(folds.test * rows.weights)


def iterating_pays(n: int, m: int) -> bool:
    """Whether conjugate gradients are quicker than a direct solve."""
    return m * (1 - _SKETCH * m / n) >= _BREAK_EVEN


def read_rows(
    features: Vec,
    y: ArrayLike,
    sample_weight: ArrayLike | None,
    outputs: int | None = None,
) -> Rows:
    """Check the rows, and put them in the precision of `features`."""
    n, dtype = len(checked_vector(features, "features")), features.dtype
    weights = as_weights(sample_weight, n, "sample_weight").astype(dtype)
    picks: Any = np.arange(n, dtype=np.int32)
    return Rows(features, picks, as_outputs(y, n, outputs).astype(dtype), weights)


def target_shift(rows: Rows, intercept: bool) -> Array:
    """Return what an intercept lets us take off the targets, to keep their digits."""
    return standardization(jnp.asarray(rows.y), rows.weights)[0] * intercept


@eqx.filter_jit
def solved(
    basis: Basis, equations: Equations, shift: Any, ridge: Any, flat: bool
) -> NystromModel:
    """Return the model that solves `equations`, whose targets are less `shift`."""
    system = equations.factor(basis, ridge)
    both = basis.coef(system.solve(equations.cross / equations.weight))
    state = basis, equations, shift
    steps = jnp.ones((), jnp.int32)
    return NystromModel(
        basis.centers,
        both[1:],
        both[0] + shift,
        ridge,
        basis.jitter,
        system.ok,
        steps,
        state,
        flat,
    )


@eqx.filter_jit
def _fit(
    rows: Rows,
    centers: Vec,
    ridge: Array,
    intercept: bool,
    limits: tuple | None,
    flat: bool,
) -> NystromModel:
    n, m = len(rows.picks), len(centers)
    shift = lax.stop_gradient(target_shift(rows, intercept))
    rows = rows._replace(y=rows.y - shift)
    fixed, fixed_centers, fixed_ridge = lax.stop_gradient((rows, centers, ridge))
    used = fixed
    extra: Any = 0.0
    if limits is not None:
        # Undamped, the preconditioner would magnify rounding errors past `tol`.
        extra = 1e-18 / jnp.maximum(fixed_ridge, 1e-12)
        # Evenly through the weight, so that rows of weight zero are never drawn.
        reach = jnp.cumsum(fixed.weights)
        at = jnp.searchsorted(
            reach, (jnp.arange(_SKETCH * m) + 0.5) / (_SKETCH * m) * reach[-1]
        )
        used = Rows(fixed.features, at, fixed.y[at], jnp.ones(len(at), ridge.dtype))
    basis = basis_of(fixed_centers, n, intercept, extra)
    equations = equations_of(basis, used)
    system = equations.factor(basis, fixed_ridge)

    def gradient(
        both: Array, share: float, rows: Rows, centers: Vec, ridge: Array
    ) -> Array:
        """Half the objective's gradient, with the targets multiplied by `share`."""

        def term(elements: Vec, y: Array, weights: Array) -> Array:
            kernel = centers.inner(elements)
            errors = weights[:, None] * (
                matmul(both[1:].T, kernel).T + intercept * both[0] - share * y
            )
            return jnp.vstack([errors.sum(0), matmul(kernel, errors)])

        mean = rows.total(term, max(2**20 // m, 128)) / rows.weights.sum()
        pull = centers.inner(centers.combine(both[1:])) + basis.jitter * both[1:]
        return jnp.vstack([mean[0] if intercept else both[0], mean[1:] + ridge * pull])

    def unwhiten(z: Array) -> Array:
        return basis.coef(system.unwhiten(z))

    def whiten(b: Array) -> Array:
        return jax.linear_transpose(unwhiten, b)(b)[0]

    def solve(b: Array) -> Solution:
        """Solve with the objective's Hessian, which `system` is, or is close to."""
        if limits is None:
            return Solution(
                unwhiten(whiten(b)), system.ok, jnp.ones((), jnp.int32), 0 * ridge
            )
        found = cg(
            lambda z: whiten(
                gradient(unwhiten(z), 0, fixed, fixed_centers, fixed_ridge)
            ),
            whiten(b),
            tol=limits[0],
            max_iter=limits[1],
        )
        return found._replace(value=unwhiten(found.value))

    if limits is None:
        both = basis.coef(system.solve(equations.cross / equations.weight))
        ok, steps = system.ok, jnp.ones((), jnp.int32)
    else:
        zero = jnp.zeros_like(equations.cross)
        both, ok, steps, _ = solve(
            -gradient(zero, 1, fixed, fixed_centers, fixed_ridge)
        )
    ok &= jnp.all(rows.weights >= 0)

    def tangent(_: Callable, b: Array) -> Array:
        solution = solve(b)
        return jnp.where(ok & solution.converged, solution.value, jnp.nan)

    both = lax.custom_root(
        lambda both: gradient(both, 1, rows, centers, ridge),
        both,
        lambda _, both: both,
        lambda linear, b: lax.custom_linear_solve(linear, b, tangent, symmetric=True),
    )
    state = (basis, equations, shift) if limits is None else None
    return NystromModel(
        centers, both[1:], both[0] + shift, ridge, basis.jitter, ok, steps, state, flat
    )
