"""Ten-fold accuracy on bags of points, against an SVC grid on the same kernels."""

from functools import partial

import numpy as np
from scoring import side_by_side, speedup
from sklearn.model_selection import StratifiedKFold


def cross_validated(predict, name, load):
    bags, y = load(name)
    folds = list(StratifiedKFold(10, shuffle=True, random_state=0).split(y, y))

    def accuracy():
        right = [predict(bags[a], y[a], bags[b]) == y[b] for a, b in folds]
        return 100 * np.concatenate(right).mean()

    return accuracy, lambda share: {"accuracy": share}


def ours(name, load):
    from jaxrk_plus import KernelLogisticRegression

    def predict(bags, y, new):
        return KernelLogisticRegression().fit(bags, y).predict(new)

    return cross_validated(predict, name, load)


def grid_search(name, load):
    from sklearn.metrics.pairwise import euclidean_distances
    from sklearn.model_selection import GridSearchCV
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import SVC

    def grams(bags, n):
        sizes = np.array([len(bag) for bag in bags])
        points = StandardScaler().fit(np.vstack(bags[:n])).transform(np.vstack(bags))
        means = np.repeat(np.diag(1 / sizes), sizes, 1)
        squared = euclidean_distances(points, squared=True)
        for inner in np.median(squared) * np.array([0.25, 1, 4]):
            dots = means @ np.exp(-squared / inner) @ means.T
            mmd2 = np.diag(dots)[:, None] + np.diag(dots) - 2 * dots
            yield from (np.exp(-mmd2 / np.median(mmd2) / outer) for outer in (1, 4))

    def predict(bags, y, new):
        n, grid = len(y), {"C": 10.0 ** np.arange(-1, 4)}
        fits = [
            (GridSearchCV(SVC(kernel="precomputed"), grid).fit(gram[:n, :n], y), gram)
            for gram in grams([*bags, *new], n)
        ]
        best, gram = max(fits, key=lambda fit: fit[0].best_score_)
        return best.predict(gram[n:, :n])

    return cross_validated(predict, name, load)


JOBS = {
    name: {"ours": partial(ours, name), "grid": partial(grid_search, name)}
    for name in ("musk1", "elephant")
}


def row(results):
    return {
        "accuracy, %": side_by_side(results, "accuracy", ".1f"),
        "warm, s": side_by_side(results, "warm", ".1f"),
        "speed-up": speedup(results, "warm"),
        "cold, s": side_by_side(results, "cold", ".1f"),
        "peak MB": side_by_side(results, "megabytes", ".0f"),
    }
