"""How soon an RBF network on digits 1 and 8 reaches a test half-MSE of 0.008.

All contenders start from the same centres, with their exact weights. Each is first run
to find the fewest steps that reach the goal, and is then timed for just those.
"""

from functools import partial

import numpy as np
from scipy.optimize import minimize
from scoring import side_by_side, speedup
from sklearn.cluster import KMeans
from threadpoolctl import threadpool_limits

SIZE, SIGMA, RIDGE, GOAL = 4, 2.0, 1e-7, 0.008


def digits(load):
    x, y, x_test, y_test = load("usps128")
    for rows, labels in ((x, y), (x_test, y_test)):
        rows = rows[labels != 2]
        yield rows / np.linalg.norm(rows, axis=1, keepdims=True)
        yield (labels[labels != 2] == 8) * 1.0


def ours(training, x, y, start):
    from jaxrk_plus.kern import GaussianKernel
    from jaxrk_plus.models import rbfnet
    from jaxrk_plus.rkhs import FiniteVec

    def train(steps):
        features = FiniteVec(GaussianKernel(SIGMA / 2**0.5), x)
        network = rbfnet.fit(
            features, y, centers=start, ridge=RIDGE, training=training, max_iter=steps
        )
        return (
            np.asarray(network.features.insp_pts),
            np.asarray(network.coef)[:, 0],
            int(network.steps),
        )

    return train


def basis(x, norms, centers):
    return np.exp((2 * x @ centers.T - norms - (centers**2).sum(1)) / SIGMA**2)


def scipy_lbfgs(x, y, start):
    threadpool_limits(1)  # Two threads make its small products ten times slower.

    def objective(p, norms):
        w, centers = p[:SIZE], p[SIZE:].reshape(SIZE, -1)
        h = basis(x, norms, centers)
        residual = (h @ w - y) / len(y)
        pull = h * residual[:, None] * w * (2 / SIGMA**2)
        by_centers = pull.T @ x - pull.sum(0)[:, None] * centers
        value = (len(y) * residual @ residual + RIDGE * p @ p) / 2
        return value, np.append(residual @ h, by_centers) + RIDGE * p

    def train(steps):
        norms = (x**2).sum(1, keepdims=True)
        h = basis(x, norms, start)
        w = np.linalg.solve(h.T @ h + len(y) * RIDGE * np.eye(SIZE), y @ h)
        options = {"maxiter": steps, "ftol": 0, "gtol": 0}
        found = minimize(
            objective, np.append(w, start), (norms,), "L-BFGS-B", True, options=options
        )
        return found.x[SIZE:].reshape(SIZE, -1), found.x[:SIZE], found.nfev

    return train


def prepare(contender, seed, load):
    x, y, x_test, y_test = digits(load)
    train = contender(x, y, KMeans(SIZE, random_state=seed).fit(x).cluster_centers_)

    def judge(result):
        centers, w, evaluations = result
        error = np.mean((basis(x_test, 1, centers) @ w - y_test) ** 2) / 2
        return {"error": float(error), "evaluations": evaluations}

    steps = next(s for s in range(1, 300) if judge(train(s))["error"] <= GOAL)
    return partial(train, steps), judge


JOBS = {
    f"{training}, start {seed}": {
        "ours": partial(prepare, partial(ours, training), seed),
        "SciPy": partial(prepare, scipy_lbfgs, seed),
    }
    for training in ("joint", "two_block")
    for seed in (0, 1)
}


def row(results):
    return {
        "warm, ms": " / ".join(f"{1e3 * r['warm']:.1f}" for r in results.values()),
        "speed-up": speedup(results, "warm"),
        "evaluations": side_by_side(results, "evaluations", ".0f"),
        "test half-MSE": side_by_side(results, "error", ".4f"),
    }
