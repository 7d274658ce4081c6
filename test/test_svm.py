"""The SVM dual against libsvm, a general solver and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import assert_gradient, assert_transforms, gaussian
from scipy.optimize import minimize
from sklearn.svm import SVC

from jaxrk_plus.kern import GaussianKernel, LinearKernel
from jaxrk_plus.linalg import LowRankGram
from jaxrk_plus.models import svm
from jaxrk_plus.rkhs import FiniteVec

pytestmark = pytest.mark.usefixtures("x64")

X, X_NEW = np.random.default_rng(0).normal(size=(200, 2)).reshape(2, 100, 2)
Y = np.where(X.prod(1) > 0, 1, -1)
FOUR = (X[:, 0] + np.sin(9 * X[:, 1]) / 2 > 0.4) + 2 * (X[:, 1] > 0)
WEIGHTS = np.linspace(0.2, 3, 100)
UNIT = GaussianKernel(1.0)


def fit(y=Y, kernel=UNIT, x=X, **options):
    return svm.fit(FiniteVec(kernel, x), y, **options)


def libsvm(y, C, weights=None, x=X, **options):
    return SVC(C=C, gamma=0.5, tol=1e-9, **options).fit(x, y, weights)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"working_set": 2},
        {"working_set": 6, "gram": "tiled"},
        {"working_set": 32},
        {"solver": "qp"},
    ],
)
def test_every_solver_finds_libsvms_solution(options):
    model, peer = fit(C=5, sample_weight=WEIGHTS, **options), libsvm(Y, 5, WEIGHTS)
    coef = np.asarray(model.coef[:, 0])
    assert model.converged and model.gap <= 1e-7 and abs(coef.sum()) < 1e-10
    assert_array_equal(np.flatnonzero(coef), np.sort(peer.support_))
    assert_allclose(model(X_NEW), peer.decision_function(X_NEW), atol=1e-4)
    assert_allclose(model.margins[:, 0], Y * model(X), atol=1e-9)
    assert_allclose(model.objective, coef @ gaussian(X, X) @ coef / 2 - Y @ coef, 1e-10)


@pytest.mark.parametrize("solver", ["decomposition", "qp"])
def test_the_hard_margin_is_that_of_a_general_solver(solver):
    x, y = X[:25], Y[:25]
    q = np.outer(y, y) * gaussian(x, x)
    found = minimize(
        lambda a: (a @ q @ a / 2 - a.sum(), q @ a - 1),
        np.zeros(25),
        jac=True,
        bounds=[(0, None)] * 25,
        constraints={"type": "eq", "fun": lambda a: y @ a},
        options={"ftol": 1e-12, "maxiter": 1000},
    )
    model = fit(y, x=x, C=np.inf, solver=solver)
    assert_allclose(model.objective, found.fun, 1e-7)
    assert model.margins.min() > 1 - 1e-6


def test_the_interior_point_leaves_little_for_smo_where_that_is_slow():
    direct, plain = (
        fit(kernel=GaussianKernel(22.0), C=1e5, solver=s)
        for s in ("qp", "decomposition")
    )
    assert direct.converged and direct.steps < plain.steps / 3
    assert_allclose(direct.objective, plain.objective, 1e-9)


def test_shrinking_and_tiles_give_libsvms_solution_in_float32(rng):
    x = rng.normal(size=(3000, 3))
    y = x.prod(1) + rng.normal(size=3000) / 4 > 0
    with jax.enable_x64(False):
        model = fit(y, x=x, C=10)
        scores, kept = model(x[:50]), model.compact()
        assert_allclose(kept(x[:50]), scores, atol=1e-3)
    peer = libsvm(y, 10, x=x)
    assert model.converged and len(kept.coef) < len(peer.support_) + 80
    assert_allclose(scores, peer.decision_function(x[:50]), atol=1e-2)


@pytest.mark.parametrize("options", [{}, {"gram": "stored", "working_set": 8}])
def test_one_against_one_is_libsvms(options):
    model, peer = fit(FOUR, C=3, **options), libsvm(FOUR, 3)
    for each in (model, model.compact()):
        assert_allclose(
            each.class_scores(X_NEW), peer.decision_function(X_NEW), atol=1e-4
        )
    peer.set_params(decision_function_shape="ovo")
    assert_allclose(model(X_NEW), peer.decision_function(X_NEW), atol=1e-4)


def test_one_against_all_is_a_machine_for_each_class():
    wanted = [libsvm(c == FOUR, 3).decision_function(X_NEW) for c in range(4)]
    assert_allclose(fit(FOUR, C=3, multiclass="ovr")(X_NEW).T, wanted, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("C", "objective", "count", "errors"),
    [
        (1, -264.619, 422, [13, 5]),
        (10, -747.689, 121, [7, 4]),
        (100, -2245.87, 50, [2, 5]),
        (np.inf, -5064.4, 37, [0, 9]),
    ],
)
def test_the_digits_give_their_known_figures(data_set, C, objective, count, errors):
    x, y, x_test, y_test = data_set("usps128")
    halves = [
        (
            a[b != 2] / np.linalg.norm(a[b != 2].astype(float), axis=1)[:, None],
            np.where(b[b != 2] == 1, 1, -1),
        )
        for a, b in ((x, y), (x_test, y_test))
    ]
    model = fit(halves[0][1], GaussianKernel(5.0), halves[0][0], C=C)
    assert_allclose(model.objective, objective, 2e-5)
    assert np.count_nonzero(model.coef) == count
    assert [np.sum(model(a) * b < 0) for a, b in halves] == errors


@pytest.mark.parametrize(
    ("y", "options"),
    [
        (Y, {}),
        pytest.param(Y, {"gram": "tiled", "working_set": 16}, marks=pytest.mark.slow),
        (FOUR, {}),
        pytest.param(FOUR, {"multiclass": "ovr"}, marks=pytest.mark.slow),
    ],
)
def test_gradients_match_finite_differences(y, options):
    def outputs(p):
        model = fit(
            y,
            p["kernel"],
            p["x"],
            C=p["C"],
            sample_weight=p["weights"],
            tol=1e-12,
            **options,
        )
        return (
            jnp.sin(model(X_NEW)).sum()
            + model.objective.sum()
            + jnp.cos(model.margins).sum()
        )

    point = {
        "kernel": 2.0 * GaussianKernel([1, 1.5]),
        "x": X,
        "C": 1.5,
        "weights": WEIGHTS,
    }
    assert_gradient(outputs, point, 1e-4, 1e-6)


@pytest.mark.slow
def test_gradients_hold_with_many_free_rows_repeated_rows_and_a_hard_margin(rng):
    x = rng.normal(size=(400, 8))[np.r_[:400, :20]]

    def score(point):
        model = fit(
            x[:, 0] * x[:, 1] > 0,
            point[0],
            x,
            C=np.inf,
            sample_weight=point[1],
            tol=1e-12,
        )
        return model(x[:5] + 0.3).sum()

    assert np.count_nonzero(fit(x[:, 0] * x[:, 1] > 0, x=x, C=np.inf).coef) > 256
    assert_gradient(score, (UNIT, np.ones(420)), 1e-4, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("multiclass", ["ovo", "ovr"])
def test_the_held_out_loss_is_that_of_refits_and_survives_transforms(multiclass):
    folds, total = np.arange(100) % 3, 0
    for k in range(3):
        model = fit(FOUR[folds != k], x=X[folds != k], C=2, multiclass=multiclass)
        for scores, label in zip(
            np.array(model(X[folds == k])), FOUR[folds == k], strict=True
        ):
            margins = (
                scores[label] - scores if multiclass == "ovr" else np.zeros((4, 4))
            )
            if multiclass == "ovo":
                margins[np.triu_indices(4, 1)] = scores
                margins = (margins - margins.T)[label]
            total += np.log(np.exp(-3 * margins).sum())

    def loss(p):
        features = FiniteVec(GaussianKernel(p[0]), X)
        return svm.cv_loss(
            features, FOUR, folds, C=p[1], slope=p[2], multiclass=multiclass, tol=1e-12
        )

    assert_allclose(loss((1.0, 2.0, 3.0)), total / 100, 1e-6)
    assert_gradient(loss, (1.0, 2.0, 3.0), 1e-4, 1e-6)
    assert_transforms(loss, (1.0, 2.0, 3.0))


def test_two_points_have_their_closed_form():
    def score(scale):
        return fit([0, 1], GaussianKernel(scale), [[-1.0], [1.0]], C=10)([[0.5]])[0]

    assert_allclose(jax.value_and_grad(score)(1.0), [0.645157, -0.185730], atol=1e-6)
    assert_gradient(jax.grad(score), 1.0)


def test_no_free_support_vector_and_no_curvature():
    def linear(C):
        return fit([0, 1], LinearKernel(), [[1.0], [3.0]], C=C)

    assert_allclose([*linear(0.1).coef[:, 0], *linear(0.1).bias], [-0.1, 0.1, -0.4])
    assert_allclose(jax.grad(lambda C: linear(C).bias[0])(0.1), -4)
    same = fit([0, 1], x=[[1.0], [1.0]], C=0.7)
    assert_allclose([*same.coef[:, 0], *same([[1.0]])], [-0.7, 0.7, 0], atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("working_set", [None, 16])
def test_what_cannot_converge_ends_and_says_so(working_set):
    inseparable = fit(
        kernel=LinearKernel(),
        C=np.inf,
        tol=1e-3,
        max_iter=10**5,
        working_set=working_set,
    )
    capped = jax.jit(lambda x: fit(x=x, max_iter=1, working_set=working_set))(X)
    with jax.enable_x64(False):
        rounded = fit(kernel=GaussianKernel(500**0.5), C=1e5, working_set=working_set)
    assert not (inseparable.converged or capped.converged or rounded.converged)
    assert capped.steps == 1 and rounded.noise > 1e-3


def test_a_failed_fit_has_no_gradient_and_no_loss():
    assert np.isnan(jax.grad(lambda C: fit(C=C, max_iter=3)(X_NEW).sum())(1.0))
    assert np.isnan(svm.cv_loss(FiniteVec(UNIT, X), Y, np.arange(100) % 2, max_iter=3))


@pytest.mark.slow
def test_traced_labels_a_warm_start_and_any_gram_operator_change_nothing():
    wanted = fit(FOUR, LinearKernel(), C=2)

    @jax.jit
    def scores(y, largest=40):
        gram, start = LowRankGram(X, np.zeros(100)), fit(FOUR, C=50).coef
        return fit(
            y,
            LinearKernel(),
            C=2,
            n_classes=4,
            largest_class=largest,
            gram=gram,
            start=start,
        )(X_NEW)

    assert_allclose(scores(FOUR), wanted(X_NEW), atol=1e-5)
    assert np.isnan(scores(FOUR + 1)).all() and np.isnan(scores(FOUR // 3)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"C": -1}, "C must be"),
        ({"C": 0}, "C must be"),
        ({"C": np.nan}, "C must be"),
        ({"y": Y / 2}, "y must hold"),
        ({"working_set": 3}, "working_set must be even"),
        ({"multiclass": "all"}, "multiclass must be"),
        ({"start": np.zeros(100)}, "start must have"),
    ],
)
def test_bad_arguments_name_their_cause(options, message):
    with pytest.raises(ValueError, match=message):
        fit(**options)


@pytest.mark.slow
def test_three_digits_give_their_known_errors(data_set):
    x, y, x_test, y_test = data_set("usps128")
    x, x_test = (
        a / np.linalg.norm(a.astype(float), axis=1)[:, None] for a in (x, x_test)
    )
    errors = []
    for bound in (1, 100):
        model = fit(
            np.searchsorted([1, 2, 8], y),
            GaussianKernel(5.0),
            x,
            C=bound,
            multiclass="ovr",
        )
        errors.append(np.sum(np.array([1, 2, 8])[model(x_test).argmax(1)] != y_test))
    assert errors == [28, 20]
