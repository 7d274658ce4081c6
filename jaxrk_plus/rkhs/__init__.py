"""Vectors of RKHS elements, their inner products, and operators between them."""

from jaxrk_plus.rkhs.bags import embed_bags
from jaxrk_plus.rkhs.base import Vec, concatenate, inner
from jaxrk_plus.rkhs.combined import CombVec
from jaxrk_plus.rkhs.conditional import Cdo, Cmo, koopman, perron_frobenius
from jaxrk_plus.rkhs.covariance import CovOp, CrossCovOp, regul_schedule
from jaxrk_plus.rkhs.expansion import Expansion
from jaxrk_plus.rkhs.gram import gram_operator
from jaxrk_plus.rkhs.metric import distances, median_distance
from jaxrk_plus.rkhs.operator import ComplexVec, Eigenpairs, FiniteOp
from jaxrk_plus.rkhs.subsets import InducingSet, herd, inducing_set
from jaxrk_plus.rkhs.tiled import TiledGram
from jaxrk_plus.rkhs.vector import FiniteVec, precomputed

__all__ = [
    "Cdo",
    "Cmo",
    "CombVec",
    "ComplexVec",
    "CovOp",
    "CrossCovOp",
    "Eigenpairs",
    "Expansion",
    "FiniteOp",
    "FiniteVec",
    "InducingSet",
    "TiledGram",
    "Vec",
    "concatenate",
    "distances",
    "embed_bags",
    "gram_operator",
    "herd",
    "inducing_set",
    "inner",
    "koopman",
    "median_distance",
    "perron_frobenius",
    "precomputed",
    "regul_schedule",
]
