"""KernelLogisticRegression() against a grid-searched SVC."""

import warnings
from functools import partial

import numpy as np
from scoring import judge_classifier, side_by_side, speedup


def ours(name, load):
    from jaxrk_plus import KernelLogisticRegression

    x, y, *test = load(name)
    return lambda: KernelLogisticRegression().fit(x, y), judge_classifier(*test)


def grid_for(x):
    return {
        "C": 10.0 ** np.arange(-1, 4),
        "gamma": 4.0 ** np.arange(-3, 3) / x.shape[1],
    }


def grid_search(name, load):
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import SVC

    warnings.simplefilter("ignore", FutureWarning)  # About `probability`.
    x, y, *test = load(name)
    grid = grid_for(x)

    def fit():
        search = GridSearchCV(SVC(cache_size=1000), grid, cv=5, n_jobs=2, refit=False)
        best = search.fit(StandardScaler().fit_transform(x), y).best_params_
        final = SVC(**best, cache_size=1000, probability=True, random_state=0)
        return make_pipeline(StandardScaler(), final).fit(x, y)

    return fit, judge_classifier(*test)


NAMES = ["satimage", "spam", "usps", "vowel", "ionosphere", "pima", "breastcancer"]
JOBS = {
    name: {"ours": partial(ours, name), "grid": partial(grid_search, name)}
    for name in NAMES
}


def row(results):
    return {
        "warm, s": side_by_side(results, "warm", ".2f"),
        "speed-up": speedup(results, "warm"),
        "cold, s": side_by_side(results, "cold", ".1f"),
        "cold speed-up": speedup(results, "cold"),
        "test log loss": side_by_side(results, "loss", ".3f"),
        "test error, %": side_by_side(results, "error", ".2f"),
        "peak MB": side_by_side(results, "megabytes", ".0f"),
    }
