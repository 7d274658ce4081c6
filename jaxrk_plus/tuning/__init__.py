"""Tuning any pytree by the gradient of any loss."""

from jaxrk_plus.tuning.priors import gamma_penalty, log_normal_penalty, sparsity_penalty
from jaxrk_plus.tuning.tuner import History, Tuned, tune

__all__ = [
    "History",
    "Tuned",
    "gamma_penalty",
    "log_normal_penalty",
    "sparsity_penalty",
    "tune",
]
