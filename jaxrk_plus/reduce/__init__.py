"""Reductions: matrix-free linear maps that turn points into RKHS elements.

A list of reductions applies first to last.
"""

from jaxrk_plus.reduce.base import Reduce
from jaxrk_plus.reduce.gather import Repeat, Take, TileView
from jaxrk_plus.reduce.groups import BalancedRed, Kmer, Mean, SparseReduce, Sum
from jaxrk_plus.reduce.linear import (
    Center,
    DecenterOutFeat,
    LinearReduce,
    NoReduce,
    Prefactors,
    Scale,
)

__all__ = [
    "BalancedRed",
    "Center",
    "DecenterOutFeat",
    "Kmer",
    "LinearReduce",
    "Mean",
    "NoReduce",
    "Prefactors",
    "Reduce",
    "Repeat",
    "Scale",
    "SparseReduce",
    "Sum",
    "Take",
    "TileView",
]
