import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import assert_gradient, gaussian, held_out_loss, softmax_mode
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from jaxrk_plus.kern import FunctionKernel, GaussianKernel, LinearKernel, MaternKernel
from jaxrk_plus.linalg import pivoted_cholesky
from jaxrk_plus.models import Folds, klr
from jaxrk_plus.reduce import BalancedRed
from jaxrk_plus.rkhs import FiniteVec, gram_operator

pytestmark = pytest.mark.usefixtures("x64")
RNG = np.random.default_rng(0)
X, Z = RNG.normal(size=(60, 2)), RNG.normal(size=(9, 2))
Y = np.digitize(X[:, 0] * X[:, 1] + 0.3 * RNG.normal(size=60), [-0.3, 0.3])
SOFT = 0.8 * np.eye(3)[Y] + 0.2 * RNG.dirichlet(np.ones(3), 60)
WEIGHTS, FOLDS = np.arange(60) % 4 * 1.0, np.arange(60) % 5
KERNEL = 10.0 * GaussianKernel(1.0)
with jax.enable_x64():
    FEATURES = FiniteVec(KERNEL, X)
TIED = np.stack([10 * gaussian(X, X) + 16] * 3)


@pytest.mark.parametrize("solver", ["pcg", "cg", "exact"])
def test_fit_equals_logistic_regression_on_a_factor_of_the_gram(solver):
    both = np.vstack([X, Z])
    values, vectors = np.linalg.eigh(10 * gaussian(both, both) + 16)
    factor = vectors * np.sqrt(values.clip(0))
    oracle = LogisticRegression(fit_intercept=False, solver="newton-cg", tol=1e-12)
    oracle.fit(factor[:60], Y, sample_weight=WEIGHTS)
    model = klr.fit(FEATURES, Y, sample_weight=WEIGHTS, solver=solver)
    assert model.converged
    assert_allclose(
        model.predict_proba(Z), oracle.predict_proba(factor[60:]), atol=1e-6
    )


@pytest.mark.parametrize("solver", ["pcg", "exact"])
def test_per_class_kernels_and_soft_labels_equal_dense_newton(solver):
    kernels = [KERNEL, 3.0 * GaussianKernel(0.5), LinearKernel()]
    grams = np.stack([10 * gaussian(X, X), 3 * gaussian(X, X, 0.5), X @ X.T]) + 2
    coef = softmax_mode(grams, SOFT * WEIGHTS[:, None])
    features = [FiniteVec(kernel, X) for kernel in kernels]
    model = klr.fit(
        features, SOFT, sample_weight=WEIGHTS, bias_variance=2, solver=solver
    )
    assert_allclose(model.coef, coef, atol=1e-5)
    for inputs in (X, features):
        assert_allclose(model(inputs), np.einsum("cij,jc->ic", grams, coef), atol=1e-6)


def test_every_form_of_the_gram_gives_one_model():
    wanted = TIED[0] @ softmax_mode(TIED, np.eye(3)[Y])
    for gram in ("stored", "tiled", pivoted_cholesky(gram_operator(FEATURES), 60)):
        assert_allclose(klr.fit(FEATURES, Y, gram=gram).scores, wanted, atol=1e-6)


def test_bags_are_inputs_like_any_other():
    bags = FiniteVec(KERNEL, X, [BalancedRed(3, average=True)])
    average = np.kron(np.eye(20), np.ones(3) / 3)
    grams = average @ TIED @ average.T
    wanted = grams[0] @ softmax_mode(grams, np.eye(3)[Y[:20]])
    assert_allclose(klr.fit(bags, Y[:20])(bags), wanted, atol=1e-6)


@pytest.mark.parametrize(
    ("refit", "solver"), [(False, "pcg"), (False, "exact"), (True, "pcg")]
)
def test_criterion_equals_dense_steps_or_refits(refit, solver):
    got = klr.cv_loss(
        FEATURES, SOFT, FOLDS, sample_weight=WEIGHTS, refit=refit, solver=solver
    )
    assert_allclose(
        got, held_out_loss(TIED, SOFT * WEIGHTS[:, None], FOLDS, refit), 1e-6
    )


def test_random_folds_and_the_norm_penalty():
    key = jax.random.key(3)
    test = np.asarray(Folds.random(key, 60, 5).test)
    assert np.all(test.sum(0) == 1) and np.all(test.sum(1) == 12)
    coef = softmax_mode(TIED, np.eye(3)[Y])
    wanted = held_out_loss(TIED, np.eye(3)[Y], test.argmax(0), refit=False)
    got = klr.cv_loss(FEATURES, Y, 5, key=key, penalize_norm=True)
    assert_allclose(got, wanted + np.sum(coef * (TIED[0] @ coef)) / 120, 1e-6)


@pytest.mark.parametrize("options", [{}, {"refit": True}, {"gram": "tiled"}])
def test_criterion_gradient_matches_finite_differences(options):
    def criterion(inputs):
        kernel, x, logits, weights, variance = inputs
        return klr.cv_loss(
            FiniteVec(kernel, x),
            jax.nn.softmax(logits),
            FOLDS,
            sample_weight=weights,
            bias_variance=variance,
            tol=1e-11,
            **options,
        )

    kernel = 5.0 * MaternKernel([1.0, 2.0], 2.5)
    assert_gradient(criterion, (kernel, X, np.log(SOFT), WEIGHTS + 1, 4.0))


def test_per_class_gradient_matches_finite_differences():
    def criterion(kernels):
        return klr.cv_loss([FiniteVec(k, X) for k in kernels], Y > 0, FOLDS, tol=1e-11)

    assert_gradient(criterion, [KERNEL, 3.0 * GaussianKernel(2.0)])


@pytest.mark.parametrize(
    ("kernel", "x"), [(3.0 * LinearKernel(), X), (KERNEL, np.tile(X[:20], (3, 1)))]
)
def test_point_gradients_are_right_where_the_gram_is_singular(kernel, x):
    assert_gradient(lambda x: klr.cv_loss(FiniteVec(kernel, x), Y, FOLDS, tol=1e-10), x)


def test_jit_vmap_grad_and_second_derivatives_compose():
    def loss(scale):
        model = klr.fit(FiniteVec(10.0 * GaussianKernel(scale), X), Y, tol=1e-11)
        return jnp.sum(model.predict_proba(Z)[:, 0] ** 2)

    scales = 1 + 1e-4 * np.arange(-1.0, 2.0)
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(loss)))(scales)
    assert_allclose(slopes[1], (values[2] - values[0]) / 2e-4, 1e-6)
    assert_allclose(
        jax.jit(jax.hessian(loss))(1.0), (slopes[2] - slopes[0]) / 2e-4, 1e-5
    )


def test_jit_may_close_over_labels_held_in_jax():
    y, folds = jnp.asarray(Y), jnp.asarray(FOLDS)
    got = jax.jit(lambda features: klr.cv_loss(features, y, folds))(FEATURES)
    assert_allclose(got, klr.cv_loss(FEATURES, Y, FOLDS))


def test_folds_may_not_train_on_what_they_hold_out():
    with pytest.raises(ValueError, match="holds out"):
        Folds(np.ones((2, 4), bool), np.eye(2, 4, dtype=bool))


def test_a_warm_start_saves_steps_and_a_wild_one_is_harmless():
    cold = klr.fit(FEATURES, Y)
    assert klr.fit(FEATURES, Y, start=cold.coef).steps <= 2 < cold.steps
    wild = klr.fit(FEATURES, Y, start=1e3 * RNG.normal(size=(60, 3)))
    assert_allclose(wild(Z), cold(Z), atol=1e-6)


@pytest.mark.parametrize("amplitude", [1e-6, 1e6])
@pytest.mark.parametrize("scale", [0.01, 1.0, 100.0])
def test_extreme_kernels_reach_the_optimum(amplitude, scale):
    model = klr.fit(FiniteVec(amplitude * GaussianKernel(scale), X), Y)
    assert model.converged
    assert_allclose(model.coef, np.eye(3)[Y] - model.predict_proba(X), atol=1e-5)


def test_failure_is_reported_and_never_gives_a_plausible_number():
    def capped(kernel):
        model = klr.fit(FiniteVec(kernel, X), Y, max_iter=1)
        return model.objective, model

    slope, model = jax.jit(jax.grad(capped, has_aux=True))(KERNEL)
    assert not model.converged and not model.stalled and model.steps == 1
    assert np.isnan(slope.amplitude)
    assert np.isnan(klr.cv_loss(FEATURES, Y, FOLDS, max_iter=1))

    rounded = klr.fit(FiniteVec(1e8 * GaussianKernel(5.0), X.astype(np.float32)), Y)
    indefinite = FunctionKernel(lambda x, y: 10 * jnp.tanh(x @ y - 1))
    assert not rounded.converged
    assert not klr.fit(FiniteVec(indefinite, X), Y).converged


def test_bad_traced_values_do_not_converge():
    @jax.jit
    def converges(y, weights):
        return klr.fit(FEATURES, y, n_classes=3, sample_weight=weights).converged

    assert converges(Y, WEIGHTS)
    assert not converges(Y - 1, WEIGHTS) and not converges(Y, WEIGHTS - 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": Y[:-1]}, r"\(60,\).*\(59,\)"),
        ({"y": 2 * (Y > 0) - 1}, "class numbers"),
        ({"y": 2 * SOFT}, "sum to one"),
        ({"sample_weight": WEIGHTS - 1}, "sample_weight contains a negative"),
        ({"sample_weight": 0 * WEIGHTS}, "sample_weight is all zero"),
        ({"bias_variance": -1}, "bias_variance"),
        ({"features": X}, "RKHS vector"),
        ({"features": [FEATURES] * 2}, "class"),
        ({"folds": 5}, "key"),
        ({"folds": FOLDS[1:]}, "59 rows"),
        ({"solver": "lu"}, "solver"),
        ({"tolerance": 1}, "tolerance"),
    ],
)
def test_bad_input_names_its_cause(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        klr.cv_loss(**{"features": FEATURES, "y": Y, "folds": FOLDS} | options)


def test_an_exact_fit_too_large_is_refused_with_its_size():
    features = FiniteVec(KERNEL, np.zeros((200_000, 1)))
    with pytest.raises(MemoryError, match=r"GiB.*pcg"):
        klr.fit(features, np.arange(200_000) % 2, solver="exact")


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_seegers_demo_at_its_starting_values(data_set, dtype):
    x, y, x_test, y_test = data_set("satimage1000")
    features = FiniteVec(10.0 * GaussianKernel(np.sqrt(36 / 0.017)), x.astype(dtype))
    model = klr.fit(features, y)
    probabilities = np.asarray(model.predict_proba(x_test.astype(dtype)))
    assert_allclose(model.objective, 221.3051, atol=2e-4)
    assert np.sum(probabilities.argmax(1) != y_test) == 234
    assert_allclose(log_loss(y_test, probabilities), 0.29958, atol=1e-5)
    assert_allclose(klr.cv_loss(features, y, np.arange(1000) % 5), 0.29989, atol=1e-5)
