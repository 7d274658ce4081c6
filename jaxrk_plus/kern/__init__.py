"""Kernels. Call one on points for a Gram matrix; add, multiply and scale them."""

from jaxrk_plus.kern.base import Kernel, ProductKernel, ScaledKernel, SumKernel
from jaxrk_plus.kern.checks import check_kernel
from jaxrk_plus.kern.composed import ColumnKernel, FeatureMapKernel, NestedKernel
from jaxrk_plus.kern.density import DensityKernel, GenGaussKernel
from jaxrk_plus.kern.dot import (
    ArcSineKernel,
    DotProductKernel,
    LinearKernel,
    PolynomialKernel,
)
from jaxrk_plus.kern.function import FunctionKernel
from jaxrk_plus.kern.periodic import PeriodicKernel
from jaxrk_plus.kern.rows import SparseRows
from jaxrk_plus.kern.stationary import (
    GaussianKernel,
    LaplaceKernel,
    MaternKernel,
    SpikeKernel,
    StationaryKernel,
)
from jaxrk_plus.kern.table import TableKernel

__all__ = [
    "ArcSineKernel",
    "ColumnKernel",
    "DensityKernel",
    "DotProductKernel",
    "FeatureMapKernel",
    "FunctionKernel",
    "GaussianKernel",
    "GenGaussKernel",
    "Kernel",
    "LaplaceKernel",
    "LinearKernel",
    "MaternKernel",
    "NestedKernel",
    "PeriodicKernel",
    "PolynomialKernel",
    "ProductKernel",
    "ScaledKernel",
    "SparseRows",
    "SpikeKernel",
    "StationaryKernel",
    "SumKernel",
    "TableKernel",
    "check_kernel",
]
