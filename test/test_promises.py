"""What holds for any input under default settings, on inputs that break other tools."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import KFold

from jaxrk_plus import KernelLogisticRegression as Model
from jaxrk_plus import kern

POINTS = np.random.default_rng(0).normal(size=(200, 2))
X, X_NEW = POINTS[:100], POINTS[100:]
Y = (X.prod(1) > 0).astype(int)
UNIT = kern.GaussianKernel(1.0)


@pytest.fixture(scope="module")
def clean():
    return Model().fit(X, Y).predict_proba(X_NEW)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x * 100,
        lambda x: x * 0.01,
        lambda x: x * [1e-200, 1e200],
        lambda x: x * 1e3 + 1.7e9,
        lambda x: np.column_stack([x, np.full(len(x), 1000)]),
        lambda x: x.tolist(),
        lambda x: pd.DataFrame(x).astype("Float64"),
    ],
)
def test_units_origins_and_containers_do_not_matter(clean, change):
    got = Model().fit(change(X), Y).predict_proba(change(X_NEW))
    assert_allclose(got, clean, atol=1e-6)
    assert clean.std() > 0.3


def test_small_integers_do_not_wrap():
    x = (40 * X + 128).astype(np.uint8)
    assert_array_equal(*(Model().fit(a, Y).predict_proba(a) for a in (x, x * 1.0)))


def test_row_order_and_label_spelling_do_not_matter(clean, rng):
    order, names = rng.permutation(100), np.array(["z", "a"])
    model = Model().fit(X[order], names[Y[order]])
    assert model.classes_.tolist() == ["a", "z"]
    assert_allclose(model.predict_proba(X_NEW)[:, ::-1], clean, atol=1e-6)


def test_a_prediction_does_not_depend_on_its_batch(clean):
    model = Model().fit(X, Y)
    assert_allclose(model.predict_proba(X_NEW[:1]), clean[:1], atol=1e-12)
    crowd = np.vstack([[[1e300, -1e300]], np.tile(X_NEW, (2000, 1))])
    assert_allclose(model.predict_proba(crowd)[-100:], clean, atol=1e-12)


@pytest.mark.parametrize("class_weight", [None, "balanced", {0: 3}])
def test_a_weight_equals_copies_of_the_row(class_weight):
    weights = np.arange(100) % 4
    copies = Model(class_weight=class_weight).fit(
        X.repeat(weights, 0), Y.repeat(weights)
    )
    weighted = Model(class_weight=class_weight)
    weighted.fit(np.vstack([[1e6, 1e6], X]), [0, *Y], sample_weight=[0, *weights])
    assert_allclose(
        weighted.predict_proba(X_NEW), copies.predict_proba(X_NEW), atol=1e-6
    )


def test_class_weights_are_sample_weights():
    def proba(class_weight, sample_weight=None):
        model = Model(class_weight=class_weight).fit(X[:90], y, sample_weight)
        return model.predict_proba(X_NEW)

    y = np.arange(90) % 3 == 0
    assert_allclose(proba("balanced"), proba(None, np.where(y, 1.5, 0.75)), atol=1e-6)
    assert_allclose(proba({True: 2}), proba(None, 1 + y), atol=1e-6)


def test_a_class_with_no_weight_keeps_its_column():
    x = np.array([[0], [1], [10], [11], [20], [21]])
    model = Model(UNIT, tune=False).fit(x, list("aabbcc"), [0, 0, 1, 1, 1, 1])
    assert model.predict(x[2:]).tolist() == list("bbcc")
    assert model.predict_proba(x[2:]).argmax(1).tolist() == [1, 1, 2, 2]


def test_predict_is_the_arg_max_of_probabilities_and_scores():
    grid = np.mgrid[-3:3:50j, -3:3:50j].reshape(2, -1).T
    model = Model().fit(X, np.arange(100) % 3)
    assert_array_equal(model.predict(grid), model.predict_proba(grid).argmax(1))
    assert_array_equal(model.predict(grid), model.decision_function(grid).argmax(1))


def test_the_fewest_rows_give_the_obvious_answers():
    assert Model().fit([[-2], [2]], [0, 1]).predict([[-2], [2]]).tolist() == [0, 1]
    identical = Model().fit([[5]] * 4, [0, 1, 1, 1])
    assert_allclose(identical.predict_proba([[5]]), [[0.25, 0.75]], atol=0.02)


def test_large_offsets_survive_a_given_length_scale():
    x, y = np.arange(100.0)[:, None], np.arange(100) // 3 % 2
    wanted = Model(UNIT, tune=False).fit(x, y).predict_proba(x)
    single = Model(UNIT, tune=False, dtype="float32").fit(x + 1.7e9, y)
    assert_allclose(single.predict_proba(x + 1.7e9), wanted, atol=1e-3)
    x[50:] += 1.7e9
    with pytest.raises(ValueError, match="precision"):
        single.fit(x, y)


@pytest.mark.parametrize(
    ("noise", "grouped", "cv"), [(1e-3, True, 5), (0, False, 5), (0, False, KFold(5))]
)
def test_folds_do_not_leak_through_groups_or_copies(rng, noise, grouped, cv):
    losses, departures = [], []
    for _ in range(6):  # Any one draw of 40 random labels may show a pattern.
        groups = np.tile(np.arange(40), 5)[rng.permutation(200)]
        x = rng.normal(size=(40, 2))[groups] + noise * rng.normal(size=(200, 2))
        y = rng.permutation(40)[groups] % 2
        model = Model(cv=cv).fit(x, y, groups=groups if grouped else None)
        losses.append(model.cv_loss_)
        departures.append(np.abs(model.predict_proba(X_NEW) - 0.5).mean())
    assert_allclose(np.mean(losses), np.log(2), atol=0.1)  # A leak gives about 0.1.
    assert np.mean(departures) < 0.1


def spoiled(value):
    return np.where(np.arange(200).reshape(100, 2) == 7, value, X)


@pytest.mark.parametrize(
    ("settings", "data", "message"),
    [
        ({}, {"X": spoiled(np.nan)}, "X contains NaN"),
        ({}, {"X": spoiled(np.inf)}, "X contains infinity"),
        ({}, {"y": 0 * Y}, "y needs two or more classes"),
        ({}, {"y": X[:, 0]}, "continuous"),
        ({}, {"sample_weight": Y - 0.5}, "sample_weight contains a negative"),
        ({}, {"sample_weight": 0 * Y}, "sample_weight is all zero"),
        ({}, {"groups": Y[1:]}, r"groups must have shape \(100,\)"),
        ({}, {"groups": 0 * Y}, "only one group"),
        ({"kernel": kern.GaussianKernel([1, 2, 3])}, {}, r"\(3,\).* 2 columns"),
        (
            {"kernel": kern.GaussianKernel([1, 2, 3]), "ard": True},
            {},
            r"\(3,\).* 2 columns",
        ),
        ({"kernel": "rbf"}, {}, "kernel must be"),
        ({"kernel": kern.FunctionKernel(lambda x, y: -x @ y)}, {}, "kernel must give"),
        ({"kernel": kern.FunctionKernel(lambda x, y: x @ y), "ard": True}, {}, "ard"),
        ({"class_weight": {"one": 2}}, {}, "class_weight names"),
        ({"class_weight": {0: -1}}, {}, "class_weight must be"),
        ({"cv": 1}, {}, "cv must be"),
        ({"tune": "yes"}, {}, "tune must be"),
        ({"dtype": "float16"}, {}, "dtype must be"),
        ({"bias_variance": -1}, {}, "bias_variance must be"),
    ],
)
def test_bad_input_names_its_cause_and_leaves_no_model(settings, data, message):
    model = Model(**settings)
    with pytest.raises(ValueError, match=message):
        model.fit(**{"X": X, "y": Y} | data)
    with pytest.raises(NotFittedError):
        model.predict(X)


def test_a_failed_refit_keeps_the_model_there_was(clean):
    model = Model().fit(X, Y)
    with pytest.raises(ValueError):
        model.fit(np.ones((4, 3)), list("aaaa"))
    assert_array_equal(model.predict_proba(X_NEW), clean)


@pytest.mark.parametrize(
    ("shape", "message"), [((4, 1), "1 features.* 2"), ((2,), "2D")]
)
def test_queries_of_the_wrong_shape_are_refused(shape, message):
    with pytest.raises(ValueError, match=message):
        Model().fit(X, Y).predict(np.ones(shape))


def test_a_capped_fit_says_so():
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        model = Model(max_iter=1).fit(X, Y)
    assert not model.converged_ and model.n_iter_ == 1


def test_the_same_seed_gives_the_same_model_in_any_thread(clean):
    def proba(seed):
        return Model(random_state=seed).fit(X, Y).predict_proba(X_NEW)

    with ThreadPoolExecutor(3) as pool:
        first, second, other = pool.map(proba, [0, 0, 1])
    assert_array_equal(first, clean)
    assert_array_equal(second, clean)
    assert not np.array_equal(other, clean)


def test_a_model_owns_its_data_and_pickles_whole(clean, tmp_path):
    x, settings = X.copy(), dict(jax.config.values)
    model = Model(dtype="float64").fit(x, Y)
    assert_array_equal(x, X)
    assert dict(jax.config.values) == settings
    x[:] = 0
    (tmp_path / "job").write_bytes(pickle.dumps((model, X_NEW, clean)))
    script = (
        "import pickle, sys; model, x, wanted = pickle.load(open(sys.argv[1], 'rb'));"
        "assert abs(model.predict_proba(x) - wanted).max() < 1e-12"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "job"], check=True)


@pytest.mark.parametrize(
    ("levels", "width", "flips"),
    [(2, 1, 0.05), (2, 2, 0.0), (12, 1, 0.05), (4, 3, 0.05)],
)
@pytest.mark.parametrize("folds", ["count", "splitter", "groups"])
def test_discrete_inputs_learn_their_table(rng, levels, width, flips, folds):
    x = rng.integers(0, levels, (1000, width))
    parity = x.sum(1) % 2
    y = parity ^ (rng.random(1000) < flips)
    model = Model(cv=KFold(5) if folds == "splitter" else 5)
    model.fit(x, y, groups=np.arange(1000) // 20 if folds == "groups" else None)
    right = model.predict_proba(x)[np.arange(1000), parity]
    assert_allclose(right.mean(), 1 - flips, atol=0.04)


def test_a_table_of_counts_equals_its_rows():
    x, y, counts = np.array([[0], [0], [1], [1]]), np.arange(4) % 2, [450, 50, 100, 400]
    table = Model().fit(x, y, counts).predict_proba([[0], [1]])
    rows = Model().fit(x.repeat(counts, 0), y.repeat(counts)).predict_proba([[0], [1]])
    assert_allclose(table, rows, atol=1e-6)
    assert_allclose(table[:, 1], [0.1, 0.8], atol=0.02)


@pytest.mark.parametrize("wild", [999, -1e9])
def test_one_wild_value_does_not_erase_its_column(wild):
    assert Model().fit(spoiled(wild), Y).score(X_NEW, X_NEW.prod(1) > 0) > 0.9


def test_a_column_constant_up_to_rounding_is_ignored(clean, rng):
    shares = rng.random((200, 30))
    ones = np.cumsum(shares / shares.sum(1, keepdims=True), 1)[:, -1]
    x = np.column_stack([POINTS, ones])
    assert_allclose(Model().fit(x[:100], Y).predict_proba(x[100:]), clean, atol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_the_bare_criterion_on_separable_data_stops_where_a_fit_converges(seed):
    assert Model(hyperprior=None, random_state=seed).fit(X, Y).converged_
