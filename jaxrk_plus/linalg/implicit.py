r"""Newton systems of kernel models, and gradients through their solutions.

A model that minimises $\ell(K\alpha) + \frac12\alpha^\top K\alpha$ is at its optimum
when $\alpha = g(u)$, with scores $u = K\alpha$ and force $g = -\nabla\ell$. Both a
Newton step and a derivative of that optimum are a solve with $I + WK$, where
$W = \nabla^2\ell$.
"""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, ArrayLike, Float

from jaxrk_plus.linalg.gram import Gram
from jaxrk_plus.linalg.krylov import Iterate, Linear, iterate


class Loss(eqx.Module):
    r"""A smooth convex loss $\ell$ of the scores, known by its derivatives."""

    @abc.abstractmethod
    def force(self, scores: Float[Array, "n c"]) -> Float[Array, "n c"]:
        """Return minus the gradient."""

    @abc.abstractmethod
    def curvature(self, scores: Float[Array, "n c"]) -> Linear:
        """Return the Hessian $W$, as a callable pytree."""


class NewtonSolver(eqx.Module):
    """Solves $(I + WK)x = b$ by conjugate gradients in the inner product of $K$.

    In that inner product every iterate lowers the quadratic model of the objective, so
    a truncated solve is still a safe step, in float32 too. Iterating on the symmetric
    form $I + W^{1/2}KW^{1/2}$ gives no such guarantee.

    Args:
        precondition: A callable pytree that approximates $(I + WK)^{-1}$ and is
            self-adjoint in that inner product.
        tol: Bound on the relative residual.
        max_iter: The most iterations.
    """

    precondition: Linear
    tol: ArrayLike
    max_iter: ArrayLike

    @eqx.filter_jit
    def __call__(
        self, gram: Gram, curvature: Linear, b: Float[Array, "n c"]
    ) -> Iterate:
        """Return the last iterate, which holds $x$ as `x` and $Kx$ as `mx`."""
        if not any(map(_prefers_turns, jax.tree.leaves(gram, _prefers_turns))):
            return self._solve(gram, curvature, b)
        arrays, rest = eqx.partition((self, gram, curvature, b), eqx.is_array)
        solve = sequential_vmap(lambda a: NewtonSolver._solve(*eqx.combine(a, rest)))
        return solve(arrays)

    def _solve(self, gram: Gram, curvature: Linear, b: Array) -> Iterate:
        return iterate(
            lambda p, kp: p + curvature(kp),
            gram.apply,
            self.precondition,
            b,
            self.tol,
            self.max_iter,
            noise=4 * jnp.finfo(b.dtype).eps * gram.diag().mean(),
        )


def _prefers_turns(node: Any) -> bool:
    return isinstance(node, Gram) and not node.likes_batches


def implicit_optimum(
    gram: Gram,
    loss: Loss,
    solver: NewtonSolver,
    coef: Float[Array, "n c"],
    scores: Float[Array, "n c"],
    converged: Array,
) -> tuple[Float[Array, "n c"], Float[Array, "n c"]]:
    """Return `coef` and `scores` as differentiable functions of `gram` and `loss`.

    Derivatives of any order come from the optimality condition, at one solve each,
    however the optimum was found. They are NaN unless `converged`, or if a solve fails.
    """
    return _optimum(gram, loss, *lax.stop_gradient((solver, coef, scores, converged)))


@eqx.filter_custom_jvp
def _optimum(
    gram: Gram, loss: Loss, solver: NewtonSolver, coef: Array, scores: Array, ok: Array
) -> tuple[Array, Array]:
    return coef, scores


@_optimum.def_jvp
def _optimum_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    gram, loss, solver, _, _, ok = primals
    coef, scores = _optimum(*primals)
    curvature = loss.curvature(scores)

    def newton(b: Array) -> tuple[Array, Array]:
        run = solver(*lax.stop_gradient((gram, curvature)), b)
        failure = jnp.where(ok & run.converged, 0, jnp.nan)
        return run.x + failure, run.mx + failure

    # Differentiating u = Kα and α = g(u) gives two equations in du and dα.
    def equations(d: Array) -> Array:
        return jnp.stack([d[0] - gram.apply(d[1]), d[1] + curvature(d[0])])

    def solve(_: Any, b: Array) -> Array:
        x, kx = newton(b[1] - curvature(b[0]))
        return jnp.stack([b[0] + kx, x])

    def transpose_solve(_: Any, b: Array) -> Array:
        x, kx = newton(b[0] - curvature(b[1]))
        return jnp.stack([x, b[1] + kx])

    d_gram = tangent_of(lambda gram: gram.apply(coef), gram, tangents[0], scores)
    d_force = tangent_of(lambda loss: loss.force(scores), loss, tangents[1], scores)
    d_scores, d_coef = lax.custom_linear_solve(
        equations, jnp.stack([d_gram, d_force]), solve, transpose_solve
    )
    return (coef, scores), (d_coef, d_scores)


@eqx.filter_custom_jvp
def stationary(function: Any, problem: Any, solution: Any) -> Array:
    """Return `function(problem, solution)`, whose slope in `solution` is zero there.

    So a first derivative does not pass through the solution, but a second one does.
    """
    return function(problem, solution)


@stationary.def_jvp
def _stationary_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    function, problem, solution = primals
    return eqx.filter_jvp(lambda p: function(p, solution), (problem,), (tangents[1],))


def tangent_of(function: Any, primal: Any, tangent: Any, like: Array) -> Array:
    """Differentiate `function` along `tangent`, whose leaves are `None` if zero."""
    if not jax.tree.leaves(tangent):
        return jnp.zeros_like(like)
    return eqx.filter_jvp(function, (primal,), (tangent,))[1]
