"""Choosing a kernel: cheaply on a few rows first, then on more."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxrk_plus._arrays import in_dtype
from jaxrk_plus.estimators.candidate import Candidate
from jaxrk_plus.estimators.columns import Columns
from jaxrk_plus.estimators.criterion import Criterion, Expectations
from jaxrk_plus.estimators.hyperprior import default_penalty, precision_barrier
from jaxrk_plus.estimators.neighbours import Neighbours
from jaxrk_plus.estimators.restarts import off_plateau, past_clusters
from jaxrk_plus.estimators.sample import Sample
from jaxrk_plus.tuning import History, tune

FIRST_ROWS = 1024
_MOST_ROWS = 8192
_MOST_FAILURES = 2  # Of solves, before tuning moves on to a finer precision.


class Stage(NamedTuple):
    """One round of tuning.

    Attributes:
        rows: How many rows it uses.
        prepare: Gives its start, from the result of the stage before.
        rehearsal: Whether it only prepares for the next, which has the same parameters.
            It stops early, and keeps to a tight hyperprior.
    """

    rows: int
    prepare: Callable[[Candidate], Candidate] = lambda candidate: candidate
    rehearsal: bool = False


def stages(
    candidate: Candidate, rows: int, refine: Callable | None, chosen: int | None
) -> list[Stage]:
    """Plan the stages for a criterion that costs time in proportion to rows squared.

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
    plan = [Stage(first)] if candidate.tunes_anything() else []
    if refine:
        plan.append(Stage(last, refine))
    elif plan and last > first:
        plan.append(Stage(last))
    return plan


def refined(plan: list[Stage], refine: Callable | None) -> list[Stage]:
    """Have a plan's first stage add the parameters, if there are any to add."""
    return [plan[0]._replace(prepare=refine), *plan[1:]] if refine else plan


class _Found(NamedTuple):
    candidate: Candidate
    loss: float
    history: History
    finished: bool


@dataclass
class Search:
    """Tunes candidates on one sample, for any criterion, and keeps the record.

    Attributes:
        sample: The training rows, with their folds.
        columns: The columns of `sample`.
        raw_columns: The columns as the user holds them.
        hyperprior: `"auto"`, `None`, or a function of the kernel on raw columns.
        expectations: The model's part of the `"auto"` hyperprior.
        criterion: Gives the criterion for some rows and a precision.
        precisions: Lists the precisions to try, for a kernel and a number of rows.
        loss_by_chance: The loss below which the inputs evidently matter.
        report: Called with a line of text after each evaluation.
        history: The `loss`, the `rows` and the `kernel` of each evaluation.
        loss: The criterion, without the hyperprior, at the last stage's best.
        converged: Whether the last stage ended before its limit of evaluations.
    """

    sample: Sample
    columns: Columns
    raw_columns: Columns
    hyperprior: Any
    expectations: Expectations
    criterion: Callable[[Sample, Any], Criterion]
    precisions: Callable[[Any, int], list]
    loss_by_chance: float
    report: Callable[[str], None]
    history: dict[str, list] = field(
        default_factory=lambda: {"loss": [], "rows": [], "kernel": []}
    )
    loss: float = np.nan
    converged: bool = True

    def run(self, candidate: Candidate, plan: list[Stage]) -> Candidate | None:
        """Return the last stage's best candidate, or `None` if none is solvable."""
        origin = candidate
        for number, stage in enumerate(plan):
            start, origin = stage.prepare(candidate), stage.prepare(origin)
            if (best := self._descend(start, stage)) is None:
                return None
            if number == 0 and best.loss > self.loss_by_chance:
                moved = off_plateau(start, self.sample, self.columns, self.expectations)
                best = self._retried(moved, stage, best, self.loss_by_chance)
            if start.can_narrow():
                if number == 0:
                    wider = past_clusters(start, self.sample, self.columns)
                    best = self._retried(wider, stage, best, np.inf)
                if number == 0 and best.loss > self.loss_by_chance:
                    # Structure finer than the first kernel looks like none at all.
                    closer = (start.narrowed(factor) for factor in (0.25, 0.06))
                    best = self._retried(closer, stage, best, self.loss_by_chance)
                best = self._retried(
                    self._finer(origin, stage, best), stage, best, np.inf
                )
            candidate, self.loss = best.candidate, best.loss
            self.converged = best.finished
        return candidate

    def _finer(self, origin: Candidate, stage: Stage, best: _Found) -> list[Candidate]:
        """Return a narrow start if `best` takes for noise what neighbours agree on."""
        if (
            self.sample.repeats is None
            or not self.sample.layout.plain
            or stage.rows < 8
        ):
            return []
        sample = self.sample.subset(stage.rows)
        near = Neighbours.of(sample, self.columns.lengths(origin.damping))
        criterion = self.criterion(sample, np.float64)
        if (
            near.distance > 0
            and criterion.noise(best.candidate.settings, best.loss, sample) > near.noise
        ):
            return [origin.narrowed_to(4 * near.distance)]
        return []

    def _retried(
        self, starts: Iterable[Candidate], stage: Stage, best: _Found, at_most: float
    ) -> _Found:
        """Return the first result from `starts` that is clearly better, or `best`."""
        for start in starts:
            found = self._descend(start, stage)
            if found and found.loss < min(
                at_most, best.loss - max(0.05 * abs(best.loss), 0.01)
            ):
                return found
        return best

    def _descend(self, start: Candidate, stage: Stage) -> _Found | None:
        found, precisions = None, self.precisions(start.on(self.columns), stage.rows)
        for dtype in precisions:
            patience = np.inf if dtype == precisions[-1] else _MOST_FAILURES
            with contextlib.suppress(FloatingPointError):
                found = self._tune(start, stage, dtype, patience)
                start = found.candidate
                if np.isnan(found.history.losses).sum() <= patience:
                    break
        return found

    def _tune(
        self, start: Candidate, stage: Stage, dtype: Any, patience: float
    ) -> _Found:
        sample = self.sample.subset(stage.rows)
        criterion = self.criterion(sample, dtype)
        effective_rows = np.array(criterion.effective_rows(sample))
        sample = sample.padded(dtype)
        options = criterion.stopping(sample)
        hyperprior, expectations = self.hyperprior, self.expectations
        if stage.rehearsal:
            # Few rows would push a parameter onto a plateau that more cannot leave.
            hyperprior, expectations = "auto", expectations._replace(tie=0.5)
            options["atol"] *= 10
        prior = _Prior(
            hyperprior,
            start,
            jax.tree.map(np.array, expectations),
            self.raw_columns,
            effective_rows,
        )

        def report(history: History) -> None:
            loss = history.losses[history.best]
            self.report(f"tuning on {stage.rows} rows, loss {loss:.4f}")
            if np.isnan(history.losses).sum() > patience:
                raise StopIteration

        with jax.enable_x64(dtype == np.float64):
            _, history = tune(
                _objective,
                start,
                args=(criterion, prior, sample, self.columns),
                state=(criterion.first_start(sample), np.zeros((), dtype)),
                frozen=Candidate.frozen,
                first_step=0.4 if self.history["loss"] else 1.0,
                callback=report,
                **options,
            )
        seen = in_dtype(history.params, np.float64)
        self.history["loss"] += history.losses
        self.history["rows"] += [stage.rows] * len(seen)
        self.history["kernel"] += [c.on(self.raw_columns) for c in seen]
        finished = history.converged or len(seen) < options["max_iter"]
        return _Found(seen[history.best], float(history.state[1]), history, finished)


class _Prior(NamedTuple):
    choice: Any
    start: Candidate
    expectations: Expectations
    raw_columns: Columns
    effective_rows: Any


def _objective(
    candidate: Candidate,
    state: tuple[Array, Array],
    criterion: Criterion,
    prior: _Prior,
    sample: Sample,
    columns: Columns,
) -> tuple[Array, tuple[Array, Array]]:
    kernel, settings = candidate.on(columns), candidate.settings
    loss, warm = criterion(sample.features(kernel), settings, sample, state[0])
    penalty: Any
    if prior.choice == "auto":
        penalty = default_penalty(
            candidate, prior.start, kernel, sample, prior.expectations
        )
    else:
        penalty = (
            0.0
            if prior.choice is None
            else prior.choice(candidate.on(prior.raw_columns))
        )
    extra = (penalty + criterion.penalty(settings)) / prior.effective_rows
    # The default hyperprior bounds the kernel, but not the model's own settings.
    if prior.choice != "auto" or settings:
        extra += precision_barrier(kernel, sample, criterion.leeway(settings))
    return loss + extra, (warm, loss)
