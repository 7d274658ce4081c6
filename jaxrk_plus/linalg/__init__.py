"""The tiled kernel product, Gram operators, solvers and their implicit gradients."""

from jaxrk_plus.linalg.distance import (
    squared_distances,
    squared_distances_from_products,
)
from jaxrk_plus.linalg.eigen import leading_eig, leading_eigh
from jaxrk_plus.linalg.factor import (
    Cholesky,
    cholesky,
    rough_whitener,
)
from jaxrk_plus.linalg.gram import (
    Gram,
    LowRankGram,
    MixedGram,
    OffsetGram,
    PerColumnGram,
    StoredGram,
    SumGram,
)
from jaxrk_plus.linalg.implicit import Loss, NewtonSolver, implicit_optimum
from jaxrk_plus.linalg.krylov import Solution, cg, default_tol
from jaxrk_plus.linalg.lowrank import PivotedGram, pivoted_cholesky
from jaxrk_plus.linalg.memory import require_memory
from jaxrk_plus.linalg.precision import einsum, fence, matmul, row_sums, safe_power
from jaxrk_plus.linalg.sides import Dense, Identity, Segments, Side
from jaxrk_plus.linalg.tiles import product, product_diagonal

__all__ = [
    "Cholesky",
    "Dense",
    "Gram",
    "Identity",
    "Loss",
    "LowRankGram",
    "MixedGram",
    "NewtonSolver",
    "OffsetGram",
    "PerColumnGram",
    "PivotedGram",
    "Segments",
    "Side",
    "Solution",
    "StoredGram",
    "SumGram",
    "cg",
    "cholesky",
    "default_tol",
    "einsum",
    "fence",
    "implicit_optimum",
    "leading_eig",
    "leading_eigh",
    "matmul",
    "pivoted_cholesky",
    "product",
    "product_diagonal",
    "require_memory",
    "rough_whitener",
    "row_sums",
    "safe_power",
    "squared_distances",
    "squared_distances_from_products",
]
