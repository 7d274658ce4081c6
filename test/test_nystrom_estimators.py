"""NystromRegressor and NystromClassifier."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import mean_absolute_error
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxrk_plus import NystromClassifier, NystromRegressor
from jaxrk_plus.kern import GaussianKernel

RNG = np.random.default_rng(0)
X, X_NEW = RNG.normal(size=(2, 100, 2))
Y, TRUTH = np.sin(X[:, 0]) + 0.1 * RNG.normal(size=100), np.sin(X_NEW[:, 0])
FIXED = {"kernel": GaussianKernel(1.0), "ridge": 1e-3, "tune": False}


@pytest.fixture(scope="module")
def clean():
    return NystromRegressor().fit(X, Y)


@pytest.mark.slow
@parametrize_with_checks([NystromRegressor(), NystromClassifier()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_all_rows_as_centres_is_kernel_ridge():
    for x in (X, np.repeat(X[:10], 10, 0)):
        model = NystromRegressor(**FIXED, n_centers=100, fit_intercept=False).fit(x, Y)
        wanted = KernelRidge(0.1, kernel="rbf", gamma=0.5).fit(x, Y).predict(X_NEW)
        assert_allclose(model.predict(X_NEW), wanted, atol=1e-6)
        assert model.path_ is None and model.n_centers_ == len(np.unique(x, axis=0))


def test_the_defaults_tune_and_the_model_can_be_rebuilt(clean):
    assert np.sqrt(np.mean((clean.predict(X_NEW) - TRUTH) ** 2)) < 0.1
    assert 0.08 < clean.path_.error < 0.14  # In the units of y, whose noise is 0.1.
    settings = {"n_centers": clean.n_centers_, "ridge": clean.ridge_, "tune": False}
    again = NystromRegressor(clean.kernel_, **settings).fit(X, Y)
    assert_allclose(again.predict(X_NEW), clean.predict(X_NEW), atol=0.02)


def test_units_and_order_do_not_matter(clean):
    model = NystromRegressor().fit(
        X[::-1] * [1e-9, 1e3] + [0, 1.7e9], 1e6 * (Y[::-1] + 1000)
    )
    predicted = model.predict(X_NEW * [1e-9, 1e3] + [0, 1.7e9]) / 1e6 - 1000
    assert_allclose(predicted, clean.predict(X_NEW), atol=1e-4)
    assert_allclose(NystromRegressor().fit(X, np.full(100, 5)).predict(X_NEW), 5)


@pytest.mark.slow
def test_listed_sizes_and_penalties_are_all_tried_unless_a_rule_stops():
    settings = FIXED | {
        "n_centers": [4, 8, 16, 32],
        "ridge": [1e-1, 1e-3],
        "training_error": True,
    }
    path = NystromRegressor(**settings, error=mean_absolute_error).fit(X, Y).path_
    assert path.validation.shape == (2, 4) and np.all(path.training < path.validation)
    stopped = NystromRegressor(**settings, stopping=lambda errors: len(errors) > 1).fit(
        X, Y
    )
    assert stopped.n_centers_ == 8 and np.isnan(stopped.path_.validation[:, 2:]).all()


def test_partial_fit_equals_one_fit_on_the_same_centres():
    weights, settings = np.arange(100) % 4, FIXED | {"centers": X_NEW[:20]}
    whole = NystromRegressor(**settings).fit(X, Y, weights)
    model = NystromRegressor(**settings).partial_fit(X[:50], Y[:50], weights[:50])
    model = pickle.loads(pickle.dumps(model)).partial_fit(X[50:], Y[50:], weights[50:])
    assert_allclose(model.predict(X_NEW), whole.predict(X_NEW), atol=1e-9)


def test_a_class_may_first_appear_in_a_later_batch():
    labels = np.array(["a", "b", "c"])[(X[:, 0] > 0) + 1 * (X[:, 0] > 0.8)]
    early, model = labels != "c", NystromClassifier(**FIXED, centers=X_NEW[:20])
    model.partial_fit(X[early], labels[early], classes=["a", "b", "c"])
    assert model.partial_fit(X[~early], labels[~early]).score(X, labels) > 0.9
    with pytest.raises(ValueError, match=r"'d'.* classes are"):
        model.partial_fit(X[:1], ["d"])


def test_probabilities_are_calibrated(rng):
    x = rng.normal(size=(7000, 2))
    truth = np.exp(2 * np.c_[x, -x.sum(1)])
    truth /= truth.sum(1, keepdims=True)
    labels = (rng.random((7000, 1)) > truth.cumsum(1)).sum(1)
    model = NystromClassifier(n_centers=128).fit(x[:5000], labels[:5000])
    found = model.predict_proba(x[5000:])
    assert np.sum(truth[5000:] * np.log(truth[5000:] / found), 1).mean() < 0.015
    assert np.array_equal(model.predict(x[5000:]), found.argmax(1))


@pytest.mark.slow
def test_tiny_and_lopsided_problems_are_classified():
    assert NystromClassifier().fit([[-2], [2]], [0, 1]).predict(
        [[-2], [2]]
    ).tolist() == [0, 1]
    x, labels = np.array([[0], [1], [10], [11], [20], [21]]), list("aabbcc")
    model = NystromClassifier(**FIXED).fit(x, labels, [0, 0, 1, 1, 1, 1])
    assert model.predict(x[2:]).tolist() == labels[2:]


@pytest.mark.slow
def test_noise_in_groups_gives_even_odds(rng):
    x = np.repeat(X[:40], 5, 0) + 1e-3 * rng.normal(size=(200, 2))
    labels = np.repeat(rng.permutation(40) % 2, 5)
    model = NystromClassifier().fit(x, labels, groups=np.arange(200) // 5)
    assert np.abs(model.predict_proba(X_NEW) - 0.5).mean() < 0.12


@pytest.mark.slow
def test_bags_are_inputs_too(rng):
    spreads = rng.uniform(0.3, 2, 80)
    bags = [s * rng.normal(size=(rng.integers(8, 16), 2)) for s in spreads]
    assert (
        NystromRegressor().fit(bags[:60], spreads[:60]).score(bags[60:], spreads[60:])
        > 0.6
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_centers": [10, 0]}, "n_centers must be"),
        ({"ridge": -1}, "ridge must be"),
        ({"centers": "random"}, "centers must be"),
        (FIXED | {"centers": X[:5, :1]}, "has 1 features"),
        (FIXED | {"centers": X[:5], "n_centers": 6}, "centers has 5"),
        ({"error": "misclassification"}, "NystromClassifier"),
    ],
)
def test_bad_input_names_its_cause(settings, message):
    with pytest.raises(ValueError, match=message):
        NystromRegressor(**settings).fit(X, Y)
