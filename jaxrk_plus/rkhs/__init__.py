"""Vectors of RKHS elements, their inner products and their Gram operators."""

from jaxrk_plus.rkhs.expansion import Expansion
from jaxrk_plus.rkhs.gram import TiledGram, gram_operator
from jaxrk_plus.rkhs.vector import FiniteVec, inner

__all__ = ["Expansion", "FiniteVec", "TiledGram", "gram_operator", "inner"]
