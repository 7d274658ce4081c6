"""Approximate and exact inverses of the softmax Newton matrix I + WK."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxrk_plus.linalg import (
    Cholesky,
    Gram,
    MixedGram,
    OffsetGram,
    cholesky,
    einsum,
    fence,
    matmul,
    rough_whitener,
)
from jaxrk_plus.linalg.factor import plus_diagonal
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

    Classes that mix functions of one kernel are first unmixed, by `root` and `back`.
    """

    index: Int[Array, " r"]
    whitener: Float[Array, "*c s r"]
    basis: Float[Array, "*c n s"]
    correction: Float[Array, "c s s"]
    common: Float[Array, "c *s"] | None
    root: Float[Array, "c c"] | None = None
    back: Float[Array, "c c"] | None = None

    def __call__(self, residual: Float[Array, "n c"]) -> Float[Array, "n c"]:
        t = einsum("...nr,n...->...r", self.basis, residual)
        t = self._contrasts(t if self.root is None else matmul(self.root, t))
        t = self._contrasts(einsum("crs,cs->cr", self.correction, t))
        t = t if self.back is None else matmul(self.back, t)
        change = einsum("...sr,...s->r...", self.whitener, t)
        return residual.at[self.index].add(change, unique_indices=True)

    def _contrasts(self, t: Float[Array, "c r"]) -> Float[Array, "c r"]:
        """Drop what all classes share: softmax ignores it, so it has no curvature."""
        if self.common is None:
            return t - t.mean(0)
        if self.common.ndim == 1:
            return t - self.common[:, None] * matmul(self.common, t)
        shared = einsum("crs,cr->s", self.common, t)
        return t - einsum("crs,s->cr", self.common, shared)


@eqx.filter_jit
def landmark_inverse(gram: Any, curvature: SoftmaxCurvature) -> Callable:
    """Build the preconditioner, for about the cost of four products with `gram`."""
    weights = curvature.diagonal()
    if gram.mixes:
        kernel = gram.gram if isinstance(gram, OffsetGram) else gram
        if isinstance(kernel, MixedGram) and kernel.shares_kernel and len(weights) > 1:
            return _mixed_inverse(kernel, weights)
        return no_inverse(gram, curvature)
    index = _landmarks(weights)
    columns = gram.columns(index)
    to_basis = rough_whitener(jnp.take(columns, index, axis=-2, mode="clip"))
    basis = einsum("...ns,...rs->...nr", columns, to_basis)
    common = None
    if basis.ndim == 3:
        stacked = to_basis.reshape(-1, len(index))
        common = jnp.linalg.qr(stacked)[0].reshape(to_basis.shape)
    correction = _correction(basis, gram.diag(), weights)
    return LandmarkInverse(index, to_basis, basis, correction, common)


def _mixed_inverse(gram: MixedGram, weights: Float[Array, "n c"]) -> LandmarkInverse:
    """Differences of landmarks hold no bias, the one part that is not mixed."""
    index = _landmarks(weights)
    columns = gram.gram.columns(index)
    differences = np.diff(np.eye(len(index), dtype=columns.dtype), axis=0)
    corner = matmul(matmul(differences, columns[index]), differences.T)
    # Rounding in the landmarks' own products outweighs differences that are tiny.
    noise = 8 * len(index) * jnp.finfo(corner.dtype).eps * jnp.abs(columns).max()
    to_basis = matmul(rough_whitener(plus_diagonal(corner, noise)), differences)
    basis = matmul(columns, to_basis.T)

    covariance = matmul(gram.mixing, gram.mixing.T)
    values, vectors = jnp.linalg.eigh(covariance)
    values = jnp.maximum(values, 0)
    floor = 1e-4 * values.max() + jnp.finfo(values.dtype).tiny
    root, back = (
        matmul(vectors * scale, vectors.T)
        for scale in (jnp.sqrt(values), jnp.sqrt(values) / (values + floor))
    )
    common = back.sum(1)
    common /= jnp.linalg.norm(common) + jnp.finfo(common.dtype).tiny
    own = weights * jnp.diagonal(covariance)
    correction = _correction(basis, gram.gram.diag(), own)
    return LandmarkInverse(index, to_basis, basis, correction, common, root, back)


def _landmarks(weights: Float[Array, "n c"]) -> Int[Array, " r"]:
    n = len(weights)
    rank = min(n, 256, max(32, 16 * round(np.sqrt(n) / 11)))
    # Dividing by fixed exponential draws samples in proportion to the curvature.
    draws = np.random.default_rng(0).exponential(size=n).astype(np.float32)
    return lax.top_k(weights.sum(1).astype(np.float32) / draws, rank)[1]


def _correction(basis: Array, diagonal: Array, weights: Array) -> Float[Array, "c r r"]:
    """Return each class's inverse Newton matrix on `basis`, less the identity."""
    classes, rank = weights.shape[1], basis.shape[-1]
    eye, eps = np.eye(rank, dtype=weights.dtype), jnp.finfo(weights.dtype).eps
    # Flatten the spectrum only down to about the level of what the landmarks miss.
    missed = jnp.maximum(diagonal - fence(jnp.sum(basis**2, -1)), 0)
    level = 1 + 2 * jnp.sum(weights.T * missed) / (classes * rank)
    scaled = weights.T * (classes / (classes - 1) / level)

    def hessian(k: Array) -> Array:
        own = basis if basis.ndim == 2 else basis[k]
        return eye + matmul(own.T, scaled[k][:, None] * own)

    root = rough_whitener(lax.map(hessian, jnp.arange(classes)))
    return einsum("csi,csj->cij", root, root) - (1 - rank * eps) * eye


class ExactInverse(eqx.Module):
    """The inverse itself, from c + 1 Cholesky factors of size n."""

    gram: Gram
    blocks: Float[Array, "c n n"]
    coupling: Cholesky

    def __call__(self, residual: Float[Array, "n c"]) -> Float[Array, "n c"]:
        h = einsum("cij,jc->ic", self.blocks, self.gram.apply(residual))
        shared = self.coupling.solve(h.sum(1, keepdims=True))[:, 0]
        return residual - h + einsum("cij,j->ic", self.blocks, shared)


class _WholeInverse(eqx.Module):
    transposed_lu: tuple[Array, Array]

    def __call__(self, residual: Float[Array, "n c"]) -> Float[Array, "n c"]:
        flat = jax.scipy.linalg.lu_solve(self.transposed_lu, residual.ravel(), trans=1)
        return flat.reshape(residual.shape)


@eqx.filter_jit
def exact_inverse(gram: Gram, curvature: SoftmaxCurvature) -> Callable:
    """Factorise the Newton matrix, in O(cn³) time; or O(c³n³) if classes are mixed."""
    root = jnp.sqrt(curvature.weights * curvature.probabilities).T
    classes, n = root.shape
    blocks_held = classes**2 if gram.mixes else classes
    if (size := 4 * blocks_held * n * n * root.dtype.itemsize) > _MOST_EXACT_BYTES:
        raise MemoryError(
            f"solver='exact' needs {size / 2**30:.0f} GiB for {n} rows and {classes} "
            "classes. solver='pcg' reaches the same optimum in tiles."
        )
    if gram.mixes:
        units = jnp.eye(n * classes, dtype=root.dtype).reshape(-1, n, classes)
        images = lax.map(lambda u: u + curvature(gram.apply(u)), units, batch_size=64)
        return _WholeInverse(jax.scipy.linalg.lu_factor(images.reshape(len(units), -1)))
    eye = jnp.eye(n, dtype=root.dtype)
    inner = eye + root[:, :, None] * gram.dense() * root[:, None]
    half = cholesky(inner).whiten(root[:, None] * eye)
    blocks = einsum("cki,ckj->cij", half, half)
    unweighted = eye * (curvature.weights == 0)
    return ExactInverse(gram, blocks, cholesky(blocks.sum(0) + unweighted))
