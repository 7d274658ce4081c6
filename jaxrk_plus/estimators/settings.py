"""Checks of the estimators' settings, one for each name that any of them takes."""

from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np

from jaxrk_plus.kern import Kernel
from jaxrk_plus.models import Hierarchy


def _flag(value: Any) -> bool:
    return isinstance(value, bool | np.bool_)


def _one_of(value: Any, *names: str) -> bool:
    return isinstance(value, str) and value in names


def _auto(value: Any) -> bool:
    return _one_of(value, "auto")


def _count(value: Any, least: int) -> bool:
    return isinstance(value, Integral) and not _flag(value) and int(value) >= least


def _size(value: Any) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < np.inf


def _each(value: Any, allowed: Callable[[Any], bool]) -> bool:
    return (
        np.ndim(value) <= 1
        and np.size(value) > 0
        and all(map(allowed, np.ravel(value).tolist()))
    )


def _splits(value: Any) -> bool:
    splits = hasattr(value, "split") or isinstance(value, Iterable)
    return splits and not isinstance(value, str)


_RULES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "kernel": (
        "None, 'precomputed' or a kernel, such as GaussianKernel()",
        lambda v: v is None or isinstance(v, Kernel) or _one_of(v, "precomputed"),
    ),
    "tune": ("'auto', True or False", lambda v: _auto(v) or _flag(v)),
    "ard": ("True or False", _flag),
    "per_class": ("True or False", _flag),
    "hyperprior": (
        "'auto', None or a function of the kernel",
        lambda v: _auto(v) or v is None or callable(v),
    ),
    "hierarchy": (
        "None, a separator, paths, a dict or a Hierarchy",
        lambda v: v is None or isinstance(v, Iterable | Hierarchy),
    ),
    "node_variances": ("'level' or 'node'", lambda v: _one_of(v, "level", "node")),
    "mixing": (
        "None, 'learn' or a matrix",
        lambda v: v is None or _one_of(v, "learn") or np.ndim(v) == 2,
    ),
    "rank": (
        "'auto', None or a positive count",
        lambda v: _auto(v) or v is None or _count(v, 1),
    ),
    "keep_diagonal": ("True or False", _flag),
    "cv": ("two or more folds, or a splitter", lambda v: _count(v, 2) or _splits(v)),
    "tune_rows": ("None or a count above 1", lambda v: v is None or _count(v, 2)),
    "class_weight": (
        "None, 'balanced' or a dict from labels to weights that are not negative",
        lambda v: (
            all(map(_size, v.values()))
            if isinstance(v, dict)
            else v in (None, "balanced")
        ),
    ),
    "bias_variance": ("a number that is not negative", _size),
    "noise": ("None or a number that is not negative", lambda v: v is None or _size(v)),
    "normalize_y": ("True or False", _flag),
    "criterion": (
        "'auto', 'evidence', 'loo' or 'cv'",
        lambda v: v in ("auto", "evidence", "loo", "cv"),
    ),
    "inference": (
        "'laplace', 'ep' or 'mcmc'",
        lambda v: v in ("laplace", "ep", "mcmc"),
    ),
    "link": (
        "None, 'logit', 'probit' or 'softmax'",
        lambda v: v in (None, "logit", "probit", "softmax"),
    ),
    "inducing": (
        "'auto', None or a positive count",
        lambda v: _auto(v) or v is None or _count(v, 1),
    ),
    "n_chains": ("two or more", lambda v: _count(v, 2)),
    "n_steps": ("a count of 128 or more", lambda v: _count(v, 128)),
    "C": (
        "None or a positive number",
        lambda v: v is None or (isinstance(v, Real) and float(v) > 0),
    ),
    "multiclass": ("'ovo' or 'ovr'", lambda v: v in ("ovo", "ovr")),
    "probability": ("True or False", _flag),
    "solver": ("'decomposition' or 'qp'", lambda v: v in ("decomposition", "qp")),
    "working_set": (
        "None or an even count",
        lambda v: v is None or (_count(v, 2) and v % 2 == 0),
    ),
    "training": (
        "'two_block', 'joint' or 'fixed'",
        lambda v: v in ("two_block", "joint", "fixed"),
    ),
    "learn_width": ("True or False", _flag),
    "optimizer": (
        "None or an optax optimiser",
        lambda v: v is None or hasattr(v, "init"),
    ),
    "n_centers": (
        "None, a positive count or several",
        lambda v: v is None or _each(v, lambda m: _count(m, 1)),
    ),
    "ridge": (
        "None, a number that is not negative, or several",
        lambda v: v is None or _each(v, _size),
    ),
    "centers": (
        "'uniform', 'pivoted', 'leverage', 'kmeans' or the centres",
        lambda v: (
            v in ("uniform", "pivoted", "leverage", "kmeans")
            if isinstance(v, str)
            else hasattr(v, "__len__")
        ),
    ),
    "error": (
        "'rmse', 'misclassification' or a function",
        lambda v: v in ("rmse", "misclassification") or callable(v),
    ),
    "stopping": (
        "None, 'simple', 'averaged', 'median', 'linear' or a function",
        lambda v: v in (None, "simple", "averaged", "median", "linear") or callable(v),
    ),
    "fit_intercept": ("True or False", _flag),
    "training_error": ("True or False", _flag),
    "refit": ("True or False", _flag),
    "dtype": (
        "None, 'float32' or 'float64'",
        lambda v: v in (None, "float32", "float64", np.float32, np.float64),
    ),
    "tol": ("None or a positive number", lambda v: v is None or (_size(v) and v > 0)),
    "max_iter": ("a positive count", lambda v: _count(v, 1)),
    "random_state": (
        "None, a seed that is not negative, or a NumPy generator",
        lambda v: v is None
        or _count(v, 0)
        or isinstance(v, np.random.RandomState | np.random.Generator),
    ),
    "verbose": (
        "'auto', True or False",
        lambda v: _auto(v) or _flag(v) or _count(v, 0),
    ),
}


def check_settings(settings: dict[str, Any]) -> None:
    """Raise `ValueError`, naming the setting, if one is not allowed."""
    for name, (wanted, allowed) in _RULES.items():
        if name in settings and not allowed(value := settings[name]):
            raise ValueError(f"{name} must be {wanted}, but got {value!r}.")
