"""The Nyström path, one fit and the tuned estimator, against Nystroem and Ridge."""

from functools import partial

import numpy as np
from scoring import side_by_side

RIDGES = 10.0 ** -np.arange(11)
CENTERS = 2000


def standardized(name, load):
    x, y, x_test, y_test = load(name)
    mean, deviation = x.mean(0), x.std(0)
    return (x - mean) / deviation, y.astype(float), (x_test - mean) / deviation, y_test


def judge(x_test, y_test):
    return lambda f: {"rmse": float(np.sqrt(np.mean((f(x_test) - y_test) ** 2)))}


def in_core(run, name, load):
    """Give `run` the rows under the kernel that scikit-learn has by default."""
    import jax

    from jaxrk_plus.kern import GaussianKernel
    from jaxrk_plus.models import nystrom
    from jaxrk_plus.rkhs import FiniteVec

    jax.config.update("jax_enable_x64", True)
    x, y, *test = standardized(name, load)
    kernel, options = GaussianKernel(np.sqrt(x.shape[1] / 2)), {
        "intercept": True,
        "key": jax.random.key(0),
    }
    return lambda: jax.block_until_ready(
        run(nystrom, FiniteVec(kernel, x), y, **options)
    ), judge(*test)


def whole_path(nystrom, features, y, **options):
    sizes = np.arange(1, 101) * CENTERS // 100
    return nystrom.path(features, y, sizes=sizes, ridges=RIDGES, **options).model


def one_fit(nystrom, features, y, **options):
    return nystrom.fit(features, y, centers=CENTERS, ridge=1e-6, **options)


def tuned(name, load):
    from jaxrk_plus import NystromRegressor

    x, y, *test = load(name)
    return lambda: NystromRegressor(ard=True).fit(x, y).predict, judge(*test)


def scikit_learn(search, name, load):
    from sklearn.kernel_approximation import Nystroem
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import train_test_split
    from sklearn.pipeline import make_pipeline

    x, y, *test = standardized(name, load)

    def model(size, ridge, x, y):
        steps = Nystroem(n_components=size, random_state=0), Ridge(
            len(x) * ridge, copy_X=False
        )
        return make_pipeline(*steps).fit(x, y).predict

    def grid():
        x_fit, x_held, y_fit, y_held = train_test_split(
            x, y, test_size=0.2, random_state=0
        )
        sizes, copies = np.arange(1, 11) * CENTERS // 10, np.tile(y_fit[:, None], 11)
        held = [model(size, RIDGES, x_fit, copies)(x_held) for size in sizes]
        errors = ((np.array(held) - y_held[:, None]) ** 2).mean(1)
        i, j = np.unravel_index(errors.argmin(), errors.shape)
        return model(sizes[i], RIDGES[j], x, y)

    return grid if search else lambda: model(CENTERS, 1e-6, x, y), judge(*test)


def product(name, load):
    kernel = np.random.default_rng(0).random((len(load(name)[1]), CENTERS))
    return lambda: kernel.T @ kernel, lambda _: {"rmse": np.nan}


def many_rows(n, load):
    from jaxrk_plus import NystromRegressor
    from jaxrk_plus.kern import GaussianKernel

    x = np.random.default_rng(0).normal(size=(n + 1000, 10))
    y = np.sin(x[:, :3].sum(1))
    model = NystromRegressor(
        GaussianKernel(3.0), n_centers=CENTERS, ridge=1e-6, tune=False
    )
    return lambda: model.fit(x[:n], y[:n]).predict, judge(x[n:], y[n:])


def on(name):
    grid = {"peer": partial(scikit_learn, True, name)}
    if name not in ("kin40k", "protein"):
        return {"ours": partial(tuned, name)} | grid
    return {
        "ours": partial(tuned, name),
        "path": partial(in_core, whole_path, name),
    } | grid


JOBS = (
    {name: on(name) for name in ("kin40k", "protein", "california", "pumadyn32nm")}
    | {
        f"one fit, {name}": {
            "ours": partial(in_core, one_fit, name),
            "product": partial(product, name),
            "peer": partial(scikit_learn, False, name),
        }
        for name in ("kin40k", "protein")
    }
    | {f"{n:,} rows": {"ours": partial(many_rows, n)} for n in (250_000, 1_000_000)}
)


def row(results):
    models = {name: figures for name, figures in results.items() if name != "product"}
    peer = results.get("peer", {}).get("warm")
    leads = [
        f"**{peer / f['warm']:.1f}x**"
        for name, f in models.items()
        if peer and name != "peer"
    ]
    product = results.get("product", {}).get("warm")
    return {
        "warm, s": side_by_side(models, "warm", ".1f"),
        "speed-up": " / ".join(leads) or "–",
        "over KᵀK": f"**{results['ours']['warm'] / product:.2f}x**" if product else "–",
        "cold, s": side_by_side(models, "cold", ".1f"),
        "test RMSE": side_by_side(models, "rmse", ".4f"),
        "peak MB": side_by_side(models, "megabytes", ".0f"),
    }
