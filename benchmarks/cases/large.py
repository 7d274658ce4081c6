"""KernelLogisticRegression on sparse text and on many rows, with its defaults."""

import warnings
from functools import partial

import numpy as np
from cases import tuned
from cases.tuned import grid_for, grid_search, ours
from scoring import judge_classifier


def ours_on_text(load):
    from jaxrk_plus import KernelLogisticRegression
    from jaxrk_plus.kern import LinearKernel

    x, y, *test = load("news20")
    model = KernelLogisticRegression(LinearKernel())
    return lambda: model.fit(x, y), judge_classifier(*test)


def linear_search(solver, load):
    from sklearn.linear_model import LogisticRegressionCV

    warnings.simplefilter("ignore")  # About new defaults, and early stops.
    x, y, *test = load("news20")
    model = LogisticRegressionCV(Cs=10, cv=5, n_jobs=2, solver=solver)
    return lambda: model.fit(x, y), judge_classifier(*test)


def part_of_grid(name, load):
    """Time 12 of the grid's 150 fits and no final one: C = 10, on two folds."""
    from sklearn.model_selection import GridSearchCV, StratifiedKFold
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import SVC

    x, y, *_ = load(name)
    folds = list(StratifiedKFold(5).split(x, y))[:2]
    grid = grid_for(x) | {"C": [10.0]}
    search = GridSearchCV(SVC(cache_size=1000), grid, cv=folds, n_jobs=2, refit=False)
    return (
        lambda: search.fit(StandardScaler().fit_transform(x), y),
        lambda _: {"loss": np.nan, "error": np.nan},
    )


JOBS = {
    "news20": {"ours": ours_on_text}
    | {solver: partial(linear_search, solver) for solver in ("lbfgs", "newton-cg")},
    "letter": {"ours": partial(ours, "letter"), "grid": partial(grid_search, "letter")},
    "skin, against 12 of the 150 fits": {
        "ours": partial(ours, "skin"),
        "grid": partial(part_of_grid, "skin"),
    },
}


def row(results):
    return {key: cell.replace(" / nan", "") for key, cell in tuned.row(results).items()}
