"""SVMClassifier() against the grid-searched SVC, and its two multiclass schemes."""

from functools import partial

from cases.tuned import grid_search, row
from scoring import judge_classifier

__all__ = ["JOBS", "row"]


def ours(name, multiclass, load):
    from jaxrk_plus import SVMClassifier

    x, y, *test = load(name)
    return lambda: SVMClassifier(multiclass=multiclass).fit(x, y), judge_classifier(
        *test
    )


JOBS = {
    name: {"ours": partial(ours, name, "ovo"), "grid": partial(grid_search, name)}
    for name in ("satimage", "spam", "vowel", "pima")
} | {
    f"{name}, against one-against-all": {
        "ours": partial(ours, name, "ovo"),
        "ovr": partial(ours, name, "ovr"),
    }
    for name in ("satimage", "vowel")
}
