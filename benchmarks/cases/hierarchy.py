"""Flat against hierarchical logistic regression on news20."""

from functools import partial

import numpy as np
from scoring import judge_classifier, side_by_side


def ours(every, load, **settings):
    from jaxrk_plus import KernelLogisticRegression
    from jaxrk_plus.kern import LinearKernel
    from jaxrk_plus.models import Hierarchy

    x, y, x_test, y_test = load("news20")
    rows = np.argsort(y, kind="stable")[::every]
    tree = Hierarchy.from_paths(np.unique(y))

    def judge(model):
        chances = model.predict_proba(x_test)
        figures = judge_classifier(x_test, y_test)(model)
        for rule, loss in (("likeliest", None), ("cautious", tree.loss)):
            scores = tree.scores(y_test, chances, loss)._asdict()
            figures |= {f"{rule} {name}": value for name, value in scores.items()}
        return figures

    model = KernelLogisticRegression(LinearKernel(), **settings)
    return lambda: model.fit(x[rows], y[rows]), judge


JOBS = {
    f"{rows}, {name}": {"ours": partial(ours, every, **settings)}
    for rows, every in {"all rows": 1, "a tenth": 10}.items()
    for name, settings in {
        "flat": {},
        "by level": {"hierarchy": "."},
        "by node": {"hierarchy": ".", "node_variances": "node"},
    }.items()
}


def row(results):
    figures = results["ours"]
    return {
        name.replace("_", " "): " / ".join(
            f"{figures[f'{rule} {name}']:.3f}" for rule in ("likeliest", "cautious")
        )
        for name in ("accuracy", "parent_accuracy", "precision", "taxonomy_loss")
    } | {
        "test log loss": side_by_side(results, "loss", ".3f"),
        "warm, s": side_by_side(results, "warm", ".1f"),
    }
