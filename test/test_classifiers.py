"""The promises, for the GP, SVM and RBF classifiers; and what is particular to each."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.gaussian_process import GaussianProcessClassifier, kernels
from sklearn.metrics import log_loss
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxrk_plus import (
    GPClassifier,
    KernelLogisticRegression,
    RBFNetClassifier,
    RBFNetRegressor,
    SVMClassifier,
)
from jaxrk_plus.estimators import gpc
from jaxrk_plus.estimators.calibration import Coupling
from jaxrk_plus.kern import GaussianKernel, GenGaussKernel, LinearKernel

X, X_NEW = np.random.default_rng(0).normal(size=(200, 2)).reshape(2, 100, 2)
Y, Y_NEW = ((x.prod(1) > 0).astype(int) for x in (X, X_NEW))
UNIT = GaussianKernel(1.0)
each = pytest.mark.parametrize("Model", [GPClassifier, SVMClassifier, RBFNetClassifier])


@pytest.mark.slow
@parametrize_with_checks(
    [GPClassifier(), SVMClassifier(tol=1e-8), RBFNetClassifier(), RBFNetRegressor()]
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
@each
def test_units_order_and_spelling_do_not_matter(Model, rng):
    def proba(x, y, queries):
        return (
            Model(tol=1e-8 if Model is SVMClassifier else None)
            .fit(x, y)
            .predict_proba(queries)
        )

    clean, order = proba(X, Y, X_NEW), rng.permutation(100)
    assert log_loss(Y_NEW, clean) < 0.3
    for change in (
        lambda x: x * [100, 0.01] + 7,
        lambda x: pd.DataFrame(x).astype("Float64"),
    ):
        assert_allclose(proba(change(X), Y, change(X_NEW)), clean, atol=1e-4)
    flipped = proba(X[order], np.array(["z", "a"])[Y[order]], X_NEW)
    assert_allclose(flipped[:, ::-1], clean, atol=1e-4)


@pytest.mark.slow
@each
def test_a_weight_equals_copies_of_the_row(Model):
    weights = np.arange(100) % 4
    copies = Model(class_weight="balanced").fit(X.repeat(weights, 0), Y.repeat(weights))
    weighted = Model(class_weight="balanced").fit(
        np.vstack([[1e6, 1e6], X]), [0, *Y], [0, *weights]
    )
    assert_allclose(
        weighted.predict_proba(X_NEW), copies.predict_proba(X_NEW), atol=1e-3
    )


@pytest.mark.slow
@each
def test_predictions_agree_in_any_batch_and_after_pickling(Model):
    grid = np.mgrid[-3:3:50j, -3:3:50j].reshape(2, -1).T
    model = Model().fit(X, np.arange(100) % 3)
    proba = model.predict_proba(grid)
    assert_array_equal(model.predict(grid), proba.argmax(1))
    assert_array_equal(model.predict(grid), model.decision_function(grid).argmax(1))
    assert_allclose(
        pickle.loads(pickle.dumps(model)).predict_proba(grid[-3:]),
        proba[-3:],
        atol=1e-9,
    )


@pytest.mark.slow
@each
def test_the_fewest_rows_and_a_class_with_no_weight(Model):
    assert Model().fit([[-2], [2]], [0, 1]).predict([[-2], [2]]).tolist() == [0, 1]
    x = np.array([[0], [1], [10], [11], [20], [21]])
    model = Model(UNIT, tune=False).fit(x, list("aabbcc"), [0, 0, 1, 1, 1, 1])
    assert model.predict_proba(x[2:]).argmax(1).tolist() == [1, 1, 2, 2]


@pytest.mark.slow
@each
@pytest.mark.parametrize("grouped", [True, False])
def test_groups_and_copies_do_not_make_noise_look_like_signal(Model, rng, grouped):
    departures = []
    for _ in range(6):
        groups = np.tile(np.arange(40), 5)
        x = rng.normal(size=(40, 2))[groups] + grouped * 1e-3 * rng.normal(
            size=(200, 2)
        )
        model = Model().fit(
            x, rng.permutation(40)[groups] % 2, groups=groups if grouped else None
        )
        departures.append(np.abs(model.predict_proba(X_NEW) - 0.5).mean())
    assert np.mean(departures) < 0.1


@pytest.mark.slow
@each
@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_tuning_leaves_a_plateau_that_it_was_started_on(Model, scale):
    model = Model(UNIT, tune=True).fit(scale * X, Y)
    assert model.score(scale * X_NEW, Y_NEW) > 0.85


@pytest.mark.slow
@each
def test_bags_and_one_scale_for_each_column(Model, rng):
    y = np.arange(80) % 2
    bags = [rng.normal(size=(12, 1)) * (1 + 2 * label) for label in y]
    assert Model().fit(bags[:50], y[:50]).score(bags[50:], y[50:]) > 0.85
    x = np.column_stack([X, X_NEW])
    scales = Model(ard=True).fit(x, Y).kernel_
    scales = getattr(scales, "kernel", scales).length_scale
    assert scales[2:].min() > 1.3 * scales[:2].max()


@pytest.mark.slow
@each
def test_a_capped_fit_says_so(Model):
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        assert not Model(max_iter=1).fit(X, Y).converged_


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (SVMClassifier(C=-1), "C must be"),
        (SVMClassifier(working_set=3), "working_set must be"),
        (GPClassifier(inference="ep"), "Only binary"),
        (GPClassifier(inducing=0), "inducing must be"),
        (GPClassifier(criterion="loo"), "criterion"),
        (RBFNetClassifier(training="sgd"), "training must be"),
    ],
)
def test_bad_settings_name_their_cause_and_leave_no_model(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, np.arange(100) % 3)
    with pytest.raises(NotFittedError):
        model.predict(X)


def test_the_gp_tunes_to_scikit_learns_evidence():
    y = Y ^ (np.arange(100) % 9 == 0)
    peer = GaussianProcessClassifier(1.0 * kernels.RBF(1.0)).fit(X, y)
    model = GPClassifier(1.0 * UNIT, tune=True, hyperprior=None).fit(X, y)
    assert_allclose(model.log_evidence_, peer.log_marginal_likelihood_value_, atol=0.01)
    mean, variance = model.latent_mean_and_variance(X_NEW)
    assert_allclose([mean, variance], peer.latent_mean_and_variance(X_NEW), 0.1, 0.1)
    draws = model.sample_latent(X_NEW[:4], 20_000)
    assert_allclose([draws.mean(1), draws.var(1)], [mean[:4], variance[:4]], 0.05, 0.05)
    assert (model.link_, model.n_inducing_) == ("logit", None)


@pytest.mark.slow
def test_the_gp_samples_and_reports_its_chains():
    ep = GPClassifier(inference="ep").fit(X, Y)
    sampled = GPClassifier(inference="mcmc", link="probit").fit(X, Y)
    assert sampled.diagnostics_["r_hat"] < 1.1 and ep.diagnostics_ is None
    assert_allclose(sampled.log_evidence_, ep.log_evidence_, atol=0.5)
    assert_allclose(sampled.predict_proba(X_NEW), ep.predict_proba(X_NEW), atol=0.05)


@pytest.mark.slow
def test_the_gp_turns_to_inducing_points_by_itself(monkeypatch):
    monkeypatch.setattr(gpc, "_MOST_EXACT", 80)
    monkeypatch.setattr(gpc, "_MOST_INDUCING", 40)
    sparse, exact = GPClassifier().fit(X, Y), GPClassifier(inducing=None).fit(X, Y)
    assert (sparse.n_inducing_, exact.n_inducing_) == (40, None)
    assert_allclose(sparse.predict_proba(X_NEW), exact.predict_proba(X_NEW), atol=0.05)


def test_the_svm_is_libsvms_on_the_callers_rows():
    x, y = np.vstack([[9, 9], X, X[:6]]), np.r_[0, Y, Y[:3], 1 - Y[3:6]]
    weights = np.r_[0, np.linspace(0.5, 2, 106)]
    settings = {"C": 3, "class_weight": {0: 2}, "tol": 1e-8}
    model = SVMClassifier(UNIT, probability=False, **settings).fit(x, y, weights)
    peer = SVC(gamma=0.5, **settings).fit(x[1:], y[1:], weights[1:])
    assert_allclose(
        model.decision_function(X_NEW), peer.decision_function(X_NEW), atol=1e-4
    )
    gram = kernels.RBF(1.0)(x[model.support_], X_NEW)
    assert_allclose(
        (model.dual_coef_ @ gram + model.intercept_)[0],
        model.decision_function(X_NEW),
        atol=1e-9,
    )
    assert set(model.support_) >= set(peer.support_ + 1) and 0 not in model.support_
    assert not hasattr(model, "predict_proba") and model.history_["loss"] == []


@pytest.mark.slow
def test_the_svm_keeps_only_its_support_vectors(rng):
    x = rng.normal(size=(3000, 40))
    x[:, 0] += 5 * np.sign(x[:, 0])
    model = SVMClassifier(LinearKernel(), C=1, probability=False).fit(x, x[:, 0] > 0)
    assert len(model.support_) < 64 and len(pickle.dumps(model)) < x.nbytes / 20


def test_the_svm_does_not_claim_what_float32_cannot_give():
    settings = {"kernel": GaussianKernel(500**0.5), "C": 1e5, "probability": False}
    with pytest.warns(ConvergenceWarning, match="Rounding"):
        SVMClassifier(dtype="float32", **settings).fit(X, Y)
    assert SVMClassifier(**settings).fit(X, Y).gap_ <= 1e-3


def test_coupling_recovers_the_probabilities_that_made_the_labels(rng):
    logits = rng.normal(size=(6000, 3)) * 2
    p = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    slopes = np.array([[1, 1, 3], [1, 1, 6], [3, 6, 1]])
    scores = (logits[:, :, None] - logits[:, None]) / slopes
    coupling = Coupling.fit(scores, rng.multinomial(1, p), np.ones(6000))
    assert_allclose(np.exp(coupling(scores)), p, atol=0.06)


@pytest.mark.slow
def test_the_rbf_regressor_shifts_with_its_targets_and_reports_raw_centres():
    x, y = 100 * X + 5, np.sin(X[:, 0])
    model = RBFNetRegressor().fit(x, y)
    assert model.score(100 * X_NEW + 5, np.sin(X_NEW[:, 0])) > 0.99
    assert_allclose(
        RBFNetRegressor().fit(x, y + 1000).predict(x),
        model.predict(x) + 1000,
        atol=1e-3,
    )
    assert_allclose(RBFNetRegressor().fit(x, np.full(100, 5)).predict(x), 5)
    basis = np.column_stack(
        [kernels.RBF(model.kernel_.length_scale)(x, model.centers_), np.ones(100)]
    )
    assert_allclose(
        basis @ np.linalg.lstsq(basis, model.predict(x))[0], model.predict(x), atol=1e-6
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "Model", [GPClassifier, SVMClassifier, KernelLogisticRegression]
)
def test_a_crowd_of_nearly_equal_rows_does_not_hide_the_rest(Model, rng):
    x = np.vstack([X, X[0] + 1e-6 * rng.normal(size=(26, 2))])
    assert Model().fit(x, np.r_[Y, [Y[0]] * 26]).score(X_NEW, Y_NEW) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("Model", [GPClassifier, SVMClassifier])
def test_one_heavy_row_does_not_flatten_the_rest(Model):
    model = Model().fit(X, Y, np.r_[1e4, np.ones(99)])
    assert log_loss(Y_NEW, model.predict_proba(X_NEW)) < 0.35


@pytest.mark.slow
def test_the_gp_learns_a_table_of_counts_and_leaves_a_faint_start():
    x, counts = np.array([[0], [0], [1], [1]]), [995, 5, 900, 100]
    table = GPClassifier().fit(x, [0, 1, 0, 1], counts).predict_proba([[0], [1]])
    assert_allclose(table[:, 1], [0.005, 0.1], atol=0.004)
    faint = GPClassifier(1e-6 * UNIT, tune=True, hyperprior=None).fit(X, Y)
    assert faint.log_evidence_ > -25


@pytest.mark.slow
@each
def test_a_linear_boundary_need_not_pass_through_the_middle(Model):
    model = Model(LinearKernel()).fit(X, X[:, 0] > 0.8)
    assert model.score(X_NEW, X_NEW[:, 0] > 0.8) > 0.85


@pytest.mark.slow
def test_a_hard_margin_is_tuned_and_an_absent_class_gets_nothing(rng):
    hard = SVMClassifier(C=np.inf).fit(X, Y)
    assert hard.score(X, Y) == 1 and hard.score(X_NEW, Y_NEW) > 0.88
    y = np.r_[0, rng.integers(1, 3, 99)]
    model = SVMClassifier(UNIT, C=100, multiclass="ovr").fit(X, y, y > 0)
    assert model.predict_proba(X_NEW)[:, 0].max() < 1e-3


@pytest.mark.slow
def test_a_network_does_not_mind_its_kernels_height():
    def predicted(kernel):
        model = RBFNetRegressor(kernel, tune=False, n_centers=8)
        return model.fit(100 * X, np.sin(X[:, 0])).predict(100 * X_NEW)

    density = predicted(GenGaussKernel.gaussian(100.0))
    assert_allclose(density, predicted(GaussianKernel(100.0)), atol=5e-3)
    assert np.median(np.abs(density - np.sin(X_NEW[:, 0]))) < 0.05
