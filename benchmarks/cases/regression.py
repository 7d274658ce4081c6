"""GPRegressor with one length scale for each column, against three GP libraries."""

import warnings
from functools import partial

import numpy as np
from scipy.optimize import minimize
from scoring import side_by_side

NOISE = 0.1  # Where the peers start, with amplitude 1 and length scales of √d.


def rows(name, count, load):
    x, y, x_test, y_test = load(name)
    return x[:count], y[:count].astype(float), x_test, y_test


def ours(name, count, load):
    from jaxrk_plus import GPRegressor

    x, y, x_test, y_test = rows(name, count, load)

    def judge(model):
        rmse = np.sqrt(np.mean((model.predict(x_test) - y_test) ** 2))
        return {"evidence": model.log_evidence_, "rmse": rmse}

    return lambda: GPRegressor(ard=True, hyperprior=None).fit(x, y), judge


def peer(library, name, count, load):
    """Standardise, and let `library` return its evidence and its predictor."""
    x, y, x_test, y_test = rows(name, count, load)
    fit = library()

    def judge(result):
        predicted = result[1]((x_test - x.mean(0)) / x.std(0)) * y.std() + y.mean()
        rmse = np.sqrt(np.mean((predicted - y_test) ** 2))
        return {"evidence": float(result[0]), "rmse": float(rmse)}

    return lambda: fit((x - x.mean(0)) / x.std(0), (y - y.mean()) / y.std()), judge


def descend(objective, start, bounds=None):
    """L-BFGS-B, stopped once the evidence has settled, well before SciPy's default."""
    options = {"ftol": 1e-6, "maxcor": 30}
    found = minimize(
        objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    return found.x, found.fun


def scikit_learn():
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    warnings.simplefilter("ignore")  # About length scales that reach their bounds.

    def fit(x, y):
        scales = np.full(x.shape[1], np.sqrt(x.shape[1]))
        kernel = 1.0 * kernels.RBF(scales) + kernels.WhiteKernel(NOISE)
        model = GaussianProcessRegressor(kernel, optimizer=descend).fit(x, y)
        return model.log_marginal_likelihood_value_, model.predict

    return fit


def gpytorch():
    import gpytorch as gp
    import torch
    from torch.nn.utils import parameters_to_vector, vector_to_parameters

    torch.set_default_dtype(torch.float64)
    by_cholesky = partial(gp.settings.fast_computations, False, False, False)
    logarithm = partial(gp.constraints.Positive, torch.exp, torch.log)

    class Model(gp.models.ExactGP):
        def __init__(self, x, y):
            noise = gp.likelihoods.GaussianLikelihood(noise_constraint=logarithm())
            super().__init__(x, y, noise)
            rbf = gp.kernels.RBFKernel(x.shape[1], lengthscale_constraint=logarithm())
            self.kernel = gp.kernels.ScaleKernel(
                rbf, outputscale_constraint=logarithm()
            )
            rbf.lengthscale, noise.noise = x.shape[1] ** 0.5, NOISE

        def forward(self, x):
            mean = torch.zeros(len(x))
            return gp.distributions.MultivariateNormal(mean, self.kernel(x))

    def fit(x, y):
        x, y = torch.tensor(x), torch.tensor(y)
        model = Model(x, y)
        evidence = gp.mlls.ExactMarginalLogLikelihood(model.likelihood, model)

        def objective(flat):
            vector_to_parameters(torch.tensor(flat), model.parameters())
            with by_cholesky():
                loss = -len(y) * evidence(model(x), y)
                gradient = torch.autograd.grad(loss, list(model.parameters()))
            return loss.item(), parameters_to_vector(gradient).numpy()

        def predict(points):
            with by_cholesky(), torch.no_grad():
                return model.eval()(torch.tensor(points)).mean.numpy()

        start = parameters_to_vector(model.parameters()).detach().numpy()
        best, loss = descend(objective, start)
        vector_to_parameters(torch.tensor(best), model.parameters())
        return -loss, predict

    return fit


def gpjax():
    import jax

    jax.config.update("jax_enable_x64", True)
    import gpjax as gpx
    import jax.numpy as jnp

    def model(logs):
        kernel = gpx.kernels.RBF(
            lengthscale=jnp.exp(logs[2:]), variance=jnp.exp(logs[0])
        )
        prior = gpx.gps.Prior(kernel=kernel, mean_function=gpx.mean_functions.Zero())
        return prior * gpx.likelihoods.Gaussian(obs_stddev=jnp.exp(logs[1] / 2))

    @jax.jit
    @jax.value_and_grad
    def objective(logs, data):
        return -gpx.objectives.conjugate_mll(model(logs), data)

    def fit(x, y):
        data = gpx.Dataset(X=jnp.asarray(x), y=jnp.asarray(y[:, None]))
        start = np.log([1, NOISE, *np.full(x.shape[1], np.sqrt(x.shape[1]))])
        best, loss = descend(lambda logs: jax.device_get(objective(logs, data)), start)
        return -loss, lambda points: np.asarray(model(best).predict(points, data).mean)

    return fit


SETS = {"concrete": ("concrete", None), "cpuact, 3,000 rows": ("cpuact", 3000)}
JOBS = {
    job: {"ours": partial(ours, *data)}
    | {f.__name__: partial(peer, f, *data) for f in (scikit_learn, gpytorch, gpjax)}
    for job, data in SETS.items()
}


def row(results):
    def lead(key, *names):
        return f"{min(results[n][key] for n in names) / results['ours'][key]:.1f}x"

    return {
        "warm, s": side_by_side(results, "warm", ".2f"),
        "over scikit-learn": f"**{lead('warm', 'scikit_learn')}**",
        "over the faster other": f"**{lead('warm', 'gpytorch', 'gpjax')}**",
        "cold, s": side_by_side(results, "cold", ".1f"),
        "log evidence": side_by_side(results, "evidence", ".1f"),
        "test RMSE": side_by_side(results, "rmse", ".3f"),
        "peak MB": side_by_side(results, "megabytes", ".0f"),
    }
