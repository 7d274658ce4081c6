"""Laplace's method and EP against MCMC, for the probit model at the kernel EP likes."""

from functools import partial

import numpy as np
from scoring import quality, side_by_side

STEPS = {"crabs": 4096, "ionosphere": 4096, "usps, 3 and 5": 16384}


def rows(name, load):
    if name != "usps, 3 and 5":
        return load(name)
    x, y, x_test, y_test = load("usps")
    train, test = np.isin(y, (3, 5)), np.isin(y_test, (3, 5))
    return x[train], y[train] // 5, x_test[test], y_test[test] // 5


def prepare(name, inference, load):
    from jaxrk_plus import GPClassifier

    x, y, x_test, y_test = rows(name, load)
    kernel = GPClassifier(inference="ep").fit(x, y).kernel_
    model = GPClassifier(kernel, inference=inference, link="probit", tune=False)

    def judge(model):
        p = model.predict_proba(x_test)
        figures = quality(p, p.argmax(1), model.classes_, y_test)
        figures |= {f"p{i}": value for i, value in enumerate(p[:, 1])}
        return figures | {"evidence": model.log_evidence_} | (model.diagnostics_ or {})

    return lambda: model.set_params(n_chains=4, n_steps=STEPS[name]).fit(x, y), judge


JOBS = {
    name: {
        method: partial(prepare, name, method) for method in ("laplace", "ep", "mcmc")
    }
    for name in STEPS
}


def row(results):
    truth = results["mcmc"]
    gaps = [
        np.abs([results[method][key] - truth[key] for key in truth if key[0] == "p"])
        for method in ("laplace", "ep")
    ]
    return {
        "log evidence": side_by_side(results, "evidence", ".2f")
        + f" ± {truth['log_evidence_error']:.2f}",
        "mean gap to MCMC": " / ".join(f"{gap.mean():.3f}" for gap in gaps),
        "largest gap": " / ".join(f"{gap.max():.3f}" for gap in gaps),
        "test log loss": side_by_side(results, "loss", ".3f"),
        "worst R̂": f"{truth['r_hat']:.2f}",
    }
