"""Reductions: matrix-free linear maps that turn points into RKHS elements.

A list of reductions applies first to last.
"""

from jaxrk_plus.reduce.base import Reduce
from jaxrk_plus.reduce.groups import BalancedRed, Mean, SparseReduce, Sum
from jaxrk_plus.reduce.linear import (
    Center,
    LinearReduce,
    NoReduce,
    Prefactors,
    Scale,
    Take,
)

__all__ = [
    "BalancedRed",
    "Center",
    "LinearReduce",
    "Mean",
    "NoReduce",
    "Prefactors",
    "Reduce",
    "Scale",
    "SparseReduce",
    "Sum",
    "Take",
]
