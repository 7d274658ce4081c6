"""Slow, obvious references in NumPy, SciPy and scikit-learn alone."""

import jax
import numpy as np
from scipy.linalg import block_diag
from scipy.spatial.distance import cdist
from scipy.special import log_softmax, softmax


def gaussian(x, y, length_scale=1.0):
    return np.exp(-cdist(x / length_scale, y / length_scale, "sqeuclidean") / 2)


def newton_step(grams, counts, coef):
    """One full Newton step of softmax regression, with every matrix written out."""
    n, c = counts.shape
    prior = np.einsum("cij,ck->icjk", grams, np.eye(c)).reshape(n * c, n * c)
    scores = (prior @ coef.ravel()).reshape(n, c)
    p, weights = softmax(scores, 1), counts.sum(1)
    blocks = [
        w * (np.diag(q) - np.outer(q, q)) for w, q in zip(weights, p, strict=True)
    ]
    hessian = block_diag(*blocks)
    b = hessian @ scores.ravel() + (counts - weights[:, None] * p).ravel()
    return np.linalg.solve(np.eye(n * c) + hessian @ prior, b).reshape(n, c)


def softmax_mode(grams, counts):
    coef = np.zeros(counts.shape)
    for share in [0.3] * 15 + [1] * 10:
        coef += share * (newton_step(grams, counts, coef) - coef)
    return coef


def held_out_loss(grams, counts, folds, refit):
    full, total = softmax_mode(grams, counts), 0
    for fold in np.unique(folds):
        kept = counts * (folds != fold)[:, None]
        coef = softmax_mode(grams, kept) if refit else newton_step(grams, kept, full)
        scores = np.einsum("cij,jc->ic", grams, coef)
        total -= ((counts - kept) * log_softmax(scores, 1)).sum()
    return total / counts.sum()


def assert_gradient(function, point, rtol=1e-5, step=1e-5):
    """Compare `jax.grad` with central differences, along each leaf in turn."""
    rng, function = np.random.default_rng(1), jax.jit(function)
    point = jax.tree.map(lambda leaf: np.asarray(leaf, float), point)
    leaves, structure = jax.tree.flatten(point)
    gradient = jax.tree.leaves(jax.jit(jax.grad(function))(point))
    for i, leaf in enumerate(leaves):
        direction = rng.normal(size=leaf.shape)
        ends = [
            function(structure.unflatten([*leaves[:i], moved, *leaves[i + 1 :]]))
            for moved in (leaf + step * direction, leaf - step * direction)
        ]
        np.testing.assert_allclose(
            np.sum(gradient[i] * direction),
            (ends[0] - ends[1]) / (2 * step),
            rtol,
            1e-9,
        )


def assert_transforms(function, point):
    """Check that `jit` and `vmap` give what plain calls give."""
    other = jax.tree.map(lambda leaf: 0.9 * np.asarray(leaf), point)
    stacked = jax.tree.map(lambda a, b: np.stack([a, b]), point, other)
    np.testing.assert_allclose(
        jax.jit(jax.vmap(function))(stacked), [function(point), function(other)], 1e-8
    )
