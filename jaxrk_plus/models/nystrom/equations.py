"""The normal equations of a Nyström model, summed over tiles of rows.

Unknowns are the intercept and then one for each centre. Every matrix here is nested:
its leading block is that of the model on the leading centres.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxrk_plus.linalg import Cholesky, matmul, require_memory
from jaxrk_plus.linalg.factor import factorise, with_rounding_jitter
from jaxrk_plus.linalg.triangular import lower_blocks, symmetric_from_blocks
from jaxrk_plus.rkhs import Vec

_TILE = 1024
_HEAD = 64
_CHEAP = 2**29  # Up to this n·m², all centres are whitened.


class Rows(NamedTuple):
    """The elements of `features` at `picks`, with their targets and weights."""

    features: Vec
    picks: Int[Array, " n"]
    y: Float[Array, "n c"]
    weights: Float[Array, " n"]

    def total(self, term: Callable[[Vec, Array, Array], Any], size: int = _TILE) -> Any:
        """Sum `term(elements, y, weights)` over tiles of at most `size` rows."""
        n = len(self.picks)
        count = -(-n // size)
        place = jnp.arange(count * -(-n // count)).reshape(count, -1)

        def tile(at: Array) -> Any:
            row = jnp.minimum(at, n - 1)
            return term(
                self.features[self.picks[row]],
                self.y[row],
                self.weights[row] * (at < n),
            )

        if count == 1:
            return tile(place[0])
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(tile, place[0]))
        step = jax.checkpoint(
            lambda sums, at: (jax.tree.map(jnp.add, sums, tile(at)), None),
            prevent_cse=False,
        )
        return lax.scan(step, zeros, place)[0]


class Basis(eqx.Module):
    """The centres, recombined so that squaring their kernel loses few digits.

    The first few are made orthonormal, and the others orthogonal to those. That takes
    out the kernel's large smooth part, whose rounding would drown the rest.

    Attributes:
        centers: The centres.
        whitener: The weights of the orthonormal elements on the first centres.
        coupling: The inner products of the other centres with those elements.
        penalty: The Gram matrix of the recombined centres.
        jitter: What was added to the diagonal of the centres' Gram matrix. It is of the
            size of its rounding error, and lets centres repeat.
        intercept: Whether there is one.
    """

    centers: Vec
    whitener: Float[Array, "r r"]
    coupling: Float[Array, "m-r r"]
    penalty: Float[Array, "m m"]
    jitter: Float[Array, ""]
    intercept: bool = eqx.field(static=True)

    def values(self, elements: Vec) -> Float[Array, "1+m t"]:
        """Evaluate the constant and each recombined centre on `elements`."""
        kernel, r = self.centers.inner(elements), len(self.whitener)
        head = matmul(self.whitener, kernel[:r])
        constant = jnp.full_like(kernel[:1], self.intercept)
        return jnp.vstack([constant, head, kernel[r:] - matmul(self.coupling, head)])

    def coef(self, solution: Float[Array, "1+m k"]) -> Float[Array, "1+m k"]:
        """Turn weights on the recombined centres into weights on the centres."""
        bias, head, tail = jnp.split(solution, [1, 1 + len(self.whitener)])
        head = matmul(self.whitener.T, head - matmul(tail.T, self.coupling).T)
        return jnp.vstack([bias, head, tail])


class Equations(NamedTuple):
    """Weighted sums over rows. Those of two sets of rows add up.

    Attributes:
        weight: The total weight.
        gram: The sum of the outer products of `Basis.values`.
        cross: The sum of their products with the targets.
    """

    weight: Float[Array, ""]
    gram: Float[Array, "1+m 1+m"]
    cross: Float[Array, "1+m c"]

    def plus(self, other: "Equations") -> "Equations":
        return jax.tree.map(jnp.add, self, other)

    def factor(self, basis: Basis, ridge: Array) -> Cholesky:
        """Factorise the system for the mean loss."""
        mean = self.gram / self.weight
        # A ridge of the size of the sums' rounding errors, however small `ridge` is.
        noise = 8 * jnp.finfo(mean.dtype).eps * len(mean) ** 0.5 * jnp.diagonal(mean)
        diagonal = noise.at[0].set(not basis.intercept)
        return factorise(
            mean + ridge * jnp.pad(basis.penalty, (1, 0)) + jnp.diag(diagonal)
        )


@eqx.filter_jit
def _basis(centers: Vec, head: int, intercept: bool, extra: Any) -> Basis:
    gram, jitter = with_rounding_jitter(centers.inner())
    eye = jnp.eye(len(gram), dtype=gram.dtype)
    gram += extra * jnp.diagonal(gram).mean() ** 2 * eye
    first = factorise(gram[:head, :head])
    coupling = first.whiten(gram[:head, head:]).T
    rest = gram[head:, head:] - matmul(coupling, coupling.T)
    penalty = jax.scipy.linalg.block_diag(eye[:head, :head], rest) if len(rest) else eye
    return Basis(
        centers, first.whiten(eye[:head, :head]), coupling, penalty, jitter, intercept
    )


def basis_of(centers: Vec, n: int, intercept: bool, extra: Any = 0.0) -> Basis:
    """Return the basis for fitting n rows. Only a preconditioner has `extra` jitter."""
    m = len(centers)
    require_memory(
        6 * m**2, centers.dtype, f"A fit on {m} centres", "Use fewer centres."
    )
    whole = n * m**2 <= _CHEAP or centers.dtype == np.float32
    return _basis(centers, m if whole else min(m, _HEAD), intercept, extra)


@eqx.filter_jit
def equations_of(basis: Basis, rows: Rows) -> Equations:
    """Stream `rows` through the basis."""

    def term(elements: Vec, y: Array, weights: Array) -> tuple:
        root = jnp.sqrt(weights)
        values = basis.values(elements) * root
        return lower_blocks(values), matmul(values, root[:, None] * y)

    blocks, cross = rows.total(term)
    return Equations(rows.weights.sum(), symmetric_from_blocks(blocks), cross)


def leading(basis: Basis, equations: Equations, m: int) -> tuple[Basis, Equations]:
    """Return both for the first m centres alone. Their arrays must be concrete."""
    whitener, coupling, penalty, (weight, gram, cross) = jax.device_get(
        (basis.whitener, basis.coupling, basis.penalty, equations)
    )
    r = min(m, len(whitener))
    arrays = whitener[:r, :r], coupling[: m - r, :r], penalty[:m, :m]
    return (
        Basis(basis.centers[:m].compact(), *arrays, basis.jitter, basis.intercept),
        Equations(weight, gram[: m + 1, : m + 1], cross[: m + 1]),
    )
