"""Choosing a kernel: cheaply on a few rows first, then on more."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxrk_plus.estimators.candidate import Candidate
from jaxrk_plus.estimators.columns import Columns
from jaxrk_plus.estimators.hyperprior import default_penalty, precision_barrier
from jaxrk_plus.estimators.sample import Sample, in_dtype
from jaxrk_plus.tuning import History, tune

# (features, sample, warm start) -> (mean held-out loss, next warm start)
Criterion = Callable[[Any, Sample, Array], tuple[Array, Array]]

FIRST_ROWS = 1024
_MOST_ROWS = 8192


def stages(
    candidate: Candidate, rows: int, refine: Callable | None, chosen: int | None
) -> list[tuple[int, Callable]]:
    """List each stage's rows, and how it gets its start from the stage before.

    Args:
        candidate: The starting point.
        rows: The number of training rows.
        refine: Gives a candidate many more parameters, if that is wanted.
        chosen: The most rows to use, if the user says.
    """
    # Two or three parameters barely move with more rows, so spend on them only in
    # proportion to what the final fit costs anyway.
    usual = FIRST_ROWS if rows < 6 * FIRST_ROWS else min(rows, _MOST_ROWS) // 2
    last = min(rows, chosen or (_MOST_ROWS if refine else usual))
    first = min(last, FIRST_ROWS)
    plan: list[tuple[int, Callable]] = (
        [(first, lambda c: c)] if candidate.free_names() else []
    )
    if refine or (plan and last > first):
        plan.append((last, refine or (lambda c: c)))
    return plan


class Found(NamedTuple):
    """The best candidate of one run, and whether failing solves cut the run short."""

    candidate: Candidate
    cv_loss: float
    blocked: bool


@dataclass
class Search:
    """Tunes candidates on one sample, for any criterion, and keeps the record.

    Attributes:
        sample: The training rows, with their folds.
        columns: The columns of `sample`.
        raw_columns: The columns as the user holds them.
        hyperprior: `"auto"`, `None`, or a function of the kernel on raw columns.
        report: Called with a line of text after each evaluation.
        history: The `loss`, the `rows` and the `kernel` of each evaluation.
        cv_loss: The criterion, without the hyperprior, at the last stage's best.
    """

    sample: Sample
    columns: Columns
    raw_columns: Columns
    hyperprior: Any
    report: Callable[[str], None]
    history: dict[str, list] = field(
        default_factory=lambda: {"loss": [], "rows": [], "kernel": []}
    )
    cv_loss: float = np.nan

    def run(
        self, start: Candidate, rows: int, criterion: Criterion, dtype: Any
    ) -> Found:
        """Tune the free parameters of `start` on `rows` rows."""
        sample = self.sample.subset(rows)
        weights = sample.weights / sample.weights.max()
        effective_rows = np.array(weights.sum() ** 2 / (weights**2).sum())
        sample = sample.padded(dtype)
        args = start, sample, self.columns, self.raw_columns, effective_rows

        def report(history: History) -> None:
            self.report(
                f"tuning on {rows} rows, loss {history.losses[history.best]:.4f}"
            )

        with jax.enable_x64(dtype == np.float64):
            _, history = tune(
                _objective,
                start,
                args=(criterion, self.hyperprior, *args),
                state=(np.zeros_like(sample.targets), np.zeros((), dtype)),
                frozen=Candidate.frozen,
                tol=1e-4 if dtype == np.float64 else 1e-3,
                first_step=0.4 if self.history["loss"] else 1.0,
                max_iter=100,
                callback=report,
            )
        seen = in_dtype(history.params, np.float64)
        self.history["loss"] += history.losses
        self.history["rows"] += [rows] * len(seen)
        self.history["kernel"] += [c.on(self.raw_columns) for c in seen]
        failures = int(np.isnan(history.losses).sum())
        return Found(seen[history.best], float(history.state[1]), failures > 2)


def _objective(
    candidate: Candidate,
    state: tuple[Array, Array],
    criterion: Criterion,
    hyperprior: Any,
    start: Candidate,
    sample: Sample,
    columns: Columns,
    raw_columns: Columns,
    effective_rows: Array,
) -> tuple[Array, tuple[Array, Array]]:
    kernel = candidate.on(columns)
    loss, warm = criterion(sample.features(kernel), sample, state[0])
    if hyperprior == "auto":
        extra = default_penalty(candidate, start, kernel, sample) / effective_rows
    else:
        own = 0.0 if hyperprior is None else hyperprior(candidate.on(raw_columns))
        extra = own / effective_rows + precision_barrier(kernel, sample)
    return loss + extra, (warm, loss)
