"""The ways of choosing Nyström centres, and where conjugate gradients take over."""

from functools import partial

from cases.nystrom import in_core
from scoring import side_by_side


def by_method(method, nystrom, features, y, key, intercept):
    centers = nystrom.choose_centers(key, features, 500, method)
    return nystrom.fit(features, y, centers=centers, ridge=1e-6, intercept=intercept)


def by_solver(solver, count, nystrom, features, y, **options):
    model = nystrom.fit(
        features, y, centers=count, ridge=1e-6, solver=solver, **options
    )
    assert model.converged
    return model


def on_skin(solver, load):
    def fewer_rows(name):
        x, y, *test = load(name)
        return x[:80_000], y[:80_000], *test

    return in_core(partial(by_solver, solver, 6000), "skin", fewer_rows)


METHODS = ("uniform", "pivoted", "leverage", "kmeans")
JOBS = {
    f"{name}, 500 centres": {
        m: partial(in_core, partial(by_method, m), name) for m in METHODS
    }
    for name in ("kin40k", "protein", "california", "cpuact")
} | {
    "skin, 80,000 rows, 6,000 centres": {
        s: partial(on_skin, s) for s in ("direct", "cg")
    }
}


def row(results):
    return {
        "compared": " / ".join(results),
        "warm, s": side_by_side(results, "warm", ".2f"),
        "test RMSE": side_by_side(results, "rmse", ".4f"),
    }
