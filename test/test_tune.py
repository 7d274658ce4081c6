import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

from jaxrk_plus import tune
from jaxrk_plus.constraints import Frozen, Interval, Positive, PositiveDefinite
from jaxrk_plus.kern import GaussianKernel, PolynomialKernel
from jaxrk_plus.tuning import gamma_penalty, log_normal_penalty

pytestmark = pytest.mark.usefixtures("x64")


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def test_lbfgs_needs_about_as_few_evaluations_as_scipy():
    start = np.linspace(-1.2, 0.5, 6)
    best, history = tune(rosenbrock, start, tol=1e-12)
    oracle = optimize.minimize(
        optimize.rosen, start, jac=optimize.rosen_der, method="L-BFGS-B"
    )
    assert history.converged
    assert_allclose(best, 1, atol=1e-3)
    assert len(history.losses) < 2 * oracle.nfev
    assert history.losses[history.best] == min(history.losses)


def test_a_distant_minimum_and_a_plateau_are_both_reached():
    assert_allclose(tune(lambda x: (x - 1e4) ** 2, 0.0).params, 1e4, 1e-4)
    assert_allclose(tune(lambda x: 2 - jnp.exp(-(x**2) / 2), 4.0).params, 0, atol=1e-2)


def test_constraints_hold_at_every_step():
    target = np.array([[2.0, -1.9], [-1.9, 2.0]])

    def loss(p):
        matrix = jnp.sum((p["matrix"] - target) ** 2)
        return (p["rate"] + 1) ** 2 + (p["share"] - 3) ** 2 + matrix + p["kept"][0]

    start = {
        "rate": Positive(1.0),
        "share": Interval(1.0, 0.5, 2.0),
        "matrix": PositiveDefinite(np.eye(2)),
        "kept": Frozen([0.1, GaussianKernel(2.0)]),
        "count": 3,
    }
    best, history = tune(loss, start, tol=1e-9)
    for p in history.params:
        assert p["rate"] > 0 and 0.5 <= p["share"] <= 2
        assert np.linalg.eigvalsh(p["matrix"])[0] > 0
    assert_allclose([best["rate"], best["share"]], [0, 2], atol=1e-3)
    assert_allclose(best["matrix"], target, atol=1e-3)
    assert best["kept"][0] == 0.1 and best["count"] == 3


def test_kernels_keep_frozen_and_boundary_parameters(rng):
    x = rng.normal(size=(8, 2))

    def make(amplitude, scale):
        return amplitude * GaussianKernel(scale) + PolynomialKernel(2, 0.0)

    target = make(3.0, [0.5, 2.0])(x)
    best, _ = tune(
        lambda kernel: jnp.sum((kernel(x) - target) ** 2),
        make(3.0, [1.0, 1.0]),
        frozen=lambda kernel: kernel.left.amplitude,
        tol=1e-10,
    )
    assert_allclose(best.left.kernel.length_scale, [0.5, 2.0], 1e-4)
    assert best.left.amplitude == 3 and best.right.offset == 0


def test_an_equinox_network_is_a_pytree_like_any_other(rng):
    x = rng.normal(size=(20, 2))
    net = eqx.nn.MLP(2, "scalar", 8, 1, jnp.tanh, key=jax.random.key(0))
    _, history = tune(lambda net: jnp.mean((jax.vmap(net)(x) - x[:, 0]) ** 2), net)
    assert min(history.losses) < 1e-3 * history.losses[0]


@pytest.mark.parametrize(
    "optimizer", [None, optax.sgd(0.9), optax.adam(0.3), optax.lbfgs()]
)
def test_any_optimiser_steps_back_from_nan(optimizer):
    def loss(x):
        return jnp.where(x > 1.2, jnp.nan, (x - 1) ** 2 + 1)

    best, history = tune(loss, 0.5, optimizer=optimizer, max_iter=400)
    assert history.converged
    assert_allclose(best, 1, atol=1e-2)


def test_a_wall_of_nan_or_a_cap_is_not_convergence():
    best, history = tune(lambda x: jnp.where(x > 1, jnp.nan, 5 - x), 0.0)
    assert not history.converged and 0.99 < best <= 1
    _, history = tune(rosenbrock, np.zeros(4), max_iter=3)
    assert not history.converged and len(history.losses) == 3


def test_state_comes_from_the_best_evaluation():
    def loss(x, state):
        return (x - 0.1) ** 2, (x, state[0])

    seen = []
    tune(
        loss,
        0.0,
        state=(np.array(9.0), np.array(9.0)),
        callback=lambda h: seen.append(h.state),
    )
    # The second evaluation, at 1, is worse; the third starts from the first.
    assert_allclose(seen[:3], [(0, 9), (0, 9), (0.1, 0)], atol=1e-12)


def test_new_data_does_not_recompile(compilations):
    def loss(x, target):
        return jnp.sum((x - target) ** 2)

    tune(loss, 0.0, args=(np.ones(3),))
    before = len(compilations)
    assert_allclose(tune(loss, 1.0, args=(np.arange(3.0) * 2,)).params, 2)
    assert len(compilations) == before > 0


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        (-1.0, FloatingPointError, "starting values"),
        (1, ValueError, "nothing to tune"),
        ({"rate": Positive(-1.0)}, ValueError, "rate.* must be positive"),
    ],
)
def test_bad_starts_name_their_cause(params, error, message):
    with pytest.raises(error, match=message):
        tune(jnp.sqrt, params)


def test_penalties_are_log_densities_of_the_logarithm():
    values = np.array([0.5, 3.0])
    for penalty, prior in (
        (lambda v: gamma_penalty(v, 2.0, 0.5), stats.gamma(2.0, scale=2.0)),
        (lambda v: log_normal_penalty(v, 2.0, 0.7), stats.lognorm(0.7, scale=2.0)),
    ):
        wanted = np.diff(-prior.logpdf(values) - np.log(values))[0]
        assert_allclose(penalty(values[1]) - penalty(values[0]), wanted)
