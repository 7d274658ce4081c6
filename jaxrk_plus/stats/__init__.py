"""Distances between distributions, and tests of equality and of independence."""

from jaxrk_plus.stats.independence import hsic, hsic_test
from jaxrk_plus.stats.mmd import mmd2, mmd_power, witness
from jaxrk_plus.stats.permutation import PermutationResult
from jaxrk_plus.stats.two_sample import mmd_test

__all__ = [
    "PermutationResult",
    "hsic",
    "hsic_test",
    "mmd2",
    "mmd_power",
    "mmd_test",
    "witness",
]
