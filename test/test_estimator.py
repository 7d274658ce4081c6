"""What KernelLogisticRegression's settings do, and how it fits into scikit-learn."""

import sys

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracles import gaussian, held_out_loss, softmax_mode
from scipy.special import softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, PredefinedSplit, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxrk_plus import KernelLogisticRegression as Model
from jaxrk_plus import kern
from jaxrk_plus.estimators import logistic
from jaxrk_plus.reduce import BalancedRed
from jaxrk_plus.rkhs import FiniteVec
from jaxrk_plus.tuning import log_normal_penalty

POINTS = np.random.default_rng(0).normal(size=(200, 2))
LABELS = (POINTS.prod(1) > 0).astype(int)
X, Y, X_NEW, Y_NEW = POINTS[:100], LABELS[:100], POINTS[100:], LABELS[100:]
UNIT = kern.GaussianKernel(1.0)


@pytest.mark.slow
@parametrize_with_checks([Model()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_an_untuned_kernel_is_used_exactly_as_written():
    coef = softmax_mode(np.stack([gaussian(X, X) + 16] * 2), np.eye(2)[Y])
    model = Model(UNIT, tune=False).fit(X, Y)
    assert_allclose(
        model.predict_proba(X_NEW),
        softmax((gaussian(X_NEW, X) + 16) @ coef, 1),
        atol=1e-6,
    )
    assert model.kernel_ == UNIT and model.history_["loss"] == []


@pytest.mark.slow
def test_auto_tunes_only_what_was_left_unsaid():
    assert Model(3.0 * UNIT).fit(X, Y).kernel_ == 3.0 * UNIT
    amplitude_only = Model(UNIT).fit(X, Y)
    assert amplitude_only.kernel_.kernel == UNIT
    assert len({float(k.amplitude) for k in amplitude_only.history_["kernel"]}) > 2
    scale_only = Model(3.0 * kern.GaussianKernel()).fit(X, Y)
    assert scale_only.kernel_.amplitude == 3 and len(scale_only.history_["loss"]) > 2
    both = Model(3.0 * UNIT, tune=True).fit(X, Y)
    assert_allclose(jax.tree.leaves(both.history_["kernel"][0]), [1, 3])
    assert both.kernel_.amplitude > 10 and both.kernel_.kernel.length_scale != 1


@pytest.mark.parametrize(
    "kernel",
    [None, kern.PolynomialKernel(2), kern.MaternKernel() + kern.PeriodicKernel(400.0)],
)
def test_the_learned_kernel_works_on_raw_columns(kernel):
    def raw(x):
        return x * [100, 0.01] + [-500, 3]

    model = Model(kernel).fit(raw(X), Y)
    again = Model(model.kernel_, tune=False).fit(raw(X), Y)
    assert model.score(raw(X_NEW), Y_NEW) > 0.85
    assert_allclose(
        again.predict_proba(raw(X_NEW)), model.predict_proba(raw(X_NEW)), atol=1e-6
    )


def test_bare_tuning_reaches_a_minimum_of_the_criterion_on_the_given_folds():
    noisy, folds = np.where(np.arange(100) % 7, Y, 1 - Y), np.arange(100) % 5
    model = Model(UNIT, tune=True, hyperprior=None, cv=PredefinedSplit(folds)).fit(
        X, noisy
    )

    def criterion(scale, amplitude):
        grams = np.stack([amplitude * gaussian(X, X, scale) + 16] * 2)
        return held_out_loss(grams, np.eye(2)[noisy], folds, refit=False)

    best = np.array(jax.tree.leaves(model.kernel_))
    assert_allclose(model.cv_loss_, criterion(*best), 1e-3)
    for factors in ([1, 1.3], [1, 0.7], [1.2, 1], [0.8, 1]):
        assert criterion(*best * factors) > criterion(*best)


def test_a_users_hyperprior_sees_the_kernel_on_raw_columns():
    def prior(kernel):
        return log_normal_penalty(kernel.kernel.length_scale.mean(), 250.0, 1e-3)

    model = Model(hyperprior=prior).fit(100 * X, Y)
    assert_allclose(model.kernel_.kernel.length_scale.mean(), 250, 1e-2)


def test_ard_finds_the_columns_that_matter(rng):
    x = rng.normal(size=(600, 8))
    y = x[:, 0] * x[:, 1] > 0
    plain, ard = (Model(ard=ard).fit(x[:300], y[:300]) for ard in (False, True))
    scales = ard.kernel_.kernel.length_scale
    assert scales[2:].min() > 2 * scales[:2].max()
    assert log_loss(y[300:], ard.predict_proba(x[300:])) < 0.8 * log_loss(
        y[300:], plain.predict_proba(x[300:])
    )


@pytest.mark.slow
def test_per_class_kernels_differ_and_make_the_model():
    y = np.where(np.hypot(*X.T) < 0.6, 2, X[:, 0] > 0)
    model = Model(per_class=True).fit(X, y)
    assert len({float(kernel.amplitude) for kernel in model.kernel_}) == 3
    grams = [
        k.amplitude * gaussian(X, X, k.kernel.length_scale) + 16 for k in model.kernel_
    ]
    coef = softmax_mode(np.stack(grams), np.eye(3)[y])
    assert_allclose(
        model.predict_proba(X),
        softmax(np.einsum("cij,jc->ic", grams, coef), 1),
        atol=1e-6,
    )


def test_structure_finer_than_the_first_kernel_is_found(rng):
    x = rng.uniform(0, 10, (3000, 2))
    y = np.floor(x).sum(1) % 2
    assert Model().fit(x[:2000], y[:2000]).score(x[2000:], y[2000:]) > 0.8


def test_large_inputs_tune_on_a_subset_and_fit_on_all_in_float32(rng, monkeypatch):
    x = rng.normal(size=(1500, 4))
    y = np.argmax(x[:, :3] + rng.normal(size=(1500, 3)) / 2, 1)
    model = Model().fit(x, y)
    assert set(model.history_["rows"]) == {1024}
    monkeypatch.setattr(logistic, "_LONG_FIT", 1000)  # Now a few steps at a time.
    double = Model(model.kernel_, dtype="float64").fit(x, y)
    assert double.converged_ and double.n_iter_ > 3
    assert_allclose(model.predict_proba(x), double.predict_proba(x), atol=1e-3)


def test_float64_takes_over_where_float32_fails(rng):
    x = rng.normal(size=(600, 2))
    y, kernel = x[:, 0] > rng.normal(size=600), 1e7 * kern.GaussianKernel(5.0)
    double = Model(kernel, dtype="float64").fit(x, y)
    assert_allclose(
        Model(kernel).fit(x, y).predict_proba(x), double.predict_proba(x), atol=1e-6
    )
    with pytest.warns(ConvergenceWarning):
        assert not Model(kernel, dtype="float32").fit(x, y).converged_


def test_vectors_are_inputs():
    as_vector = Model(tune=False).fit(FiniteVec(UNIT, X), Y)
    wanted = Model(UNIT, tune=False).fit(X, Y).predict_proba(X_NEW)
    assert_allclose(as_vector.predict_proba(FiniteVec(UNIT, X_NEW)), wanted, atol=1e-6)
    with pytest.raises(ValueError, match="different spaces"):
        as_vector.predict(FiniteVec(2 * UNIT, X_NEW))


def test_bags_that_differ_only_in_spread_are_told_apart(rng):
    y = np.arange(60) % 2
    points = rng.normal(size=(2, 600, 2)) * np.repeat(1 + 2 * y, 10)[:, None]
    train, test = (
        FiniteVec(kern.GaussianKernel(), p, [BalancedRed(10, True)]) for p in points
    )
    assert Model().fit(train, y).score(test, y) > 0.9


def test_pipeline_grid_search_and_frames_reuse_compiled_programs(compilations):
    frame = pd.DataFrame(X, columns=["a", "b"])
    labels = pd.Series(np.where(Y, "same", "mixed"), dtype="category")
    pipeline = make_pipeline(StandardScaler().set_output(transform="pandas"), Model())
    grid = {"kernellogisticregression__bias_variance": [1, 16.0]}
    search = GridSearchCV(pipeline, grid, cv=3).fit(frame, labels)
    assert search.best_score_ > 0.85 and set(search.predict(frame)) == {"same", "mixed"}
    assert compilations.count("jit(objective)") <= 1
    assert compilations.count("jit(_newton)") <= 1
    with pytest.raises(ValueError, match="same order"):
        search.best_estimator_[-1].predict(frame[["b", "a"]])


def test_a_splitter_need_not_partition_the_rows():
    assert Model(cv=TimeSeriesSplit(5)).fit(X, Y).score(X_NEW, Y_NEW) > 0.85


def test_progress_shows_when_asked_and_is_quiet_when_piped(capsys):
    Model().fit(X, Y)
    assert not sys.stderr.isatty() and capsys.readouterr() == ("", "")
    Model(verbose=True).fit(X, Y)
    assert "fitting, objective" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "loss", "error"), [("satimage", 0.240, 0.091), ("spam", 0.171, 0.053)]
)
def test_defaults_match_a_grid_searched_svm(data_set, name, loss, error):
    x, y, x_test, y_test = data_set(name)
    model = Model().fit(x, y)
    assert log_loss(y_test, model.predict_proba(x_test)) < loss
    assert 1 - model.score(x_test, y_test) < error
