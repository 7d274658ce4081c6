"""SVMClassifier at a fixed C and kernel, against libsvm and oneDAL."""

from functools import partial

import numpy as np
from scoring import side_by_side, speedup

C = 10.0
TASKS = {
    "usps, odd and even": ("usps", lambda y: y % 2),
    "letter, halves": ("letter", lambda y: y // 13),
    "spam": ("spam", np.asarray),
    "skin": ("skin", np.asarray),
    "usps": ("usps", np.asarray),
    "letter": ("letter", np.asarray),
    "satimage": ("satimage", np.asarray),
}


def ours(width):
    from jaxrk_plus import SVMClassifier
    from jaxrk_plus.kern import GaussianKernel

    kernel = GaussianKernel(np.sqrt(width / 2))
    return SVMClassifier(kernel, C=C, tune=False, probability=False)


def libsvm(width):
    from sklearn.svm import SVC

    return SVC(C=C, gamma=1 / width, cache_size=2000)


def onedal(dtype, width):
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer
    from sklearnex.svm import SVC

    cast = FunctionTransformer(lambda x: x.astype(dtype, copy=False))
    return make_pipeline(cast, SVC(C=C, gamma=1 / width, cache_size=2000))


def prepare(make, task, step, load):
    name, relabel = TASKS[task]
    x, y, x_test, y_test = load(name)
    x, x_test = ((a - x.mean(0)) / x.std(0) for a in (x, x_test))
    model, y, y_test = make(x.shape[1]), relabel(y), relabel(y_test)

    def error(predicted):
        return {"error": 100 * np.mean(predicted != y_test)}

    if step == "fit":
        return lambda: model.fit(x, y), lambda model: error(model.predict(x_test))
    model.fit(x, y)
    return lambda: model.predict(x_test), error


CONTENDERS = {
    "ours": ours,
    "libsvm": libsvm,
    "oneDAL": partial(onedal, np.float64),
    "oneDAL in float32": partial(onedal, np.float32),
}
JOBS = {
    f"{step}: {task}": {
        name: partial(prepare, make, task, step) for name, make in CONTENDERS.items()
    }
    for step in ("fit", "predict")
    for task in TASKS
}


def row(results):
    return {
        "warm, s": side_by_side(results, "warm", ".3f"),
        "speed-up": speedup(results, "warm"),
        "our cold, s": f"{results['ours']['cold']:.1f}",
        "test error, %": side_by_side(results, "error", ".2f"),
        "our peak MB": f"{results['ours']['megabytes']:.0f}",
    }
