"""A kernel matrix times a vector, at n = 16,384 in float32."""

from functools import partial

import numpy as np
from scoring import speedup

N = 16_384


def inputs(kind, d, symmetric):
    rng = np.random.default_rng(0)
    x, y = (rng.normal(size=(2, N, d)) / np.sqrt(d)).astype("f")
    y, v = x if symmetric else y, rng.normal(size=(N, 1)).astype("f")

    def judge(result):
        s = np.linalg.norm(x[:20, None].astype(float) - y, axis=2)
        wanted = np.exp(-s if kind == "Laplace" else -(s**2) / 2) @ v
        return {
            "error": float(np.abs(result[:20] - wanted).max() / np.abs(wanted).max())
        }

    return x, y, v, judge


def ours(kind, d, symmetric, load):
    from jaxrk_plus import kern
    from jaxrk_plus.rkhs import FiniteVec, inner

    x, y, v, judge = inputs(kind, d, symmetric)
    kernel = getattr(kern, f"{kind}Kernel")(1.0)

    def call():
        return np.asarray(inner(FiniteVec(kernel, x), FiniteVec(kernel, y).combine(v)))

    return call, judge


def products_alone(kind, d, symmetric, load):
    """The same tiles with the kernel replaced by the bare matrix product."""
    from jaxrk_plus.linalg import Dense, product

    x, y, v, _ = inputs(kind, d, symmetric)

    def dots(a, b):
        return a @ b.T

    other = None if symmetric else y
    return lambda: np.asarray(product(dots, x, other, right=Dense(v))), lambda _: {}


def keops(kind, d, symmetric, load):
    from pykeops.numpy import LazyTensor

    x, y, v, judge = inputs(kind, d, symmetric)

    def call():
        squared = LazyTensor(x[:, None]).sqdist(LazyTensor(y[None]))
        return (-squared.sqrt() if kind == "Laplace" else -0.5 * squared).exp() @ v

    return call, judge


def scikit_learn(kind, d, symmetric, load):
    from sklearn.metrics.pairwise import euclidean_distances, rbf_kernel

    x, y, v, judge = inputs(kind, d, symmetric)

    def block(rows):
        if kind == "Laplace":
            return np.exp(-euclidean_distances(rows, y))
        return rbf_kernel(rows, y, gamma=0.5)

    # Blocks of 256 rows are its fastest, and far faster than the whole matrix.
    return lambda: np.vstack([block(rows) @ v for rows in np.split(x, N // 256)]), judge


def job(kind, d, symmetric):
    peers = {"KeOps": keops} if d < 256 else {"products alone": products_alone}
    contenders = {"ours": ours, "scikit-learn": scikit_learn} | peers
    name = f"{kind}, d = {d}, k(X, {'X' if symmetric else 'Y'})"
    return name, {k: partial(f, kind, d, symmetric) for k, f in contenders.items()}


JOBS = dict(
    [
        job("Gaussian", d, symmetric)
        for symmetric in (True, False)
        for d in (3, 16, 64, 256)
    ]
    + [job("Laplace", 16, True)]
)


def row(results):
    alone = results.pop("products alone", None)
    ours = results["ours"]

    def per_entry(name):
        return f"{results[name]['warm'] / N**2 * 1e9:.2f}" if name in results else "–"

    return {name: per_entry(name) for name in ("ours", "KeOps", "scikit-learn")} | {
        "speed-up": speedup(results, "warm"),
        "over its products": (
            f"**{ours['warm'] / alone['warm']:.2f}x**" if alone else "–"
        ),
        "cold, s": f"{ours['cold']:.2f}",
        "relative error": f"{ours['error']:.0e}",
        "peak MB": f"{ours['megabytes']:.0f}",
    }
