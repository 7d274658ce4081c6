"""Leading eigenpairs, with derivatives that ignore the rest of the spectrum.

The smaller eigenvalues of a kernel matrix crowd together at zero, where the usual rule
for eigenvectors divides by nothing.
"""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Complex, Float

from jaxrk_plus.linalg.gram import Gram
from jaxrk_plus.linalg.krylov import Linear, cg
from jaxrk_plus.linalg.precision import fence, matmul

_SPARE = 8  # Extra vectors in a block, which widen the gap that convergence relies on.
_DEPTH = 5  # Blocks between restarts.
_MOST_RESTARTS = 200


@eqx.filter_jit
def leading_eigh(
    gram: Gram, count: int
) -> tuple[Float[Array, " k"], Float[Array, "n k"]]:
    """Return the `count` largest eigenvalues, descending, and their unit eigenvectors.

    A few of many come from block Lanczos, through products alone, and are NaN if it
    does not converge. Eigenvalues that are only rounding error are zero. Each vector's
    largest entry is positive.
    """
    return _leading_eigh(gram, count)


@eqx.filter_custom_jvp
def _leading_eigh(gram: Gram, count: int) -> tuple[Array, Array]:
    if len(gram) > 4 * _DEPTH * (count + _SPARE):
        values, vectors = _lanczos(gram, count)
    else:
        values, vectors = _top(gram.dense(), count)
    values = jnp.where(values <= _noise(values), 0, values)
    return values, vectors * jnp.sign(_largest_entries(vectors))


@_leading_eigh.def_jvp
def _leading_eigh_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    gram, count = primals
    values, vectors = _leading_eigh(gram, count)
    moved = eqx.filter_jvp(lambda g: g.apply(vectors), (gram,), tangents[:1])[1]
    coupling, gaps = matmul(vectors.T, moved), values - values[:, None]
    apart = jnp.abs(gaps) > _noise(values)
    within = matmul(vectors, coupling * apart / jnp.where(apart, gaps, 1))

    def deflate(z: Array) -> Array:
        return z - matmul(vectors, matmul(vectors.T, z))

    def beyond(value: Array, b: Array) -> Array:
        def solve(matvec: Linear, b: Array) -> Array:
            solution = cg(matvec, b * (value > 0))
            return jnp.where(solution.converged, solution.value, jnp.nan)

        def shifted(z: Array) -> Array:
            return value * z - deflate(gram @ deflate(z))

        return deflate(lax.custom_linear_solve(shifted, b, solve, symmetric=True))

    outside = jax.vmap(beyond, (0, 1), 1)(values, deflate(moved))
    return (values, vectors), (jnp.diagonal(coupling), within + outside)


def _lanczos(gram: Gram, count: int) -> tuple[Array, Array]:
    n, width, dtype = len(gram), count + _SPARE, gram.dtype
    tol = 1e-5 if dtype == np.float32 else 1e-11
    noise = jax.random.normal(jax.random.key(0), (n, width), dtype)

    def extend(j: Array, state: tuple) -> tuple:
        basis, images, block = state
        put = partial(lax.dynamic_update_slice_in_dim, start_index=j * width, axis=1)
        # A trace of noise gives a block that has run out of rank somewhere new to go.
        block += jnp.finfo(dtype).eps * jnp.abs(block).max() * jnp.roll(noise, j + 1, 0)
        for _ in range(2):
            block = jnp.linalg.qr(block - matmul(basis, matmul(block.T, basis).T))[0]
        image = gram.apply(block)
        return put(basis, block), put(images, image), image

    def restart(state: tuple) -> tuple:
        empty = jnp.zeros((n, _DEPTH * width), dtype)
        basis, images, _ = lax.fori_loop(0, _DEPTH, extend, (empty, empty, state[1]))
        small = matmul(basis.T, images)
        values, mix = _top(small, width)
        vectors = matmul(basis, mix)
        errors = jnp.linalg.norm(matmul(images, mix) - values * vectors, axis=0)
        # Its asymmetry shows the matrix's own rounding, which no iteration removes.
        rounding = 4 * jnp.sqrt(n * jnp.mean((small - small.T) ** 2))
        limit = jnp.clip(rounding, tol * values[0], 1e-2 * values[0])
        return values, vectors, errors[:count].max() - limit, state[3] + 1

    values, vectors, excess, _ = lax.while_loop(
        lambda state: (state[2] > 0) & (state[3] < _MOST_RESTARTS),
        restart,
        (jnp.zeros(width, dtype), noise, jnp.ones((), dtype), 0),
    )
    failure = jnp.where(excess <= 0, 0, jnp.nan)
    return values[:count] + failure, vectors[:, :count] + failure


@partial(jax.jit, static_argnums=1)
def leading_eig(
    matrix: Float[Array, "n n"], count: int
) -> tuple[Complex[Array, " k"], Complex[Array, "n k"]]:
    """Return the `count` eigenvalues of largest modulus, with their right eigenvectors.

    Each vector is scaled to make its largest entry 1.
    """
    values, vectors = _leading_eig(matrix, count)
    return values, vectors / _largest_entries(vectors)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _leading_eig(matrix: Array, count: int) -> tuple[Array, Array]:
    values, vectors = jnp.linalg.eig(matrix)
    order = jnp.lexsort((-values.imag, -jnp.abs(values)))[:count]
    return values[order], vectors[:, order]


@_leading_eig.defjvp
def _leading_eig_jvp(
    count: int, primals: tuple, tangents: tuple
) -> tuple[tuple, tuple]:
    (matrix,), (change,) = primals, tangents
    values, vectors = _leading_eig(matrix, count)

    def moved(value: Array, vector: Array) -> Array:
        # Differentiating Aw = μw, with the change in w at right angles to w.
        top = jnp.column_stack(
            [value * jnp.eye(len(matrix), dtype=value.dtype) - matrix, vector]
        )
        bordered = jnp.vstack([top, jnp.pad(vector.conj(), (0, 1))])
        return jnp.linalg.solve(bordered, jnp.pad(matmul(change, vector), (0, 1)))

    both = jax.vmap(moved, (0, 1), 1)(values, vectors)
    return (values, vectors), (both[-1], both[:-1])


def _top(matrix: Array, count: int) -> tuple[Array, Array]:
    values, vectors = jnp.linalg.eigh(matrix)
    return values[::-1][:count], vectors[:, ::-1][:, :count]


def _noise(values: Array) -> Array:
    return 16 * jnp.finfo(values.dtype).eps * fence(values[0])


def _largest_entries(vectors: Array) -> Array:
    return jnp.take_along_axis(vectors, jnp.abs(vectors).argmax(0)[None], 0)
