"""Fitting, predicting and differentiating at a fixed kernel."""

import warnings
from functools import partial

import numpy as np
from scoring import quality, side_by_side, speedup

AMPLITUDE, SCALE = 30.0, 2.5


def satimage(load, rows):
    x, y, x_test, y_test = load("satimage")
    mean, deviation = x.mean(0), x.std(0)
    chosen = np.random.default_rng(0).permutation(len(x))[:rows]
    x, x_test = (((a - mean) / deviation).astype("f") for a in (x[chosen], x_test))
    return x, y[chosen], x_test, y_test


def judge(y):
    return lambda p: quality(p, p.argmax(1), np.unique(y), y)


def core_fit(rows, load):
    from jaxrk_plus.kern import GaussianKernel
    from jaxrk_plus.models import klr
    from jaxrk_plus.rkhs import FiniteVec

    x, y, x_test, y_test = satimage(load, rows)

    def call():
        model = klr.fit(FiniteVec(AMPLITUDE * GaussianKernel(SCALE), x), y)
        return np.asarray(model.predict_proba(x_test))

    return call, judge(y_test)


def estimator_fit(rows, load):
    from jaxrk_plus import KernelLogisticRegression
    from jaxrk_plus.kern import GaussianKernel

    x, y, x_test, y_test = satimage(load, rows)
    model = KernelLogisticRegression(AMPLITUDE * GaussianKernel(SCALE))
    return lambda: model.fit(x, y).predict_proba(x_test), judge(y_test)


def factor_and_fit(x, y, x_test, amplitude=AMPLITUDE, scale=SCALE):
    """The same model in scikit-learn: logistic regression on a factor of the Gram."""
    from scipy.linalg import cholesky, solve_triangular
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics.pairwise import rbf_kernel

    def gram(a):
        return amplitude * rbf_kernel(x, a, gamma=0.5 / scale**2) + 16

    factor = cholesky(gram(x) + 1e-3 * np.eye(len(x), dtype="f"), lower=True)
    model = LogisticRegression(fit_intercept=False, solver="newton-cg").fit(factor, y)
    coef = solve_triangular(factor.T, model.coef_.T)
    odds = np.exp(gram(x_test).T @ coef)
    return odds / odds.sum(1, keepdims=True)


def peer_fit(rows, load):
    x, y, x_test, y_test = satimage(load, rows)
    factor_and_fit(x[:50], y[:50], x_test)  # Only to import.
    return lambda: factor_and_fit(x, y, x_test), judge(y_test)


def core_gradient(rows, load):
    import jax

    from jaxrk_plus.kern import GaussianKernel
    from jaxrk_plus.models import klr
    from jaxrk_plus.rkhs import FiniteVec

    x, y, *_ = satimage(load, rows)

    @jax.jit
    @jax.value_and_grad
    def criterion(kernel, x):
        return klr.cv_loss(FiniteVec(kernel, x), y, np.arange(rows) % 5)

    kernel = AMPLITUDE * GaussianKernel(SCALE)
    return lambda: jax.device_get(criterion(kernel, x)), lambda r: {"loss": float(r[0])}


def peer_gradient(rows, load):
    """Refit five folds at three settings, for a value and two forward differences."""
    x, y, *_ = satimage(load, rows)
    factor_and_fit(x[:50], y[:50], x)

    def criterion(*kernel):
        folds = np.arange(rows) % 5 == np.arange(5)[:, None]
        losses = [
            judge(y[f])(factor_and_fit(x[~f], y[~f], x[f], *kernel)) for f in folds
        ]
        return np.mean([figures["loss"] for figures in losses])

    settings = [AMPLITUDE, SCALE] * np.array([[1, 1], [1.1, 1], [1, 1.1]])
    return lambda: [criterion(*s) for s in settings.tolist()], lambda r: {"loss": r[0]}


def predict(contender, rows, load):
    x, y, x_test, y_test = satimage(load, 4435)
    if contender == "ours":
        from jaxrk_plus import KernelLogisticRegression

        model = KernelLogisticRegression().fit(x, y)
    else:
        from sklearn.svm import SVC

        warnings.simplefilter("ignore", FutureWarning)
        model = SVC(gamma=4 / 36, probability=True, random_state=0).fit(x, y)
    figures = judge(y_test)(model.predict_proba(x_test))
    return lambda: model.predict_proba(x_test[:rows]), lambda _: figures


def pair(ours, peer, rows):
    return {"ours": partial(ours, rows), "peer": partial(peer, rows)}


PREDICTORS = partial(predict, "ours"), partial(predict, "peer")
JOBS = {
    "`klr.fit`, 300 rows": pair(core_fit, peer_fit, 300),
    "`klr.fit`, 4,435 rows": pair(core_fit, peer_fit, 4435),
    "untuned estimator, 300 rows": pair(estimator_fit, peer_fit, 300),
    "untuned estimator, 4,435 rows": pair(estimator_fit, peer_fit, 4435),
    "criterion and gradient, 300 rows": pair(core_gradient, peer_gradient, 300),
    "criterion and gradient, 2,000 rows": pair(core_gradient, peer_gradient, 2000),
    "`predict_proba`, 1 row": pair(*PREDICTORS, 1),
    "`predict_proba`, 2,000 rows": pair(*PREDICTORS, 2000),
}


def row(results):
    for figures in results.values():
        figures["ms"] = 1e3 * figures["warm"]
    return {
        "warm, ms": side_by_side(results, "ms", ".1f"),
        "speed-up": speedup(results, "warm"),
        "cold, s": side_by_side(results, "cold", ".2f"),
        "log loss": side_by_side(results, "loss", ".3f"),
        "peak MB": side_by_side(results, "megabytes", ".0f"),
    }
