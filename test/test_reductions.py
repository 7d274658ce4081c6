import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import assert_gradient, gaussian

from jaxrk_plus import reduce as red
from jaxrk_plus.kern import GaussianKernel, LaplaceKernel
from jaxrk_plus.linalg import Dense, product_diagonal
from jaxrk_plus.rkhs import FiniteVec, inner

pytestmark = pytest.mark.usefixtures("x64")
N = 120
RNG = np.random.default_rng(0)
X, Z = RNG.normal(size=(N, 2)), RNG.normal(size=(7, 2))
W, M = RNG.normal(size=N), RNG.normal(size=(4, N))
PAIRS, TRIPLES = RNG.integers(0, N, (30, 2)), RNG.integers(0, N, (10, 3))
PICKS = RNG.integers(0, 40, 50)
EYE, KERNEL = np.eye(N), GaussianKernel(1.0)
BLOCKS = np.kron(np.eye(40), np.ones(3))
RAGGED = np.vstack([EYE[PAIRS].mean(1), np.zeros((2, N)), EYE[TRIPLES].mean(1)])
SPARSE = red.SparseReduce([PAIRS, np.zeros((2, 0), int), TRIPLES])

CHAINS = {
    "none": ([red.NoReduce()], EYE),
    "diagonal": ([red.Scale(2), red.Prefactors(W)], 2 * np.diag(W)),
    "linear": ([red.LinearReduce(M)], M),
    "weighted sum": ([red.Prefactors(W), red.Sum()], W[None]),
    "mean": ([red.Mean()], np.full((1, N), 1 / N)),
    "center": ([red.Center()], EYE - 1 / N),
    "take": ([red.Prefactors(W), red.Take(PICKS)], np.diag(W)[PICKS]),
    "few blocks": ([red.BalancedRed(60, True)], np.kron(np.eye(2), np.ones(60) / 60)),
    "weighted blocks": ([red.Prefactors(W), red.BalancedRed(3)], BLOCKS * W),
    "picked blocks": ([red.BalancedRed(3), red.Take(PICKS)], BLOCKS[PICKS]),
    "ragged": ([red.Prefactors(W), SPARSE], RAGGED * W),
    "centred picks": ([red.Center(), red.Take(PICKS)], (EYE - 1 / N)[PICKS]),
    "few of many blocks": (
        [red.BalancedRed(3), red.Take(PICKS[:35])],
        BLOCKS[PICKS[:35]],
    ),
    "repeated mean": ([red.Mean(), red.Repeat(N)], np.full((N, N), 1 / N)),
    "repeat": (
        [red.Repeat(2), red.BalancedRed(5)],
        np.kron(np.eye(48), np.ones(5)) @ np.kron(EYE, np.ones((2, 1))),
    ),
    "tile": ([red.TileView(2 * N)], np.vstack([EYE, EYE])),
    "k-mers": (
        [red.Kmer(3, 60, True)],
        np.kron(np.eye(2), sum(np.eye(58, 60, k) for k in range(3)) / 3),
    ),
    "decentred": ([red.DecenterOutFeat(M)], M + np.outer(1 - M.sum(1), np.ones(N)) / N),
    "sizes": (
        [red.SparseReduce.from_sizes([100, 0, 20], False)],
        np.arange(3)[:, None] == np.repeat([0, 2], [100, 20]),
    ),
    "centred ragged": ([SPARSE, red.Center()], RAGGED - RAGGED.mean(0)),
}


@pytest.mark.parametrize("name", CHAINS)
def test_reduced_vectors_equal_dense_matrices(name):
    chain, a = CHAINS[name]
    rows, columns, matrix = X, X.T, EYE
    for step in chain:
        rows, columns = step(rows), step(columns, axis=1)
        matrix = step.linmap(len(matrix)) @ matrix
    assert_allclose(rows, a @ X, atol=1e-12)
    assert_allclose(columns, (a @ X).T, atol=1e-12)
    assert_allclose(matrix, a, atol=1e-12)

    vector, gram = FiniteVec(KERNEL, X, chain), a @ gaussian(X, X) @ a.T
    assert len(vector) == len(a)
    assert_allclose(inner(vector), gram, atol=1e-10)
    assert_allclose(vector.diag_inner(), np.diag(gram), atol=1e-10)
    assert_allclose(vector(Z), a @ gaussian(X, Z), atol=1e-10)


def test_methods_append_the_reductions_they_name():
    vector, gram = FiniteVec(KERNEL, X), gaussian(X, X)
    assert_allclose(inner(vector.sum(), vector.mean()), [[gram.sum() / N]])
    assert_allclose(inner(vector[3], vector[-4::2]), gram[3:4, -4::2])
    assert_allclose(
        inner(vector[W > 1], vector.centered()), gram[W > 1] @ (EYE - 1 / N), atol=1e-12
    )


def test_gradients_reach_kernel_points_and_weights():
    def total(inputs):
        kernel, x, weights = inputs
        bags = FiniteVec(kernel, x, [red.Prefactors(weights), SPARSE])
        return jnp.sum(jnp.sin(inner(bags))) + bags.diag_inner().sum() + bags(Z).sum()

    assert_gradient(total, (KERNEL, X, W))


def test_vectors_pass_through_jit_and_vmap():
    def norm(scale):
        mean = FiniteVec(GaussianKernel(scale), X).mean()
        return jax.jit(inner)(mean, mean)[0, 0]

    wanted = [gaussian(X, X, scale).mean() for scale in (0.05, 2.0)]
    assert_allclose(jax.vmap(norm)(jnp.array([0.05, 2.0])), wanted)


def test_many_bags_never_form_the_gram_of_their_points():
    def bags(x):
        return inner(FiniteVec(KERNEL, x, [red.BalancedRed(100)]))

    program = jax.jit(bags).lower(np.zeros((50_000, 2))).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**30 / 2


@pytest.mark.parametrize("tile", [None, 16])
def test_a_diagonal_needs_only_the_tiles_that_its_runs_reach(rng, tile):
    sizes = rng.permutation([1] * 30 + [2, 3, 15, 70])
    bags, owner = red.SparseReduce.from_sizes(sizes), np.repeat(np.arange(34), sizes)
    a = (np.arange(34)[:, None] == owner) / sizes[:, None]
    for side, dense in [(bags.runs(N)[1], a), (Dense(jnp.asarray(M.T)), M)]:
        diagonal = product_diagonal(KERNEL.pairwise, jnp.asarray(X), side, tile=tile)
        assert_allclose(diagonal, np.diag(dense @ gaussian(X, X) @ dense.T))


def test_one_huge_bag_does_not_make_the_small_ones_cost_more():
    tiles = []

    class Counted(GaussianKernel):
        def pairwise(self, x, y):
            jax.debug.callback(lambda: tiles.append(len(x) * len(y)))
            return super().pairwise(x, y)

    sizes = np.array([2] * 20_000 + [4000])
    bags = FiniteVec(
        Counted(1.0), np.zeros((44_000, 1)), [red.SparseReduce.from_sizes(sizes)]
    )
    assert_allclose(bags.diag_inner(), 1)
    jax.effects_barrier()
    assert 0 < sum(tiles) < 0.2 * 44_000 * 4000  # What padding to the longest costs.


def test_different_spaces_raise():
    vector = FiniteVec(KERNEL, X)
    for other in (GaussianKernel(2.0), LaplaceKernel(1.0), 2 * KERNEL):
        with pytest.raises(ValueError, match="different spaces"):
            inner(vector, FiniteVec(other, Z))
    with pytest.raises(Exception, match="different spaces"):
        jax.jit(inner)(vector, FiniteVec(GaussianKernel(2.0), Z)).block_until_ready()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: FiniteVec(KERNEL, X, [red.Prefactors(W[:5])]), "expects 5.* 120"),
        (lambda: FiniteVec(KERNEL, X, [red.BalancedRed(7)]), "120 elements.* 7"),
        (lambda: FiniteVec(KERNEL, Z, [SPARSE]), "outside the 7"),
        (lambda: FiniteVec(KERNEL, Z, [red.TileView(10)]), "7 elements into 10"),
        (lambda: FiniteVec(KERNEL, Z, [red.Kmer(2, 5)]), "7 elements.* of 5"),
        (lambda: red.Kmer(6, 5), "seq_length must be an integer ≥ 6"),
        (lambda: FiniteVec(KERNEL, Z)[7], "out of bounds"),
        (lambda: FiniteVec(KERNEL, X, red.Sum()), "list of reductions"),
        (lambda: FiniteVec(np.dot, X), "FunctionKernel"),
        (lambda: FiniteVec(KERNEL, X)(np.ones((4, 1))), "2 columns.* 1"),
        (lambda: inner(FiniteVec(KERNEL, X), Z), "two vectors"),
    ],
)
def test_bad_input_names_its_cause(build, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        build()


def test_a_vector_does_not_alias_the_callers_arrays():
    x, weights = X.copy(), W.copy()
    vector = FiniteVec(KERNEL, x, [red.Prefactors(weights)])
    x[:], weights[:] = 0, 0
    assert_allclose(vector(Z), W[:, None] * gaussian(X, Z), atol=1e-12)
