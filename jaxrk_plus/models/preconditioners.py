"""Approximate and exact inverses of the softmax Newton matrix I + WK."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxrk_plus.linalg import (
    Cholesky,
    Gram,
    cholesky,
    einsum,
    fence,
    matmul,
    rough_whitener,
)
from jaxrk_plus.models.softmax import SoftmaxCurvature

_MOST_EXACT_BYTES = 2**33


def no_inverse(gram: Gram, curvature: SoftmaxCurvature) -> Callable[[Array], Array]:
    """Return the identity, for plain conjugate gradients."""
    return jax.tree_util.Partial(jnp.asarray)


class LandmarkInverse(eqx.Module):
    """Inverts the Newton matrix on the span of a few rows, class by class.

    The largest eigenvalues belong to smooth functions near the class boundaries, which
    landmarks drawn by curvature span well. Off that span it is the identity. Being only
    approximate, one of these also serves every fold of a cross-validation.
    """

    index: Int[Array, " r"]
    whitener: Float[Array, "*c r r"]
    basis: Float[Array, "*c n r"]
    correction: Float[Array, "c r r"]
    common: Float[Array, "c r r"] | None

    def __call__(self, residual: Float[Array, "n c"]) -> Float[Array, "n c"]:
        t = self._contrasts(einsum("...nr,n...->...r", self.basis, residual))
        t = self._contrasts(einsum("crs,cs->cr", self.correction, t))
        change = einsum("...sr,...s->r...", self.whitener, t)
        return residual.at[self.index].add(change, unique_indices=True)

    def _contrasts(self, t: Float[Array, "c r"]) -> Float[Array, "c r"]:
        """Drop what all classes share: softmax ignores it, so it has no curvature."""
        if self.common is None:
            return t - t.mean(0)
        shared = einsum("crs,cr->s", self.common, t)
        return t - einsum("crs,s->cr", self.common, shared)


@eqx.filter_jit
def landmark_inverse(gram: Gram, curvature: SoftmaxCurvature) -> LandmarkInverse:
    """Build the preconditioner, for about the cost of four products with `gram`."""
    weights = curvature.diagonal()
    n, classes = weights.shape
    rank = min(n, 256, max(32, 16 * round(np.sqrt(n) / 11)))
    eye, eps = np.eye(rank, dtype=weights.dtype), jnp.finfo(weights.dtype).eps

    # Dividing by fixed exponential draws samples in proportion to the curvature.
    draws = np.random.default_rng(0).exponential(size=n).astype(np.float32)
    index = lax.top_k(weights.sum(1).astype(np.float32) / draws, rank)[1]
    columns = gram.columns(index)
    to_basis = rough_whitener(jnp.take(columns, index, axis=-2, mode="clip"))
    basis = einsum("...ns,...rs->...nr", columns, to_basis)

    # Flatten the spectrum only down to about the level of what the landmarks miss.
    missed = jnp.maximum(gram.diag() - fence(jnp.sum(basis**2, -1)), 0)
    level = 1 + 2 * jnp.sum(weights.T * missed) / (classes * rank)
    scaled = weights.T * (classes / (classes - 1) / level)

    def hessian(k: Array) -> Array:
        own = basis if basis.ndim == 2 else basis[k]
        return eye + matmul(own.T, scaled[k][:, None] * own)

    root = rough_whitener(lax.map(hessian, jnp.arange(classes)))
    correction = einsum("csi,csj->cij", root, root) - (1 - rank * eps) * eye
    common = None
    if basis.ndim == 3:
        common = jnp.linalg.qr(to_basis.reshape(-1, rank))[0].reshape(to_basis.shape)
    return LandmarkInverse(index, to_basis, basis, correction, common)


class ExactInverse(eqx.Module):
    """The inverse itself, from c + 1 Cholesky factors of size n."""

    gram: Gram
    blocks: Float[Array, "c n n"]
    coupling: Cholesky

    def __call__(self, residual: Float[Array, "n c"]) -> Float[Array, "n c"]:
        h = einsum("cij,jc->ic", self.blocks, self.gram.apply(residual))
        shared = self.coupling.solve(h.sum(1, keepdims=True))[:, 0]
        return residual - h + einsum("cij,j->ic", self.blocks, shared)


@eqx.filter_jit
def exact_inverse(gram: Gram, curvature: SoftmaxCurvature) -> ExactInverse:
    """Factorise the Newton matrix, in O(cn³) time and O(cn²) memory."""
    root = jnp.sqrt(curvature.weights * curvature.probabilities).T
    classes, n = root.shape
    if (size := 4 * classes * n * n * root.dtype.itemsize) > _MOST_EXACT_BYTES:
        raise MemoryError(
            f"solver='exact' needs {size / 2**30:.0f} GiB for {n} rows and {classes} "
            "classes. solver='pcg' reaches the same optimum in tiles."
        )
    eye = jnp.eye(n, dtype=root.dtype)
    inner = eye + root[:, :, None] * gram.dense() * root[:, None]
    half = cholesky(inner).whiten(root[:, None] * eye)
    blocks = einsum("cki,ckj->cij", half, half)
    unweighted = eye * (curvature.weights == 0)
    return ExactInverse(gram, blocks, cholesky(blocks.sum(0) + unweighted))
