import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import assert_gradient, assert_transforms, gaussian
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import mean_absolute_error

from jaxrk_plus.kern import GaussianKernel
from jaxrk_plus.models import Folds, nystrom
from jaxrk_plus.models.nystrom import Plateau, equations
from jaxrk_plus.rkhs import FiniteVec

RNG = np.random.default_rng(0)
X, Z = RNG.normal(size=(2, 100, 2))
Y = np.sin(2 * X) + [0, 3] + 0.1 * RNG.normal(size=X.shape)
W, KERNEL, KEY = RNG.uniform(0.5, 2, 100), GaussianKernel(1.0), jax.random.key(0)
GRID = {"sizes": [1, 5, 12, 20], "ridges": [1e-1, 1e-4, 1e-8], "shuffle": False}


def direct(x, y, centers, ridge, weights=None, intercept=False):
    """Least squares on orthonormal features by the SVD, with no normal equations."""
    values, vectors = np.linalg.eigh(gaussian(centers, centers))
    whitener = vectors[:, values > 1e-13] / np.sqrt(values[values > 1e-13])
    root = np.sqrt(
        np.ones(len(x)) / len(x) if weights is None else weights / weights.sum()
    )

    def design(points):
        return np.column_stack(
            [gaussian(points, centers) @ whitener, np.full(len(points), intercept)]
        )

    penalty = np.sqrt(ridge) * np.eye(whitener.shape[1], whitener.shape[1] + 1)
    stacked = np.vstack([root[:, None] * design(x), penalty])
    coef = np.linalg.lstsq(
        stacked, np.vstack([root[:, None] * y, 0 * penalty[:, : y.shape[1]]])
    )[0]
    return lambda points: design(points) @ coef


def rmse(y, predicted, weights):
    return np.sqrt(np.average(((y - predicted) ** 2).sum(1), weights=weights))


@pytest.mark.parametrize("intercept", [False, True])
def test_every_point_of_the_path_equals_a_direct_solve(x64, intercept):
    options = GRID | {"sample_weight": W, "intercept": intercept}
    found = nystrom.path(FiniteVec(KERNEL, X), Y, training_error=True, **options)
    for (i, j), error in np.ndenumerate(found.validation):
        model = direct(
            X[:80], Y[:80], X[: found.sizes[j]], found.ridges[i], W[:80], intercept
        )
        assert_allclose(error, rmse(Y[80:], model(X[80:]), W[80:]), rtol=1e-4)
        assert_allclose(
            found.training[i, j], rmse(Y[:80], model(X[:80]), W[:80]), rtol=1e-4
        )
    assert found.error == found.validation.min()
    best = X[: found.size], found.ridge
    assert_allclose(found.model(Z), direct(X, Y, *best, W, intercept)(Z), atol=1e-4)
    kept = nystrom.path(FiniteVec(KERNEL, X), Y, refit=False, **options)
    assert_allclose(kept.model(X[80:]), found.held_out[80:], atol=1e-8)
    assert np.isnan(found.held_out[:80]).all()
    assert (
        0
        < found.seconds["kernel"]
        < sum(found.seconds.values()) / 2
        <= found.seconds["total"]
    )


def test_folds_average_and_ties_go_to_the_earliest(x64):
    features, folds = FiniteVec(KERNEL, X), Folds.from_labels(np.arange(100) % 2)
    both = nystrom.path(features, Y, held_out=folds, centers=Z, **GRID)
    each = [
        nystrom.path(features, Y, held_out=m, centers=Z, **GRID).validation
        for m in folds.test
    ]
    assert_allclose(both.validation, np.mean(each, 0))
    assert nystrom.path(features, Y, error=lambda *a, **k: 1.0, **GRID).best == (0, 0)


@pytest.mark.parametrize(("dtype", "error"), [("d", 1e-6), ("f", 1e-3)])
def test_all_rows_as_centres_is_kernel_ridge_even_if_they_repeat(x64, dtype, error):
    for x in (X, np.repeat(X[:10], 10, 0)):
        features = FiniteVec(KERNEL, x.astype(dtype))
        model = nystrom.fit(features, Y[:, 0], centers=features, ridge=1e-3)
        wanted = KernelRidge(0.1, kernel="rbf", gamma=0.5).fit(x, Y[:, 0]).predict(Z)
        assert_allclose(model(Z), wanted, atol=error)


@pytest.mark.parametrize("route", ["whitened", "large", "cg"])
def test_a_tiny_penalty_on_repeated_centres_gives_the_right_predictions(
    x64, rng, monkeypatch, route
):
    monkeypatch.setattr(equations, "_CHEAP", 0 if route == "large" else 2**40)
    x = rng.normal(size=(2500 + len(route), 2))
    y, centers = np.sin(2 * x) + 0.1 * rng.normal(size=x.shape), np.tile(x[:80], (5, 1))
    solver = "cg" if route == "cg" else "direct"
    model = nystrom.fit(
        FiniteVec(KERNEL, x), y, centers=centers, ridge=1e-10, solver=solver, tol=1e-4
    )
    assert model.converged and (model.steps > 1) == (route == "cg")
    assert_allclose(model(x), direct(x, y, x[:80], 1e-10)(x), atol=1e-3)


def test_an_unfinished_solve_says_so(x64):
    options = {"centers": Z[:9], "ridge": 1e-6, "solver": "cg", "max_iter": 1}
    assert not nystrom.fit(FiniteVec(KERNEL, X), Y, **options).converged
    assert np.isnan(nystrom.holdout_loss(FiniteVec(KERNEL, X), Y, W > 1, **options))


def test_breastcancer_matches_the_original(x64, data_set):
    x, y, x_test, y_test = data_set("breastcancer")
    low, extent = np.vstack([x, x_test]).min(0), np.ptp(np.vstack([x, x_test]), axis=0)
    features = FiniteVec(GaussianKernel(0.9), (x - low) / extent)
    scores = nystrom.fit(features, y, centers=features[:100], ridge=1e-4)(
        (x_test - low) / extent
    )
    assert_allclose(np.sqrt(np.mean((scores - y_test) ** 2)), 0.19774, atol=1e-5)
    assert np.sum((scores > 0.5) != y_test) == 4


def test_added_rows_give_the_model_of_all_rows(x64):
    features, options = FiniteVec(KERNEL, X), {"ridge": 1e-3, "intercept": True}
    model = nystrom.fit(
        features[:50], Y[:50], centers=Z[:9], sample_weight=W[:50], **options
    )
    model = model.add(features[50:], Y[50:], sample_weight=W[50:])
    assert_allclose(model(Z), direct(X, Y, Z[:9], 1e-3, W, True)(Z), atol=1e-9)


def test_repeated_eigenvalues_have_gradients(x64):
    def prediction(variance):
        features = FiniteVec(variance * KERNEL, [[0], [100], [200]])
        return nystrom.fit(features, np.ones(3), centers=features, ridge=1 / 3)([[0]])[
            0
        ]

    assert_allclose(jax.value_and_grad(prediction)(1.0), (0.5, 0.25))


@pytest.mark.parametrize("solver", ["direct", "cg"])
@pytest.mark.slow
def test_the_holdout_loss_is_differentiable_in_everything(x64, solver):
    held = np.arange(100) % 4 == 0

    def loss(inputs):
        kernel, x, y, centers, ridge, weights = inputs
        options = {
            "sample_weight": weights,
            "intercept": True,
            "solver": solver,
            "tol": 1e-10,
        }
        return nystrom.holdout_loss(
            FiniteVec(kernel, x), y, held, centers=centers, ridge=ridge, **options
        )

    point = KERNEL, X, Y, Z[:8], 0.01, W
    assert_gradient(loss, point)
    if solver == "direct":
        model = direct(X[~held], Y[~held], Z[:8], 0.01, W[~held], True)
        assert_allclose(loss(point), rmse(Y[held], model(X[held]), W[held]) ** 2)
        assert_transforms(loss, point)


def test_rows_stream_in_memory_that_does_not_grow_with_them():
    def total(scale, x):
        features = FiniteVec(GaussianKernel(scale), x)
        return nystrom.fit(
            features, x[:, 0], centers=features[:1000], ridge=1e-3
        ).coef.sum()

    program = jax.jit(jax.grad(total)).lower(1.0, jnp.zeros((1_000_000, 2))).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**28  # K itself is 2**32.


@pytest.mark.parametrize(
    ("kind", "stops"),
    [("simple", True), ("averaged", True), ("median", False), ("linear", False)],
)
def test_stopping_rules_weigh_a_last_spike_as_they_should(kind, stops):
    falling = np.linspace(2, 1, 30)
    rule = Plateau(kind, window=30)
    assert rule(np.append(falling[:-1], 5)) == stops
    assert not rule(falling) and not rule(np.ones(29))
    assert rule(np.ones(30)) and rule(np.zeros(30)) and Plateau(kind, 30, 0.6)(falling)


def test_centres_beyond_a_stop_are_never_computed(x64):
    seen = []

    class Watched(GaussianKernel):
        def pairwise(self, x, y):
            jax.debug.callback(lambda top: seen.append(float(top)), x.max())
            return super().pairwise(x, y)

    options = {"sizes": 4 * np.arange(1, 21), "ridges": [1e-3], "shuffle": False}
    centers = np.vstack([Z[:16], Z[16:80] + 100])
    found = nystrom.path(
        FiniteVec(Watched(1.0), X),
        Y,
        centers=centers,
        stopping=lambda e: len(e) == 3,
        **options,
    )
    jax.effects_barrier()
    assert np.isfinite(found.validation[0]).tolist() == [True] * 3 + [False] * 17
    assert max(seen) < 50
    assert_allclose(
        found.validation[0, 2],
        rmse(Y[80:], direct(X[:80], Y[:80], Z[:12], 1e-3)(X[80:]), None),
    )


def test_errors_and_codings(x64):
    features, labels = FiniteVec(KERNEL, X), 1.0 * (X.prod(1) > 0)
    scores = direct(X[:80], np.c_[labels, 2 * labels - 1][:80], X[:5], 1e-4)(X[80:])
    for y, options, wanted in [
        (
            labels,
            {"error": "misclassification"},
            np.mean((scores[:, 0] > 0.5) != labels[80:]),
        ),
        (
            2 * labels - 1,
            {"coding": "sign"},
            2 * np.mean((scores[:, 1] > 0) != labels[80:]) ** 0.5,
        ),
        (
            labels,
            {"coding": np.tanh, "error": mean_absolute_error},
            np.abs(np.tanh(scores[:, 0]) - labels[80:]).mean(),
        ),
        (
            np.c_[1 - labels, labels],
            {"error": "misclassification"},
            np.mean((scores[:, 1] > 0) != labels[80:]),
        ),
    ]:
        assert_allclose(
            nystrom.path(features, y, **GRID, **options).validation[1, 1], wanted
        )


@pytest.mark.parametrize("method", ["uniform", "pivoted", "leverage", "kmeans"])
def test_centres_ignore_rows_of_no_weight_and_better_methods_explain_more(
    x64, rng, method
):
    x = np.vstack([rng.standard_t(4, (600, 2)), np.full((200, 2), 500)])
    features, weights = FiniteVec(KERNEL, x), np.arange(800) < 600

    def unexplained(method, seed):
        chosen = nystrom.choose_centers(
            jax.random.key(seed), features, 40, method, sample_weight=weights
        )
        centers = np.asarray(chosen.insp_pts)
        assert len(np.unique(centers, axis=0)) == 40 and centers.max() < 400
        cross = gaussian(centers, x[:600])
        return 1 - np.mean(
            np.sum(cross * np.linalg.solve(gaussian(centers, centers), cross), 0)
        )

    chosen, uniform = (
        np.mean([unexplained(m, seed) for seed in range(8)])
        for m in (method, "uniform")
    )
    assert chosen <= (1 if method == "uniform" else 0.85) * uniform < 0.2


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda f: nystrom.fit(f, Y, centers=10, ridge=1), "needs a key"),
        (
            lambda f: nystrom.fit(f, Y, centers=101, ridge=1, key=KEY),
            "101 centres from 100",
        ),
        (lambda f: nystrom.fit(f, Y, centers=f, ridge=-1), "ridge must be"),
        (
            lambda f: nystrom.fit(f, Y, centers=FiniteVec(2 * KERNEL, Z), ridge=1),
            "different spaces",
        ),
        (lambda f: nystrom.path(f, Y, sizes=[5, 3], key=KEY), "ascending"),
        (lambda f: nystrom.path(f, Y, sizes=90, key=KEY), "only 80 rows"),
        (lambda f: nystrom.path(f, Y, sizes=5), "needs a key"),
        (
            lambda f: nystrom.path(f, Y, held_out=0.0, **GRID),
            "both to fit and to measure",
        ),
        (lambda f: nystrom.path(f, Y, coding="sign", **GRID), "-1 and 1 alone"),
        (lambda f: nystrom.path(f, Y, stopping="soon", **GRID), "stopping rule is"),
    ],
)
def test_bad_input_names_its_cause(run, message):
    with pytest.raises(ValueError, match=message):
        run(FiniteVec(KERNEL, X))
