"""KernelLogisticRegression with more to tune, or more rows."""

from functools import partial

from scoring import judge_classifier


def ours(name, settings, load):
    from jaxrk_plus import KernelLogisticRegression

    x, y, *test = load(name)
    return lambda: KernelLogisticRegression(**settings).fit(x, y), judge_classifier(
        *test
    )


JOBS = {
    "satimage, `per_class=True`": {
        "ours": partial(ours, "satimage", {"per_class": True})
    },
    "satimage, `tune_rows=4435`": {
        "ours": partial(ours, "satimage", {"tune_rows": 4435})
    },
    "spam, `ard=True`": {"ours": partial(ours, "spam", {"ard": True})},
}


def row(results):
    figures = results["ours"]
    return {
        "warm, s": f"{figures['warm']:.1f}",
        "cold, s": f"{figures['cold']:.1f}",
        "test log loss": f"{figures['loss']:.3f}",
        "test error, %": f"{figures['error']:.2f}",
        "peak MB": f"{figures['megabytes']:.0f}",
    }
