"""One test suite for any kernel, ours or a user's."""

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import ArrayLike

from jaxrk_plus.kern.base import Kernel
from jaxrk_plus.linalg import product


def check_kernel(kernel: Kernel, points: ArrayLike | None = None) -> None:
    """Raise `AssertionError`, naming the property, unless `kernel` is sound.

    It checks symmetry and definiteness; that the diagonal, tiled, batched and float32
    forms agree; and gradients, against finite differences and at coincident points.

    >>> from jaxrk_plus.kern import GaussianKernel
    >>> check_kernel(2.0 * GaussianKernel(0.5))

    Args:
        kernel: The kernel.
        points: A few dozen distinct points from its domain; by default, standard
            normal ones in three dimensions.
    """
    rng = np.random.default_rng(0)
    x = rng.normal(size=(24, 3)) if points is None else np.array(points, float)
    with jax.enable_x64():
        y = x[::-1].copy()
        gram = np.asarray(kernel(x, y))[:, ::-1]  # Reversed, so symmetry is not used.
        size = np.abs(gram).max()

        def agree(name: str, got: ArrayLike, wanted: ArrayLike, tol: float) -> None:
            np.testing.assert_allclose(
                np.asarray(got), np.asarray(wanted), tol, tol * size, False, name
            )

        agree("not finite and symmetric", gram.T, gram, 1e-9)
        smallest = np.linalg.eigvalsh(gram)[0]
        agree("not positive semidefinite", min(smallest, 0), 0, 1e-10)
        agree("diag differs", kernel(x, y, diag=True), np.diag(gram[:, ::-1]), 1e-9)
        tiled = product(kernel.pairwise, jax.device_put(x), tile=len(x) // 2 + 1)
        agree("depends on the tile", tiled, gram, 1e-9)
        single = kernel(x.astype(np.float32))
        if single.dtype != np.float32:
            raise AssertionError("float32 points do not give float32 values")
        agree("float32 differs", single, gram, 1e-4)

        # Every point meets itself here, which is where square roots go wrong.
        start, unravel = ravel_pytree((kernel, x))
        weights, direction = rng.normal(size=gram.shape), rng.normal(size=start.shape)
        direction *= np.where(start == 0, 1, np.minimum(np.abs(start), 1))

        def total(flat: jax.Array) -> jax.Array:
            moved, at = unravel(flat)
            return (weights * moved(at)).sum()

        ends = jax.jit(jax.vmap(total))(start + np.outer([1e-6, -1e-6], direction))
        slope = jax.jit(jax.grad(total))(start) @ direction
        agree("gradient is wrong", slope, (ends[0] - ends[1]) / 2e-6, 1e-5)
