"""What every vector of RKHS elements can do."""

import abc
import functools
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, Self, TypeVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxrk_plus._arrays import as_finite, is_traced, known_equal
from jaxrk_plus.kern.points import Elements, common_points
from jaxrk_plus.kern.rows import Rows, stacked_rows
from jaxrk_plus.reduce import (
    Center,
    LinearReduce,
    Mean,
    Prefactors,
    Reduce,
    Repeat,
    Scale,
    SparseReduce,
    Sum,
    Take,
)
from jaxrk_plus.reduce.algebra import Added, Chain, transposed_matrix
from jaxrk_plus.reduce.base import apply_all, lengths
from jaxrk_plus.reduce.gather import Gather
from jaxrk_plus.reduce.plan import NARROW, is_pointwise
from jaxrk_plus.rkhs.products import Atoms, inner_products, paired_products
from jaxrk_plus.rkhs.space import DIFFERENT, kernels_in, same_kernel, with_kernels

# Elements that are themselves reduced cost much to pick out, so their tiles are large.
_REDUCED_TILE = 4096

V = TypeVar("V", bound="Vec")


class Vec(Elements):
    r"""A vector of RKHS elements $\phi_i = \sum_j A_{ij}\,\alpha_j$.

    The $\alpha_j$ are its atoms, such as $k(x_j, \cdot)$, and $A$ is the product of its
    reductions. A single element is a vector of length one.

    Vectors of one space add and subtract element by element, and one of length one
    broadcasts. They multiply and divide by a number, or by one for each element.
    """

    reduce: eqx.AbstractVar[Chain]
    # These let a NumPy array or a pandas series multiply a vector.
    __array_ufunc__: ClassVar[None] = None
    __pandas_priority__: ClassVar[int] = 5000

    def __check_init__(self) -> None:
        len(self)  # Raises if some reduction does not fit.

    @property
    @abc.abstractmethod
    def _sources(self) -> tuple:
        """The equally long arrays or vectors whose rows make the atoms."""

    @abc.abstractmethod
    def _over(self, sources: Sequence, reduce: Sequence[Reduce]) -> Self:
        """Return a vector of this space on other sources."""

    @abc.abstractmethod
    def _between(self, first: Sequence, second: Sequence, diag: bool) -> Array:
        """Return the inner products of the atoms of two sets of sources."""

    @property
    @abc.abstractmethod
    def _form(self) -> Hashable:
        """How the space is built from its kernels."""

    @abc.abstractmethod
    def embed(self, points: ArrayLike) -> Self:
        r"""Return the elements $k(z, \cdot)$ of this vector's space at `points`."""

    @property
    def dtype(self) -> jnp.dtype:
        """The precision of everything computed from the vector."""
        return jnp.result_type(*(source.dtype for source in self._sources))

    @property
    def n_atoms(self) -> int:
        """The number of elements before any reduction."""
        return len(self._sources[0])

    @property
    def n_columns(self) -> int:
        """The number of columns in a point."""
        return sum(
            s.n_columns if isinstance(s, Vec) else s.shape[1] for s in self._sources
        )

    @property
    def shape(self) -> tuple[int]:
        """The length, in the form that lets scikit-learn split a vector into folds."""
        return (len(self),)

    def __len__(self) -> int:
        return lengths(self.reduce, self.n_atoms)[-1]

    def __call__(self, points: ArrayLike) -> Float[Array, "len m"]:
        """Evaluate each element at each of the m `points`."""
        return self.inner(self.embed(points))

    def __getitem__(self, index: Any) -> Self:
        """Pick elements by an integer, a slice, integers or a mask."""
        if not is_traced(index):
            index = np.arange(len(self))[index]
        return self.extend_reduce([Take(index.reshape(-1))])

    def __add__(self, other: "Vec") -> Self:
        if not isinstance(other, Vec):
            return NotImplemented
        a, b = _broadcast(self, other)
        base, chains = a._joined(b)
        total = base.extend_reduce([Added(chains)])
        # As plain weights, a sum that is used again and again does not keep doubling.
        short = 0 < len(total) <= NARROW
        return base.extend_reduce([LinearReduce(total.weights())]) if short else total

    def __radd__(self, zero: Any) -> Self:
        return (
            self if isinstance(zero, int) and zero == 0 else NotImplemented
        )  # For sum.

    def __sub__(self, other: "Vec") -> Self:
        return self + -other if isinstance(other, Vec) else NotImplemented

    def __neg__(self) -> Self:
        return self * -1

    def __mul__(self, factor: ArrayLike) -> Self:
        if isinstance(factor, Vec):
            raise TypeError("Multiply two vectors with inner(u, v), or with CombVec.")
        array = as_finite(factor, "The factor")
        if array.size == 1:
            return self.extend_reduce([Scale(array.reshape(()))])
        weighed = self if len(self) != 1 else self.extend_reduce([Repeat(len(array))])
        return weighed.extend_reduce([Prefactors(array)])

    __rmul__ = __mul__

    def __truediv__(self, divisor: ArrayLike) -> Self:
        array = as_finite(divisor, "The divisor")
        if not is_traced(array) and not np.all(array):
            raise ZeroDivisionError("Cannot divide an element by zero.")
        return self * (1 / array)

    def inner(self, other: "Vec | None" = None) -> Float[Array, "len other"]:
        """Return the inner products with the elements of `other`; see `inner`."""
        return inner_products(*self._against(other))

    def diag_inner(self, other: "Vec | None" = None) -> Float[Array, " len"]:
        """Return the diagonal of `inner`: by default, each element's squared norm."""
        if isinstance(other, Vec):
            self, other = _broadcast(self, other)
        return paired_products(*self._against(other))

    def products(self, other: Any, diag: bool) -> tuple[Array, Array, Array]:
        """@private"""
        dots = self.diag_inner(other) if diag else self.inner(other)
        if other is self:
            xx = yy = dots if diag else jnp.diagonal(dots)
        else:
            xx, yy = self.diag_inner(), other.diag_inner()
        return dots, xx if diag else xx[:, None], yy

    def extend_reduce(self, reduce: Sequence[Reduce]) -> Self:
        """Return the vector with more reductions applied."""
        return self._over(self._sources, (*self.reduce, *as_chain(reduce)))

    def combine(self, coef: Float[ArrayLike, "len c"]) -> Self:
        """Return one linear combination of the elements for each column of `coef`."""
        return self.extend_reduce([LinearReduce(np.transpose(coef))])

    def sum(self) -> Self:
        """Return the sum of the elements."""
        return self.extend_reduce([Sum()])

    def mean(self) -> Self:
        """Return the mean of the elements."""
        return self.extend_reduce([Mean()])

    def centered(self) -> Self:
        """Return the elements less their mean."""
        return self.extend_reduce([Center()])

    def normalized(self) -> Self:
        """Return the elements scaled so that the weights of each sum to one."""
        return self / weight_totals(self.reduce, self.n_atoms, self.dtype)

    def updated(self, prefactors: ArrayLike) -> Self:
        """Replace a final `Prefactors` or `LinearReduce`, or else append one.

        Args:
            prefactors: A factor for each element, or a matrix that mixes them.
        """
        *first, last = self.reduce or (None,)
        if isinstance(last, LinearReduce) and np.ndim(prefactors) == 1:
            prefactors = as_finite(prefactors, "prefactors")[None]
        new = (LinearReduce if np.ndim(prefactors) == 2 else Prefactors)(prefactors)
        kept: Any = (
            first if isinstance(last, Prefactors | LinearReduce) else self.reduce
        )
        return self._over(self._sources, (*kept, new))

    def compact(self) -> Self:
        """Return the same elements without the points that picking has left unused."""
        if not (self.reduce and all(isinstance(step, Gather) for step in self.reduce)):
            return self
        index = jnp.arange(self.n_atoms)
        for step in self.reduce:
            index = step.apply(index)
        picked = (source[index] for source in self._sources)
        return self._over(
            [s.compact() if isinstance(s, Vec) else s for s in picked], ()
        )

    def is_cheap(self) -> bool:
        """@private Whether an inner product costs only one value of each kernel."""
        within = (
            s.is_cheap() if isinstance(s, Vec) else not isinstance(s, Rows)
            for s in self._sources
        )
        return all(map(is_pointwise, self.reduce)) and all(within)

    def weights(self) -> Float[Array, "len n"]:
        """Return $A$ as a dense matrix."""
        return transposed_matrix(self.reduce, self.n_atoms, self.dtype).T

    def expect(self, values: Float[ArrayLike, "n *c"]) -> Float[Array, "len *c"]:
        """Return $A$·`values`: each element's weighted sum of a value for each atom."""
        array = as_finite(values, "values")
        if array.shape[:1] != (self.n_atoms,):
            raise ValueError(
                f"values must have {self.n_atoms} rows, but has shape {array.shape}."
            )
        return apply_all(self.reduce, jnp.asarray(array, self.dtype))

    def _in_one_space(self, other: V) -> tuple[Self, V]:
        """Return both vectors holding the very same kernels, or raise."""
        if self._form != other._form:
            raise ValueError(f"{DIFFERENT}: {self._form} and {other._form}.")
        kernels = list(map(same_kernel, kernels_in(self), kernels_in(other)))
        return with_kernels(self, kernels), with_kernels(other, kernels)

    def _shares_atoms(self, other: "Vec") -> bool:
        return all(
            known_equal(a, b) if eqx.is_array(a) and eqx.is_array(b) else a is b
            for a, b in zip(self._sources, other._sources, strict=True)
        )

    def _against(self, other: "Vec | None") -> tuple[Atoms, Chain, Chain | None]:
        if other is None or other is self:
            return self._atoms(None), self.reduce, None
        if not isinstance(other, Vec):
            raise TypeError(
                f"An inner product needs two vectors, but got {type(other).__name__}. "
                "Call a vector to evaluate it at points."
            )
        a, b = self._in_one_space(other)
        return a._atoms(None if self._shares_atoms(other) else b), a.reduce, b.reduce

    def _atoms(self, other: Any) -> Atoms:
        """Let the tiled product see each atom as one point: its number."""
        vectors = [self] if other is None else [self, other]
        dtype = jnp.result_type(*(v.dtype for v in vectors))
        if max(v.n_atoms for v in vectors) > 1 / jnp.finfo(dtype).eps * 2:
            raise ValueError(f"{dtype} cannot number this many elements. Use float64.")
        x, y, *_ = [jnp.arange(v.n_atoms, dtype=dtype)[:, None] for v in vectors] * 2
        bare = [v._over(v._sources, ()) for v in vectors]
        cheap = all(v.is_cheap() for v in bare)
        pairs = _Numbered(*bare)
        return Atoms(
            pairs, x, None if other is None else y, None if cheap else _REDUCED_TILE
        )

    def _joined(self, other: "Vec") -> tuple[Self, tuple[Chain, Chain]]:
        """Return the atoms of both vectors, and the chain that makes each of them."""
        a, b = self._in_one_space(other)
        if self._shares_atoms(other):
            return a._over(a._sources, ()), (a.reduce, b.reduce)
        n, m = a.n_atoms, b.n_atoms
        if (start := b._place_in(a)) is not None:
            sources, starts = a._sources, (0, start)
        elif (start := a._place_in(b)) is not None:
            sources, starts = b._sources, (start, 0)
        else:
            sources, starts = _stacked_sources([a, b]), (0, n)
        return a._over(sources, ()), (
            (Take(starts[0] + np.arange(n)), *a.reduce),
            (Take(starts[1] + np.arange(m)), *b.reduce),
        )

    def _place_in(self, other: "Vec") -> int | None:
        """Where `other` holds these points, if at its start or its end."""
        (own, *more), (others, *_) = self._sources, other._sources
        if (
            more
            or not all(map(eqx.is_array, (own, others)))
            or is_traced((own, others))
        ):
            return None
        for start in (0, max(len(others) - len(own), 0)):
            if np.array_equal(own, np.asarray(others)[start : start + len(own)]):
                return start
        return None


class _Numbered(eqx.Module):
    """A kernel on the numbers of the atoms of two vectors, or of one."""

    first: Vec
    second: Vec | None = None

    def pairwise(self, x: Array, y: Array) -> Array:
        return self._products(x, y, False).astype(x.dtype)

    def paired(self, x: Array, y: Array) -> Array:
        return self._products(x, y, True).astype(x.dtype)

    def _products(self, x: Array, y: Array, diag: bool) -> Array:
        def picked(vector: Vec, numbers: Array) -> list:
            index = jnp.nan_to_num(numbers[:, 0], nan=vector.n_atoms).astype(jnp.int32)
            return [source[index] for source in vector._sources]

        rows = picked(self.first, x)
        if self.second is None:
            columns = rows if y is x else picked(self.first, y)
        else:
            # The kernels are known to be equal, and sharing them spares another check.
            columns = picked(with_kernels(self.second, kernels_in(self.first)), y)
        return self.first._between(rows, columns, diag)


def inner(u: Any, v: Any = None) -> Float[Array, "..."]:
    r"""Return the matrix of inner products $\langle u_i, v_j\rangle = A\,k(X,Y)\,B^T$.

    It is computed in tiles, and so is its gradient: $k(X, Y)$ is never held. Vectors
    on the same points cost half as much. `v` defaults to `u`. For two operators, it is
    their Hilbert-Schmidt inner product.

    Raises:
        ValueError: If the vectors' kernels or columns differ.
    """
    if not hasattr(u, "inner"):
        raise TypeError(f"An inner product needs vectors, but got {type(u).__name__}.")
    return u.inner(v)


def concatenate(vectors: Sequence[V]) -> V:
    """Return the elements of several vectors of one space, one after another."""
    if not (listed := [checked_vector(v, "Each of vectors") for v in vectors]):
        raise ValueError("vectors must hold at least one vector.")
    first, *others = [v for v in listed if len(v)] or listed[:1]
    for other in others:
        first = first._in_one_space(other)[0]
    parts = [first, *(with_kernels(v, kernels_in(first)) for v in others)]
    if not any(v.reduce for v in parts):
        return first._over(_stacked_sources(parts), ())
    if max(map(len, parts)) > NARROW:
        return functools.reduce(_end_to_end, parts)
    # Each element becomes a bag of its own vector's atoms.
    ends = np.cumsum([v.n_atoms for v in parts])
    bags = [
        np.arange(end - v.n_atoms, end)
        for v, end in zip(parts, ends, strict=True)
        for _ in range(len(v))
    ]
    chain = [
        Take(np.concatenate(bags)),
        Prefactors(jnp.concatenate([v.weights().ravel() for v in parts])),
        SparseReduce.from_sizes(np.array([len(bag) for bag in bags]), average=False),
    ]
    return first._over(_stacked_sources(parts), chain)


def _end_to_end(a: V, b: V) -> V:
    base, (first, second) = a._joined(b)
    place = np.arange(len(a) + len(b)) - len(a)
    chains = (
        (*first, Take(np.minimum(place, -1)), Prefactors(place < 0)),
        (*second, Take(np.maximum(place, 0)), Prefactors(place >= 0)),
    )
    return base.extend_reduce([Added(chains)])


def _stacked_sources(vectors: Sequence[Vec]) -> tuple:
    def stacked(*sources: Any) -> Any:
        if isinstance(sources[0], Vec):
            return concatenate(sources)
        if any(isinstance(source, Rows) for source in sources):
            return stacked_rows(sources)
        return jnp.vstack([common_points(sources[0], source)[1] for source in sources])

    return tuple(map(stacked, *(v._sources for v in vectors)))


def checked_vector(vector: V, name: str) -> V:
    """Return `vector`, or raise `TypeError` if it is not one."""
    if not isinstance(vector, Vec):
        raise TypeError(
            f"{name} must be an RKHS vector, such as FiniteVec(kernel, X), but got "
            f"{type(vector).__name__}."
        )
    return vector


def weight_totals(chain: Sequence[Reduce], n: int, dtype: Any) -> Float[Array, " len"]:
    """Return the sum of each element's weights, or raise if one is only rounding."""
    # Sums with random signs measure the size of the weights without forming them.
    signs = np.random.default_rng(0).choice([-1, 1], (n, 3))
    sums = apply_all(chain, np.column_stack([np.ones(n), signs]).astype(dtype))
    if is_traced(sums):
        return sums[:, 0]
    known = np.abs(sums)
    if len(
        zero := np.flatnonzero(
            known[:, 0] <= 8 * np.finfo(dtype).eps * n**0.5 * known.max(1)
        )
    ):
        raise ValueError(
            f"The weights of element {zero[0]} sum to zero, so it cannot be "
            "normalised. It is a difference, or the image of a point far from all "
            "samples."
        )
    return sums[:, 0]


def as_chain(reduce: Sequence[Reduce]) -> Chain:
    """Return a list of reductions as a checked tuple."""
    if isinstance(reduce, Reduce) or not all(isinstance(r, Reduce) for r in reduce):
        raise TypeError(f"reduce must be a list of reductions, but got {reduce!r}.")
    return tuple(reduce)


def _broadcast(a: V, b: Vec) -> tuple[V, Vec]:
    if len(a) == len(b):
        return a, b
    if len(a) == 1:
        return a.extend_reduce([Repeat(len(b))]), b
    if len(b) == 1:
        return a, b.extend_reduce([Repeat(len(a))])
    raise ValueError(
        f"Vectors of lengths {len(a)} and {len(b)} cannot be paired. They must be "
        "equally long, or one must have length 1."
    )
