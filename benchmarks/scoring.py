"""Figures that several cases report."""

import numpy as np


def quality(probabilities, predicted, classes, y):
    right = probabilities[np.arange(len(y)), np.searchsorted(classes, y)]
    return {
        "loss": -float(np.log(right).mean()),
        "error": 100 * np.mean(predicted != y),
    }


def judge_classifier(x, y):
    return lambda m: quality(m.predict_proba(x), m.predict(x), m.classes_, y)


def side_by_side(results, key, form):
    """One figure for each contender, ours first."""
    return " / ".join(format(figures[key], form) for figures in results.values())


def speedup(results, key):
    """How many times faster we are than the fastest peer."""
    best = min(figures[key] for name, figures in results.items() if name != "ours")
    return f"**{best / results['ours'][key]:.1f}x**"
