"""GPRegressor: its settings, its promises, and how it fits into scikit-learn."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.utils.estimator_checks import parametrize_with_checks
from threadpoolctl import threadpool_info

from jaxrk_plus import GPRegressor as Model
from jaxrk_plus import kern

RNG = np.random.default_rng(0)
X, X_NEW = RNG.normal(size=(2, 100, 2))
Y, TRUTH = np.sin(X[:, 0]) + 0.1 * RNG.normal(size=100), np.sin(X_NEW[:, 0])
UNIT = kern.GaussianKernel(1.0)


def rmse(model, x=X_NEW):
    return np.sqrt(np.mean((model.predict(x) - TRUTH) ** 2))


@pytest.fixture(scope="module")
def clean():
    return Model().fit(X, Y)


@pytest.mark.slow
@parametrize_with_checks([Model()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("normalize_y", [True, False])
def test_it_equals_scikit_learn_even_where_rows_repeat(normalize_y):
    x = X[np.arange(100) % 80]
    y = np.column_stack([Y, 50 + 9 * X[:, 1]])
    y[90:] = y[10:20]  # Some of the repeats are exact copies, and some are not.
    wanted = GaussianProcessRegressor(kernels.RBF(1.0), alpha=0.1, optimizer=None)
    wanted.set_params(normalize_y=normalize_y).fit(x, y)
    model = Model(UNIT, noise=0.1, normalize_y=normalize_y, tune=False).fit(x, y)
    assert_allclose(model.log_evidence_, wanted.log_marginal_likelihood_value_)
    for option in ({"return_std": True}, {"return_cov": True}):
        for got, right in zip(
            model.predict(X_NEW[:9], **option),
            wanted.predict(X_NEW[:9], **option),
            strict=True,
        ):
            assert_allclose(got, right, atol=1e-9)
    draws = model.sample_y(X_NEW[:9], 5000, with_noise=True)
    mean, deviation = model.predict(X_NEW[:9], return_std=True, with_noise=True)
    assert np.abs((draws.mean(2) - mean) / deviation).max() < 0.06
    assert_allclose(draws.std(2), deviation, rtol=0.05)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_the_bare_evidence_is_as_high_as_scikit_learns():
    x, y = X[np.arange(100) % 90], Y[np.arange(100) % 90] + 0.1 * (np.arange(100) > 94)
    kernel = 1.0 * kernels.RBF([1, 1]) + kernels.WhiteKernel(0.1)
    wanted = GaussianProcessRegressor(kernel, normalize_y=True).fit(x, y)
    model = Model(ard=True, hyperprior=None).fit(x, y)
    assert abs(model.log_evidence_ - wanted.log_marginal_likelihood_value_) < 0.5
    assert (
        model.kernel_.kernel.length_scale[1] > 5 * model.kernel_.kernel.length_scale[0]
    )


def test_concrete_reaches_the_known_evidence(data_set):
    x, y, x_test, y_test = data_set("concrete")
    threads = threadpool_info()
    model = Model(ard=True, hyperprior=None).fit(x, y)
    assert model.log_evidence_ > -306.77 - 0.5  # Where three other libraries end.
    mean, deviation = model.predict(x_test, return_std=True, with_noise=True)
    assert 0.9 < np.mean(abs(mean - y_test) < 1.96 * deviation) < 0.99
    assert all(pool in threadpool_info() for pool in threads)


@pytest.mark.parametrize("criterion", ["evidence", "loo", "cv"])
def test_each_criterion_finds_the_signal_and_the_noise(criterion):
    model = Model(criterion=criterion).fit(X, Y)
    assert rmse(model) < 0.1 and model.converged_
    assert_allclose(np.sqrt(model.noise_) * Y.std(), 0.1, rtol=0.25)


def test_what_is_given_is_kept_unless_tune_is_true(clean):
    kept = Model(UNIT, noise=0.5).fit(X, Y)
    assert (kept.noise_, kept.kernel_.kernel.length_scale) == (0.5, 1)
    assert Model(UNIT, noise=0.5, tune=True).fit(X, Y).noise_ < 0.05
    again = Model(clean.kernel_, noise=clean.noise_, tune=False).fit(X, Y)
    assert_allclose(again.predict(X_NEW), clean.predict(X_NEW), atol=1e-8)


def test_units_order_and_containers_do_not_matter(clean):
    def odd(x):
        return pd.DataFrame(
            {"a": x[:, 0] * 1e-9, "b": x[:, 1] * 1e3 + 1.7e9, "c": 1000}
        )

    model = Model().fit(odd(X[::-1]), list(1e150 * (Y[::-1] + 1000)))
    mean, deviation = model.predict(odd(X_NEW), return_std=True)
    assert_allclose(
        (mean / 1e150 - 1000, deviation / 1e150), clean.predict(X_NEW, True), atol=1e-5
    )
    assert Model().fit(X, Y[:, None]).predict(X_NEW).shape == (100, 1)
    assert_allclose(Model().fit(X, np.full(100, 5)).predict(X_NEW), 5)
    assert_allclose(
        pickle.loads(pickle.dumps(clean)).predict(X_NEW, True),
        clean.predict(X_NEW, True),
    )


def test_exact_targets_are_interpolated():
    assert rmse(Model().fit(X, np.sin(X[:, 0]))) < 2e-3


@pytest.mark.parametrize("weight", [1e-4, 3, 1e4])
def test_copies_and_the_scale_of_weights_do_not_hide_the_noise(clean, weight):
    model = Model().fit(X, Y, sample_weight=np.full(100, weight))
    assert_allclose(model.predict(X_NEW), clean.predict(X_NEW), atol=0.01)


def test_groups_keep_near_copies_from_passing_for_signal(rng):
    x, y = np.repeat(X[:40], 5, 0) + 1e-3 * rng.normal(size=(200, 2)), np.repeat(
        rng.normal(size=40), 5
    )
    model = Model().fit(x, y + 0.01 * rng.normal(size=200), groups=np.arange(200) // 5)
    mean, deviation = model.predict(X_NEW, return_std=True, with_noise=True)
    assert np.std(mean) < 0.4 and np.median(deviation) > 0.7 * y.std()


def test_variances_at_200_000_queries(clean, rng):
    queries = np.vstack([rng.normal(size=(200_000, 2)), X_NEW])
    assert_allclose(
        clean.predict(queries, True)[1][-100:], clean.predict(X_NEW, True)[1], 1e-6
    )


def test_unfinished_tuning_warns():
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        assert not Model(max_iter=1).fit(X, Y).converged_


@pytest.mark.parametrize(
    ("fit", "message"),
    [
        (lambda: Model(noise=-1).fit(X, Y), "noise must be"),
        (lambda: Model(criterion="aic").fit(X, Y), "criterion must be"),
        (lambda: Model().fit(X, np.where(Y > 1, np.nan, Y)), "y contains NaN"),
        (lambda: Model(criterion="loo").fit(X, Y, groups=Y > 0), "cannot keep groups"),
        (
            lambda: Model(UNIT, noise=0, tune=False).fit(
                np.linspace(0, 1, 100)[:, None], Y
            ),
            "Raise noise",
        ),
        (lambda: Model().fit(np.arange(2e5)[:, None], np.arange(2e5)), "GB of memory"),
    ],
)
def test_bad_input_names_its_cause(fit, message):
    with pytest.raises((ValueError, MemoryError), match=message):
        fit()


@pytest.mark.parametrize(
    "kernel", [None, kern.GaussianKernel() + kern.GaussianKernel()]
)
def test_a_season_is_found_on_top_of_a_trend(rng, kernel):
    t = np.arange(700.0)[:, None]
    truth = np.sin(2 * np.pi * t[:, 0] / 12) + t[:, 0] / 100
    model = Model(kernel).fit(t, truth + 0.1 * rng.normal(size=700))
    assert np.std(model.predict(t) - truth) < 0.08


@pytest.mark.parametrize("criterion", ["evidence", "cv"])
def test_weights_are_precisions_where_inputs_repeat(criterion):
    x = X[np.arange(100) % 70]
    y = np.sin(x[:, 0]) + Y - np.sin(X[:, 0])
    fits = [
        Model(criterion=criterion).fit(x, y, np.full(100, w)) for w in (1, 0.01, 1e4)
    ]
    for model in fits[1:]:
        assert_allclose(
            model.predict(X_NEW, True), fits[0].predict(X_NEW, True), atol=0.01
        )


def test_one_very_precise_row_does_not_flatten_the_rest():
    y = np.append(np.sin(X[0, 0]), Y[1:])
    assert rmse(Model().fit(X, y, np.append(1e6, np.ones(99)))) < 0.12


def test_the_kernel_is_tuned_beside_a_noise_of_zero():
    assert rmse(Model(kern.MaternKernel(), noise=0).fit(X, np.sin(X[:, 0]))) < 0.1
