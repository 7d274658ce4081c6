"""How classes are split into two-class problems, and the model that results."""

from dataclasses import replace
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxrk_plus._arrays import bucket
from jaxrk_plus.linalg import Gram, StoredGram
from jaxrk_plus.rkhs import Expansion, Vec
from jaxrk_plus.rkhs.expansion import as_queries

WHOLE = 1024  # Up to this many rows are one working set.
_FEW_PAIRS = 32

Scheme = Literal["binary", "ovo", "ovr"]


class Problems(eqx.Module):
    """Two-class problems, each padded to one length with signs of zero.

    Attributes:
        rows: The training rows of each.
        columns: For each of those, the column of `SupportVectorModel.coef` it fills.
        signs: Their labels in that problem.
        subsets: Whether a problem has only some of the rows.
    """

    rows: Int[Array, "p m"]
    columns: Int[Array, "p m"]
    signs: Int[Array, "p m"]
    subsets: bool = eqx.field(static=True)

    @classmethod
    def of(
        cls, labels: Array, classes: int, scheme: Scheme, largest: int
    ) -> "Problems":
        """Split `labels`, where -1 is no class and none has over `largest` rows."""
        if scheme == "ovo":
            pairs = np.column_stack(np.triu_indices(classes, 1))
            rows = by_class(labels, classes, largest)[pairs].reshape(len(pairs), -1)
            signs = (rows >= 0) * np.repeat([1, -1], largest)
            return cls(
                rows, jnp.asarray(np.repeat(pairs[:, ::-1], largest, 1)), signs, True
            )
        positive = np.arange(classes)[:, None] if scheme == "ovr" else np.ones((1, 1))
        signs = jnp.where(labels == positive, 1, -1) * (labels >= 0)
        columns, rows = jnp.indices(signs.shape)
        return cls(rows, columns, signs, False)

    def part_of(self, gram: Gram) -> Gram:
        """For a single problem, return the Gram matrix of its rows."""
        if not self.subsets:
            return gram
        part = gram.take(jnp.maximum(self.rows, 0))
        return StoredGram(part.dense()) if len(self.rows) <= WHOLE else part

    def gathered(
        self, values: Float[Array, "p m"], shape: tuple
    ) -> Float[Array, "n k"]:
        """Arrange a value for each row of each problem like `coef`."""
        kept = jnp.where(self.signs == 0, 0, values)
        return jnp.zeros(shape, values.dtype).at[self.rows, self.columns].add(kept)


def by_class(labels: Int[Array, " n"], classes: int, size: int) -> Int[Array, "c size"]:
    """List each class's rows, padded with -1."""
    rows = jax.vmap(lambda c: jnp.flatnonzero(labels == c, size=size, fill_value=-1))
    return rows(jnp.arange(classes))


class SupportVectorModel(Expansion):
    """A fitted model. Call it on points or on a vector for the scores.

    Two classes have one score, which is positive for the second, and no axis for it.
    One-against-all has a score for each class. One-against-one has a score for each
    pair (0, 1), (0, 2), ..., (1, 2), ..., which is positive for the first of the pair.

    Attributes:
        coef: yα, with one column for two classes. Otherwise a row's column c belongs to
            the problem of class c against all, or against the row's own class.
        bias: The bias of each problem.
        margins: y times each training row's score, arranged like `coef`.
        objective: ½αᵀQα - Σα for each problem.
        gap: The largest KKT gap, on a freshly computed gradient.
        noise: The largest rounding error in that gradient.
        converged: Whether both are within `tol`. If not, derivatives are NaN.
        steps: The pairs of variables moved, in all the problems.
        scheme: `"binary"`, `"ovr"` or `"ovo"`.
    """

    features: Vec
    margins: Float[Array, "n k"]
    objective: Float[Array, " p"]
    gap: Float[Array, ""]
    noise: Float[Array, ""]
    converged: Bool[Array, ""]
    steps: Int[Array, ""]
    scheme: Scheme = eqx.field(static=True)
    _members: Int[Array, "c m"] | None  # Of each class, for one-against-one.

    def __call__(self, inputs: Any) -> Float[Array, "m *p"]:
        if self._members is None:
            scores = super().__call__(inputs)
            return scores[:, 0] if self.scheme == "binary" else scores
        return _pairwise(self, as_queries(self.features, inputs))

    def class_scores(self, inputs: ArrayLike | Vec) -> Float[Array, "m c"]:
        """Return a score for each class; the best is the prediction.

        For one-against-one it is the votes, plus under a third that breaks ties.
        """
        scores = self(inputs)
        if self.scheme != "ovo":
            return jnp.stack([-scores, scores], 1) / 2 if scores.ndim == 1 else scores
        margins = against_each(scores, self.coef.shape[1])
        # A score of exactly zero is a vote for the first of the pair.
        later = np.triu(np.ones(margins.shape[1:], bool), 1)
        votes, total = jnp.where(later, margins >= 0, margins > 0).sum(2), margins.sum(
            2
        )
        return votes + total / (3 * (1 + jnp.abs(total)))

    def compact(self) -> "SupportVectorModel":
        """Return the model on its support vectors alone. It does not work under `jit`.

        A few are repeated with no weight, so that similar models share their programs.
        """
        coef, margins, members = jax.device_get(
            (self.coef, self.margins, self._members)
        )
        used = coef.any(1)
        kept, size = np.flatnonzero(used), bucket(max(used.sum(), 1))
        if members is not None:
            place = np.append(np.where(used, np.cumsum(used) - 1, -1), -1)
            members = -np.sort(-place[members], 1)
            members = members[:, : bucket(max((members >= 0).sum(1).max(), 1))]
        rows, real = np.resize(kept, size), (np.arange(size) < len(kept))[:, None]
        return replace(
            self,
            features=_picked(self.features, rows),
            coef=coef[rows] * real,
            margins=margins[rows] * real,
            _members=members,
        )


def against_each(scores: Any, classes: int) -> Any:
    """Turn pairwise scores, (m, p), into each class's against each other, (m, c, c)."""
    place = np.zeros((classes, classes), np.int32)
    place[np.triu_indices(classes, 1)] = np.arange(scores.shape[1])
    order = np.arange(classes, dtype=np.int32)
    return scores[:, place + place.T] * np.sign(order - order[:, None]).astype(np.int8)


@eqx.filter_jit
def _picked(features: Vec, rows: Any) -> Vec:
    return features[rows].compact()


@eqx.filter_jit
def _pairwise(model: SupportVectorModel, queries: Vec) -> Array:
    """Each support vector meets each query once, whatever problems it serves."""
    members: Any = model._members
    first, second = np.triu_indices(len(members), 1)
    if len(first) <= max(_FEW_PAIRS, model.features.n_columns // 4):
        # Then a column of zeros costs less than padding the classes to one size.
        n, classes = model.coef.shape
        rows = jnp.where(members < 0, n, members)
        own = (
            jnp.zeros((n, classes), bool)
            .at[rows, np.c_[:classes]]
            .set(True, mode="drop")
        )
        coef = (
            own[:, first] * model.coef[:, second]
            + own[:, second] * model.coef[:, first]
        )
        return queries.inner(model.features.combine(coef)) + model.bias

    def from_class(rows: Array) -> Array:
        coef = model.coef[rows] * (rows >= 0)[:, None]
        return model.features[jnp.maximum(rows, 0)].combine(coef).inner(queries)

    parts = lax.map(from_class, members)
    return (parts[first, second] + parts[second, first]).T + model.bias
