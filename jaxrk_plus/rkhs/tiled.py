"""A Gram operator that holds only its vector."""

from jaxtyping import Array, Float, Int

from jaxrk_plus.linalg import Gram
from jaxrk_plus.rkhs.base import Vec


class TiledGram(Gram):
    """The Gram matrix of `vector`, recomputed in tiles for each product."""

    vector: Vec

    def apply(self, v: Float[Array, "n c"]) -> Float[Array, "n c"]:
        return self.vector.inner(self.vector.combine(v))

    def diag(self) -> Float[Array, " n"]:
        return self.vector.diag_inner()

    def columns(self, index: Int[Array, " r"]) -> Float[Array, "n r"]:
        return self.vector.inner(self.vector[index])

    def block(
        self, rows: Int[Array, " q"], columns: Int[Array, " r"]
    ) -> Float[Array, "q r"]:
        return self.vector[rows].inner(self.vector[columns])

    def take(self, index: Int[Array, " r"]) -> "TiledGram":
        return TiledGram(self.vector[index].compact())

    def dense(self) -> Float[Array, "n n"]:
        return self.vector.inner()
