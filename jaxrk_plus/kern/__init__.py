"""Kernels. Call one on points for a Gram matrix; add, multiply and scale them."""

from jaxrk_plus.kern.base import Kernel, ProductKernel, ScaledKernel, SumKernel
from jaxrk_plus.kern.checks import check_kernel
from jaxrk_plus.kern.dot import DotProductKernel, LinearKernel, PolynomialKernel
from jaxrk_plus.kern.function import FunctionKernel
from jaxrk_plus.kern.periodic import PeriodicKernel
from jaxrk_plus.kern.stationary import (
    GaussianKernel,
    LaplaceKernel,
    MaternKernel,
    StationaryKernel,
)

__all__ = [
    "DotProductKernel",
    "FunctionKernel",
    "GaussianKernel",
    "Kernel",
    "LaplaceKernel",
    "LinearKernel",
    "MaternKernel",
    "PeriodicKernel",
    "PolynomialKernel",
    "ProductKernel",
    "ScaledKernel",
    "StationaryKernel",
    "SumKernel",
    "check_kernel",
]
