"""Fitting logistic regression, and its held-out loss."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxrk_plus.linalg import (
    Gram,
    matmul,
)
from jaxrk_plus.models.folds import Folds, as_folds
from jaxrk_plus.models.klr.problem import Problem, Solver, read_problem
from jaxrk_plus.models.mode import Mode, find_mode, step_without
from jaxrk_plus.models.preconditioners import (
    exact_inverse,
)
from jaxrk_plus.models.softmax import SoftmaxLoss, softmax
from jaxrk_plus.rkhs import Expansion
from jaxrk_plus.rkhs.expansion import MixedExpansion
from jaxrk_plus.rkhs.gram import (
    Features,
    Storage,
    as_seen_by,
)


class LogisticModel(Expansion):
    """A fitted model. Call it on points or on a vector for the class scores.

    Attributes:
        mixing: The mixing matrix, or `None`.
        scores: The scores of the training rows.
        objective: Φ.
        converged: Whether `tol` was met. If not, derivatives of the model are NaN.
        stalled: Whether more steps would not help, because of `noise` or a kernel
            that is not positive semidefinite.
        steps: Newton steps taken.
        residual: How far the last step moved any score u, relative to 1 + |u|.
        noise: The rounding error in the scores, on the same scale. A fit fails if it
            exceeds both `tol` and ten times the default `tol`.
    """

    mixing: Float[Array, "c p"] | None
    scores: Float[Array, "n c"]
    objective: Float[Array, ""]
    converged: Bool[Array, ""]
    stalled: Bool[Array, ""]
    steps: Int[Array, ""]
    residual: Float[Array, ""]
    noise: Float[Array, ""]

    def __call__(self, inputs: ArrayLike | Features) -> Float[Array, "m c"]:
        return self.expansion()(inputs)

    def expansion(self) -> Expansion:
        """Return the part of the model that predictions need."""
        if self.mixing is None:
            return Expansion(self.features, self.coef, self.bias)
        coef = matmul(self.coef, self.mixing)
        if isinstance(self.features, tuple):
            return MixedExpansion(self.features, coef, self.bias, self.mixing)
        return Expansion(self.features, matmul(coef, self.mixing.T), self.bias)

    def predict_proba(self, inputs: ArrayLike | Features) -> Float[Array, "m c"]:
        """Return the class probabilities."""
        return softmax(self(inputs))


class CrossValidation(NamedTuple):
    """The result of `cross_validate`.

    Attributes:
        loss: The weighted mean held-out log loss; NaN if any solve failed.
        scores: For each fold, the scores of every row under that fold's model.
        model: The model fitted on all rows.
    """

    loss: Float[Array, ""]
    scores: Float[Array, "q n c"]
    model: LogisticModel


def fit(
    features: Features | Gram,
    y: ArrayLike,
    *,
    n_classes: int | None = None,
    sample_weight: ArrayLike | None = None,
    bias_variance: ArrayLike = 16.0,
    mixing: Float[ArrayLike, "c p"] | None = None,
    rank: int | None = None,
    keep_diagonal: bool = False,
    tol: ArrayLike | None = None,
    max_iter: ArrayLike = 100,
    solver: Solver = "pcg",
    gram: Gram | Storage = "auto",
    start: Float[ArrayLike, "n c"] | None = None,
) -> LogisticModel:
    """Fit by Newton's method with preconditioned conjugate gradients.

    A fit takes one or two hundred products with the Gram matrix. The result is
    differentiable in the features, soft labels, weights, `bias_variance` and `mixing`.

    Args:
        features: A vector of n elements, or a list of one for each class or column of
            `mixing`. Or only a Gram operator; the model then takes kernel matrices.
        y: Class numbers from 0, shaped (n,); or probabilities, shaped (n, c).
        n_classes: The number of classes, if `y` is traced or misses the last class.
        sample_weight: A weight of k equals k copies of the row; 0 leaves it out.
        bias_variance: σ², the prior variance of a class's bias: one number, one for
            each class, or their covariance matrix.
        mixing: The matrix B that makes the c class scores of p independent functions,
            such as a `Hierarchy`'s.
        rank: Approximate each kernel at this rank, by `linalg.pivoted_cholesky`.
        keep_diagonal: Whether that approximation keeps the true diagonal.
        tol: Stop when a step moves no score u by more than `tol`·(1 + |u|). By default
            1e-3 in float32 and 1e-7 in float64.
        max_iter: The most Newton steps.
        solver: How to solve each Newton system. `"cg"` has no preconditioner: it
            compiles sooner, and is as quick up to a thousand rows or so. `"exact"`
            factorises, in O(cn³) time, and pays only at extreme amplitudes.
        gram: How to hold the Gram matrix (see `jaxrk_plus.rkhs.gram_operator`), or an
            operator to use in its place, such as a low-rank approximation.
        start: Coefficients to start from, such as another fit's `coef`.
    """
    return _fit(read_problem(**locals()))


def cross_validate(
    features: Features | Gram,
    y: ArrayLike,
    folds: Folds | ArrayLike = 5,
    *,
    key: PRNGKeyArray | None = None,
    refit: bool = False,
    **options: Any,
) -> CrossValidation:
    """Fit on all rows, then score each fold's rows as if they had been left out.

    Args:
        features: As for `fit`.
        y: As for `fit`.
        folds: A `Folds`, a fold label for each row, or a number of random folds.
        key: The source of random folds.
        refit: Whether to fit each fold to convergence. By default each takes one
            Newton step from the full fit, which is close and several times cheaper.
        **options: Any option of `fit`.
    """
    problem = read_problem(features, y, **(fit.__kwdefaults__ | options))  # type: ignore[operator]
    return _cross_validate(problem, as_folds(folds, len(problem.counts), key), refit)


def cv_loss(
    features: Features | Gram,
    y: ArrayLike,
    folds: Folds | ArrayLike = 5,
    *,
    penalize_norm: bool = False,
    **options: Any,
) -> Float[Array, ""]:
    r"""Return the cross-validated log loss $\Psi$, or NaN if a solve failed.

    Its gradient costs two more batches of solves, however many parameters there are.

    Args:
        features: As for `fit`.
        y: As for `fit`.
        folds: As for `cross_validate`.
        penalize_norm: Whether to add $\alpha^T\tilde K\alpha / 2n$, with $n$ the
            total weight.
        **options: Any option of `cross_validate` or `fit`.
    """
    loss, _, model = cross_validate(features, y, folds, **options)
    if not penalize_norm:
        return loss
    weights = options.get("sample_weight")
    total = len(model.coef) if weights is None else jnp.asarray(weights).sum()
    return loss + jnp.sum(model.coef * model.scores) / (2 * total)


def _model(problem: Problem, prior: Any, mode: Mode) -> LogisticModel:
    penalty = jnp.sum(mode.coef * mode.scores) / 2
    kernel = prior.gram if problem.mixing is None else prior.gram.gram
    return LogisticModel(
        features=as_seen_by(kernel, problem.features),
        coef=mode.coef,
        bias=prior.bias(mode.coef),
        mixing=problem.mixing,
        scores=mode.scores,
        objective=SoftmaxLoss(problem.counts).value(mode.scores) + penalty,
        converged=mode.converged,
        stalled=mode.stalled,
        steps=mode.steps,
        residual=mode.change,
        noise=mode.noise,
    )


@eqx.filter_jit
def _fit(problem: Problem) -> LogisticModel:
    gram, loss = problem.prior(), SoftmaxLoss(problem.counts)
    mode, _ = find_mode(gram, loss, problem.start, problem.settings)
    return _model(problem, gram, mode)


@eqx.filter_jit
def _cross_validate(problem: Problem, folds: Folds, refit: bool) -> CrossValidation:
    gram, loss, settings = (
        problem.prior(),
        SoftmaxLoss(problem.counts),
        problem.settings,
    )
    mode, solver = find_mode(gram, loss, problem.start, settings)

    def fold(train: Any, test: Any) -> tuple[Array, Array, Array]:
        if refit:
            own, _ = find_mode(
                gram, loss.on(train), mode.coef * train[:, None], settings
            )
            scores, ok = own.scores, own.converged
        else:
            own_solver = solver
            if settings.invert is exact_inverse:
                curvature = loss.on(train).curvature(mode.scores)
                own_solver = settings.solver(gram, curvature, settings.tol)
            scores, ok = step_without(gram, loss, mode, own_solver, train)
        return scores, loss.on(test).value(scores), ok

    scores, losses, ok = jax.vmap(fold)(folds.train, folds.test)
    held_out = jnp.sum(folds.test * problem.counts.sum(1))
    failure = jnp.where(mode.converged & ok.all(), 0, jnp.nan)
    return CrossValidation(
        losses.sum() / held_out + failure, scores, _model(problem, gram, mode)
    )
