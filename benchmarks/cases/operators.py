"""Operators and projections, against what scikit-learn and SciPy offer for the job."""

from functools import partial

import numpy as np
from scoring import side_by_side, speedup

SCALE, REGUL = 2.0, 1e-4
GAMMA = 1 / (2 * SCALE**2)


def data(load, n):
    x, y, x_test, y_test = (part.astype("f") for part in load("kin40k"))
    return x[:n], y[:n, None], x_test, y_test[:, None]


def features(points, scale=SCALE):
    from jaxrk_plus.kern import GaussianKernel
    from jaxrk_plus.rkhs import FiniteVec

    return FiniteVec(GaussianKernel(scale), points)


def pca(ours, load):
    from sklearn.decomposition import KernelPCA

    from jaxrk_plus.rkhs import CovOp

    x = data(load, 5000)[0]

    def by_operator():
        centred = features(x).centered()
        return np.asarray(centred.inner(CovOp(centred).eigh(8).functions))

    def by_peer():
        return KernelPCA(
            8, kernel="rbf", gamma=GAMMA, eigen_solver="arpack"
        ).fit_transform(x)

    return by_operator if ours else by_peer, lambda s: {"check": float(s.var(0).sum())}


def conditional_mean(n, rank, ours, load):
    from sklearn.kernel_approximation import Nystroem
    from sklearn.kernel_ridge import KernelRidge
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline

    from jaxrk_plus.rkhs import Cmo

    x, y, x_test, y_test = data(load, n)

    def by_operator():
        return np.asarray(
            Cmo(features(x), features(y), REGUL, rank=rank)(x_test).expect(y)
        )

    peer = KernelRidge(n * REGUL, kernel="rbf", gamma=GAMMA)
    if rank:
        landmarks = Nystroem(gamma=GAMMA, n_components=rank, random_state=0)
        peer = make_pipeline(landmarks, Ridge(n * REGUL, fit_intercept=False))

    def judge(predicted):
        return {
            "check": float(np.sqrt(np.mean((predicted.ravel() - y_test.ravel()) ** 2)))
        }

    return by_operator if ours else lambda: peer.fit(x, y).predict(x_test), judge


def projection(ours, load):
    from scipy.optimize import nnls

    grid = np.linspace(-4, 4, 500)[:, None]
    weights = np.sin(np.linspace(1, 5, 100) * grid) + 0.5
    gram = np.exp(-((grid - grid.T) ** 2) / (2 * 0.3**2))

    def by_operator():
        return np.asarray(features(grid, 0.3).combine(weights).pos_proj().weights())

    def by_peer():
        root = np.linalg.cholesky(gram + 1e-8 * np.eye(500)).T
        return np.array([nnls(root, root @ a, maxiter=10**5)[0] for a in weights.T])

    def judge(found):
        gaps = found - weights.T
        return {"check": float(np.sqrt(np.sum(gaps @ gram * gaps, 1)).mean())}

    return by_operator if ours else by_peer, judge


CASES = {
    "kernel PCA, 8 of 5,000; variance": pca,
    "`Cmo`, 5,000 rows; test RMSE": partial(conditional_mean, 5000, None),
    "`Cmo`, 36,000 rows at rank 500; test RMSE": partial(conditional_mean, 36_000, 500),
    "`pos_proj`, 100 elements on 500 points; distance": projection,
}
JOBS = {
    name: {"ours": partial(case, True), "peer": partial(case, False)}
    for name, case in CASES.items()
}


def row(results):
    return {
        "warm, s": side_by_side(results, "warm", ".2f"),
        "speed-up": speedup(results, "warm"),
        "cold, s": side_by_side(results, "cold", ".1f"),
        "quality": side_by_side(results, "check", ".4f"),
        "peak MB": side_by_side(results, "megabytes", ".0f"),
    }
