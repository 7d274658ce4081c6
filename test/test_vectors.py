"""Vector algebra, product spaces, and kernels on RKHS elements."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import assert_gradient, assert_transforms, gaussian
from scipy.spatial.distance import cdist, pdist
from scipy.stats import norm

from jaxrk_plus import kern, rkhs
from jaxrk_plus import reduce as red
from jaxrk_plus.kern import GaussianKernel, LinearKernel, NestedKernel
from jaxrk_plus.rkhs import CombVec, FiniteVec, embed_bags, inner

pytestmark = pytest.mark.usefixtures("x64")
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 40, 2))
Z, W = RNG.normal(size=(5, 2)), RNG.normal(size=40)
BAGS = [RNG.normal(size=(size, 2)) for size in RNG.integers(1, 7, 36)]
KERNEL = GaussianKernel(1.0)
MEANS = np.array([[gaussian(a, b).mean() for b in BAGS] for a in BAGS])
MMD2 = np.diag(MEANS)[:, None] + np.diag(MEANS) - 2 * MEANS

# Each expression is run on vectors, and on matrices of weights on all the points.
EXPRESSIONS = {
    "two sets": lambda u, v, mean, stack: W * u - v / 2,
    "broadcast": lambda u, v, mean, stack: -(u - mean(v)) + 3 * u[::-1],
    "picked sum": lambda u, v, mean, stack: (u - mean(u) + v)[3:38],
    "stacked": lambda u, v, mean, stack: stack([u[:35], mean(u) - mean(v), v]),
}


class Rows(np.ndarray):
    """A matrix that a 1-D array multiplies row by row, as it does a vector."""

    def __rmul__(self, factor):
        return (np.reshape(factor, (-1, 1)) * np.asarray(self)).view(Rows)


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_arithmetic_equals_that_of_the_weights(name):
    u, v = FiniteVec(KERNEL, X), FiniteVec(KERNEL, Y)
    vector = EXPRESSIONS[name](u, v, FiniteVec.mean, rkhs.concatenate)
    halves = np.split(np.eye(80).view(Rows), 2)
    a = np.asarray(
        EXPRESSIONS[name](*halves, lambda m: m.mean(0, keepdims=True), np.vstack)
    )
    pooled = np.vstack([X, Y])
    gram = a @ gaussian(pooled, pooled) @ a.T
    assert_allclose(inner(vector), gram, atol=1e-12)
    assert_allclose(vector.diag_inner(), np.diag(gram), atol=1e-12)
    assert_allclose(vector(Z), a @ gaussian(pooled, Z), atol=1e-12)


def test_long_differences_never_form_a_square_matrix():
    def norms(x, y):
        u, v = FiniteVec(KERNEL, x), FiniteVec(KERNEL, y)
        pairs = CombVec(u, v, jnp.multiply).mean()
        return (u - v.mean()).diag_inner(), u.centered().diag_inner(v), inner(pairs)

    program = jax.jit(norms).lower(*np.zeros((2, 50_000, 2))).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**28


def test_weights_are_set_replaced_and_normalised():
    element = FiniteVec.element(KERNEL, X, W)
    assert_allclose(element(Z), W[None] @ gaussian(X, Z))
    assert_allclose(FiniteVec.element(KERNEL, X).weights(), np.ones((1, 40)))
    assert_allclose(element.normalized().weights(), W[None] / W.sum())
    assert_allclose(element.expect(Y), W[None] @ Y)
    assert_allclose(element.updated(2 * W).weights(), 2 * W[None])
    weighted = FiniteVec(KERNEL, X).updated(W)
    assert_allclose(weighted.updated(2 * W).weights(), np.diag(2 * W))
    assert_allclose(weighted.updated(Y.T).updated(W).weights(), W[None])


@pytest.mark.parametrize("operation", [np.multiply, operator.add])
def test_a_combined_vector_is_a_kernel_on_both_sets_of_columns(operation):
    def gram(a, b):
        return operation(gaussian(a[:, :2], b[:, :2]), a[:, 2:] @ b[:, 2:].T)

    both, queries = np.hstack([X, Y]), np.hstack([Z, Z])
    pairs = CombVec(FiniteVec(KERNEL, X), FiniteVec(LinearKernel(), Y), operation)
    centre = np.eye(40) - 1 / 40
    centred = centre @ gram(both, both) @ centre
    assert_allclose(inner(pairs.centered()), centred, atol=1e-12)
    assert_allclose(pairs.centered().diag_inner(), np.diag(centred))
    difference = pairs[:5] - pairs.embed(queries)
    assert_allclose(
        difference(both), gram(both[:5], both) - gram(queries, both), atol=1e-12
    )


def test_an_outer_kernel_sees_the_distance_between_bags():
    means = embed_bags(KERNEL, BAGS)
    nested = embed_bags(3 * NestedKernel(KERNEL, GaussianKernel(0.5)), BAGS)
    assert_allclose(inner(nested), 3 * np.exp(-2 * MMD2))
    assert_allclose(
        inner(nested[:4], nested.mean())[:, 0], 3 * np.exp(-2 * MMD2[:4]).mean(1)
    )
    assert_allclose(rkhs.distances(means, means[:4]), np.sqrt(MMD2[:, :4]), atol=1e-12)
    mixed = kern.GenGaussKernel.gaussian(0.5) + kern.PolynomialKernel(2)
    assert_allclose(mixed(means), norm.pdf(np.sqrt(MMD2), 0, 0.5) + (MEANS + 1) ** 2)

    centres = np.array([bag.mean(0) for bag in BAGS])
    linear = embed_bags(NestedKernel(LinearKernel(), KERNEL), BAGS)
    assert_allclose(linear(Z), gaussian(centres, Z))


def test_nested_vectors_are_tiled_too(rng):
    x = rng.normal(size=(10_000, 1))
    means, v = x.reshape(-1, 2).mean(1, keepdims=True), rng.normal(size=(5000, 1))
    nested = FiniteVec(KERNEL, FiniteVec(LinearKernel(), x, [red.BalancedRed(2, True)]))
    assert_allclose(rkhs.TiledGram(nested) @ v, gaussian(means, means) @ v, atol=1e-9)


def test_gradients_reach_both_kernels_and_the_points_of_bags():
    def total(inputs):
        kernel, x = inputs
        bags = embed_bags(kernel, [x[:1], x[1:4], x[4:]])
        pairs = CombVec(bags, FiniteVec(KERNEL, x[:3]), jnp.add)
        return jnp.sin(inner(pairs - pairs.mean())).sum()

    point = NestedKernel(KERNEL, kern.LaplaceKernel(0.7)), X[:9]
    assert_gradient(total, point)
    assert_transforms(total, point)


def test_distances_equal_scipys_in_any_unit():
    for unit in (1, 1e-20):
        assert_allclose(
            rkhs.distances(unit * X, unit * Z, power=1.5),
            cdist(unit * X, unit * Z) ** 1.5,
        )
    assert_allclose(rkhs.median_distance(X), np.median(pdist(X)))
    by_column = [np.median(pdist(column[:, None])) for column in X.T]
    assert_allclose(
        jax.jit(lambda x: rkhs.median_distance(x, per_column=True))(X), by_column
    )


def test_herding_lowers_the_mmd_greedily():
    gram, picks = gaussian(X, X), []
    for _ in range(8):
        trials = [
            np.bincount([*picks, j], minlength=40) / (len(picks) + 1) - 1 / 40
            for j in range(40)
        ]
        picks.append(np.argmin([w @ gram @ w for w in trials]))
    assert rkhs.herd(FiniteVec(KERNEL, X).mean(), 8).tolist() == [picks]


def test_an_inducing_set_leaves_the_nystrom_residual():
    gram, sizes = gaussian(X, X), []
    for penalty in (1e-2, 1e-6):
        weights, mask, errors = rkhs.inducing_set(FiniteVec(KERNEL, X), penalty)
        wanted = np.linalg.solve(gram[mask][:, mask], gram[mask]).T
        assert_allclose(weights, wanted, atol=1e-7)
        assert_allclose(errors, 1 - np.sum(wanted * gram[:, mask], 1), atol=1e-10)
        sizes.append(mask.sum())
    assert 3 < sizes[0] < 20 < 32 < sizes[1]


def vectors():
    plain = FiniteVec(KERNEL, X)
    return plain, FiniteVec(KERNEL, plain), CombVec(plain, plain, jnp.add)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda u, n, c: u + u[:3], "lengths 40 and 3"),
        (lambda u, n, c: u * W[:3], "expects 3.* 40"),
        (lambda u, n, c: u * u, "CombVec"),
        (lambda u, n, c: u / 0, "by zero"),
        (lambda u, n, c: u - FiniteVec(GaussianKernel(2.0), X), "different spaces"),
        (lambda u, n, c: u + FiniteVec(KERNEL, X[:, :1]), "2 columns.* 1"),
        (lambda u, n, c: inner(u, n), "different spaces"),
        (
            lambda u, n, c: inner(n, FiniteVec(KERNEL, FiniteVec(2 * KERNEL, X))),
            "different spaces",
        ),
        (lambda u, n, c: inner(c, CombVec(u, u, jnp.multiply)), "different spaces"),
        (lambda u, n, c: CombVec(u, u[:3], jnp.add), "lengths 40 and 3"),
        (lambda u, n, c: c(X), "4 columns, but got 2"),
        (lambda u, n, c: FiniteVec(GaussianKernel([1, 2]), u), "no columns"),
        (lambda u, n, c: kern.PeriodicKernel(1.0)(u), "cannot take RKHS"),
        (lambda u, n, c: KERNEL(X, u), "must be points"),
        (lambda u, n, c: u.centered().normalized(), "sum to zero"),
        (lambda u, n, c: (u[:7].mean() - u[:39].mean()).get_mean_var(), "sum to zero"),
        (lambda u, n, c: embed_bags(KERNEL, [X, X[:0]]), "Bag 1 .* at least one"),
        (lambda u, n, c: embed_bags(NestedKernel(KERNEL) + KERNEL, BAGS), "part of"),
    ],
)
def test_bad_input_names_its_cause(build, message):
    with pytest.raises((ValueError, TypeError, ZeroDivisionError), match=message):
        build(*vectors())


def test_a_vector_that_is_updated_in_a_loop_stays_small():
    u, goal = FiniteVec(KERNEL, X), FiniteVec(KERNEL, Z).mean()
    moving = sum([u.mean()])
    for _ in range(30):
        moving = moving - 0.1 * (moving - goal)
    assert moving.n_atoms == 45 and len(moving.reduce) == 1
    assert_allclose(
        moving.weights()[0], np.repeat([0.9**30 / 40, (1 - 0.9**30) / 5], [40, 5])
    )


def test_many_single_elements_join_into_bags():
    means = rkhs.concatenate([FiniteVec(KERNEL, bag).mean() for bag in BAGS])
    assert_allclose(inner(means), MEANS)


def test_picks_from_weighted_repeats_are_not_dense():
    def gram(x):
        return inner(
            rkhs.concatenate([2 * FiniteVec(KERNEL, x), FiniteVec(KERNEL, -x)])[:500]
        )

    program = jax.jit(gram).lower(np.zeros((50_000, 2))).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**26
