"""GPClassifier against scikit-learn's Laplace classifier and GPy's EP."""

import warnings
from functools import partial

import numpy as np
from scoring import quality, side_by_side, speedup

EP_AMPLITUDE = 10.0


def rows(name, count, load):
    """The first rows, standardised."""
    x, y, x_test, y_test = load(name)
    x, y = x[:count], y[:count]
    centre, spread = x.mean(0), np.where(x.std(0) > 0, x.std(0), 1)
    return (x - centre) / spread, y, (x_test - centre) / spread, y_test


def first_scale(x, ard):
    """Where all contenders start."""
    return np.full(x.shape[1], np.sqrt(x.shape[1])) if ard else np.sqrt(x.shape[1])


def figures(evidence, probabilities, y):
    classes = np.arange(probabilities.shape[1])
    found = quality(probabilities, probabilities.argmax(1), classes, y)
    return {"evidence": float(evidence)} | found


def ours(name, count, load, ard=False, amplitude=1.0, **settings):
    from jaxrk_plus import GPClassifier
    from jaxrk_plus.kern import GaussianKernel

    x, y, x_test, y_test = rows(name, count, load)
    if settings:
        settings["kernel"] = amplitude * GaussianKernel(first_scale(x, ard))
    return (
        lambda: GPClassifier(**settings).fit(x, y),
        lambda m: figures(m.log_evidence_, m.predict_proba(x_test), y_test),
    )


def scikit_learn(name, count, load, ard=False):
    from sklearn.gaussian_process import GaussianProcessClassifier, kernels

    warnings.simplefilter("ignore")  # About length scales that reach their bounds.
    x, y, x_test, y_test = rows(name, count, load)
    kernel, jobs = 1.0 * kernels.RBF(first_scale(x, ard)), 2 if y.max() > 1 else None

    def judge(model):  # It gives the mean of several classes' evidences.
        evidence = model.log_marginal_likelihood_value_ if y.max() == 1 else np.nan
        return figures(evidence, model.predict_proba(x_test), y_test)

    return lambda: GaussianProcessClassifier(kernel, n_jobs=jobs).fit(x, y), judge


def gpy(parallel, load):
    import GPy

    x, y, x_test, y_test = rows("spam", 800, load)

    def fit():
        # Undamped parallel updates never end here; 0.7 beat 0.5 and 0.85.
        inference = GPy.inference.latent_function_inference.EP(
            parallel_updates=parallel, delta=0.7 if parallel else 1.0
        )
        kernel = GPy.kern.RBF(x.shape[1], EP_AMPLITUDE, first_scale(x, False))
        return GPy.core.GP(
            x, y[:, None], kernel, GPy.likelihoods.Bernoulli(), None, inference
        )

    def judge(model):
        second = model.predict(x_test)[0]
        return figures(model.log_likelihood(), np.hstack([1 - second, second]), y_test)

    return fit, judge


def tuned(name, count, ard=False):
    return {
        "ours": partial(ours, name, count, ard=ard, tune=True, hyperprior=None),
        "scikit-learn": partial(scikit_learn, name, count, ard=ard),
    }


EP = partial(ours, "spam", 800, amplitude=EP_AMPLITUDE, inference="ep", tune=False)
JOBS = {
    "spam, 1,500 rows": tuned("spam", 1500),
    "ionosphere, a scale for each column": tuned("ionosphere", 200, ard=True),
    "spam, 600 rows, a scale for each column": tuned("spam", 600, ard=True),
    "satimage1000, six classes": tuned("satimage1000", 1000),
    "EP, against GPy": {"ours": EP, "GPy": partial(gpy, False)},
    "EP, against GPy's parallel updates": {"ours": EP, "GPy": partial(gpy, True)},
    "letter, defaults": {"ours": partial(ours, "letter", None)},
}


def row(results):
    return {
        "warm, s": side_by_side(results, "warm", ".2f"),
        "speed-up": speedup(results, "warm") if len(results) > 1 else "",
        "cold, s": side_by_side(results, "cold", ".1f"),
        "log evidence": side_by_side(results, "evidence", ".2f").replace(" / nan", ""),
        "test log loss": side_by_side(results, "loss", ".3f"),
        "test error, %": side_by_side(results, "error", ".2f"),
        "peak MB": side_by_side(results, "megabytes", ".0f"),
    }
