"""Classes arranged in a tree: what they share, and what it costs to confuse them."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxrk_plus._arrays import as_finite, is_traced

Path = tuple[Hashable, ...]


class TreeScores(NamedTuple):
    """How well some predictions respect a hierarchy.

    Attributes:
        accuracy: The share of rows whose class is predicted.
        parent_accuracy: The share whose predicted class has the right parent. A class
            just below the root counts as its own.
        precision: The mean of 1 over the rank of the true class.
        taxonomy_loss: The mean of half the distance, in the tree, to the true class.
    """

    accuracy: float
    parent_accuracy: float
    precision: float
    taxonomy_loss: float


@dataclass(frozen=True)
class Hierarchy:
    """A tree of classes. A class's score sums a function for each node above it.

    >>> tree = Hierarchy.from_paths(["comp.mac", "comp.pc", "sci.med"])
    >>> tree.nodes[:3], tree.loss[0].tolist()
    ((('comp',), ('sci',), ('comp', 'mac')), [0.0, 1.0, 2.0])

    Attributes:
        labels: The classes, in the order of their numbers.
        paths: For each, the names of the nodes from below the root down to it.
    """

    labels: tuple[Hashable, ...]
    paths: tuple[Path, ...]

    def __post_init__(self) -> None:
        if len(self.labels) < 2 or len(self.labels) != len(self.paths):
            raise ValueError("A hierarchy needs two or more classes, each with a path.")
        for kind, items in (("class", self.labels), ("path", self.paths)):
            if len(set(items)) < len(items):
                twice = next(item for item in items if items.count(item) > 1)
                raise ValueError(f"The hierarchy has the {kind} {twice!r} twice.")
        if () in self.paths:
            raise ValueError(
                "Each class in a hierarchy needs a path that is not empty."
            )

    @classmethod
    def from_paths(cls, paths: Iterable | Mapping, separator: str = ".") -> Self:
        """Read paths such as `"comp.sys.mac"` or `("comp", "sys", "mac")`.

        Args:
            paths: One for each class, which is also its label; or a dict from labels.
            separator: What divides a path that is text.
        """
        if not isinstance(paths, Mapping):
            pairs = [(path, path) for path in map(_plain, paths)]
        else:
            pairs = [(_plain(label), _plain(path)) for label, path in paths.items()]

        def names(path: Any) -> Path:
            if isinstance(path, str):
                return tuple(path.split(separator))
            return path if isinstance(path, tuple) else (path,)

        return cls(tuple(k for k, _ in pairs), tuple(names(p) for _, p in pairs))

    @classmethod
    def from_tree(cls, tree: Mapping | Sequence) -> Self:
        """Read dicts from nodes to what is below them, ending in lists of classes.

        A list may hold dicts too, as in `["fish", {"mammal": ["cat", "dog"]}]`.
        """

        def walk(node: Any, above: Path) -> list[Path]:
            if isinstance(node, Mapping):
                return [p for k, v in node.items() for p in walk(v, (*above, k))]
            if isinstance(node, Iterable) and not isinstance(node, str):
                below = [path for child in node for path in walk(child, above)]
                return below or [above]
            return [above if node is None else (*above, _plain(node))]

        paths = tuple(path for path in walk(tree, ()) if path)
        return cls(tuple(path[-1] for path in paths), paths)

    @classmethod
    def from_parents(cls, parents: Mapping) -> Self:
        """Read a dict from each node to its parent. The classes are its leaves."""

        def path(node: Hashable) -> Path:
            names: Path = ()
            while parents.get(node) is not None:
                if node in names:
                    raise ValueError(f"The node {node!r} is its own ancestor.")
                names, node = (node, *names), parents[node]
            return (node, *names)

        paths = {node: path(node) for node in parents}
        inner = set(parents.values())
        one_root = len({names[0] for names in paths.values()}) == 1
        return cls.from_paths(
            {k: names[one_root:] for k, names in paths.items() if k not in inner}
        )

    def over(self, classes: Iterable) -> Self:
        """Return the tree of these labels or class numbers, in this order."""
        wanted = list(map(_plain, classes))
        known: dict = dict(zip(self.labels, self.paths, strict=True))
        if not any(label in known for label in wanted):
            known = dict(enumerate(self.paths))
        if missing := [label for label in wanted if label not in known]:
            raise ValueError(
                f"The hierarchy has no class {missing[0]!r}; it has {self.labels}."
            )
        return type(self)(tuple(wanted), tuple(known[label] for label in wanted))

    @property
    def nodes(self) -> tuple[Path, ...]:
        """The path of every node but the root, level by level."""
        found = (path[: k + 1] for path in self.paths for k in range(len(path)))
        return tuple(sorted(dict.fromkeys(found), key=len))

    @property
    def levels(self) -> Int[np.ndarray, " p"]:
        """The level of each of `nodes`, from 0 just below the root."""
        return np.array([len(node) - 1 for node in self.nodes])

    @property
    def ancestors(self) -> Float[np.ndarray, "c p"]:
        """For each class, ones at the `nodes` on its path."""
        number = {node: j for j, node in enumerate(self.nodes)}
        matrix = np.zeros((len(self.paths), len(number)))
        for row, path in zip(matrix, self.paths, strict=True):
            row[[number[path[: k + 1]] for k in range(len(path))]] = 1
        return matrix

    @property
    def loss(self) -> Float[np.ndarray, "c c"]:
        """The taxonomy loss: half the number of edges between two classes."""
        shared = self.ancestors @ self.ancestors.T
        return np.add.outer(np.diag(shared), np.diag(shared)) / 2 - shared

    def mixing(self, variances: ArrayLike = 1.0) -> Float[Array, "c p"]:
        """Return the `mixing` of `jaxrk_plus.models.klr.fit` for one shared kernel.

        Args:
            variances: The amplitude at each of `nodes`, at each level, or at all.
        """
        values, levels = as_finite(variances, "variances"), self.levels
        if values.shape == (levels.max() + 1,):
            values = values[levels]
        if values.shape not in ((), levels.shape):
            raise ValueError(
                f"variances must be one number, one for each of {levels.max() + 1} "
                f"levels or one for each of {len(levels)} nodes, not {values.shape}."
            )
        if not is_traced(values) and np.any(np.asarray(values) < 0):
            raise ValueError(f"variances may not be negative, but got {variances}.")
        root = jnp.sqrt(values)
        return self.ancestors.astype(root.dtype) * root

    def scores(
        self, y: Iterable, probabilities: ArrayLike, loss: ArrayLike | None = None
    ) -> TreeScores:
        """Score the likeliest classes or, given a `loss`, those of least expected loss.

        Args:
            y: The true labels, or their numbers.
            probabilities: A row for each, with a column for each of `labels`.
            loss: As for `expected_losses`; for example, this tree's own `loss`.
        """
        given = list(map(_plain, y))
        number: dict = {label: j for j, label in enumerate(self.labels)}
        if not any(label in number for label in given):
            number = {j: j for j in range(len(self.labels))}
        if stray := set(given) - set(number):
            raise ValueError(f"y holds {stray}, but the classes are {self.labels}.")
        chances = np.asarray(as_finite(probabilities, "probabilities"))
        if chances.shape != (wanted := (len(given), len(self.labels))):
            raise ValueError(
                f"probabilities must have shape {wanted}, not {chances.shape}."
            )
        costs = -chances if loss is None else expected_losses(chances, loss)
        order, true = costs.argsort(1, "stable"), np.array([number[v] for v in given])
        best, parents = order[:, 0], [path[:-1] or path for path in self.paths]
        pairs = zip(best, true, strict=True)
        return TreeScores(
            float(np.mean(best == true)),
            float(np.mean([parents[a] == parents[b] for a, b in pairs])),
            float(np.mean(1 / (1 + np.argmax(order == true[:, None], 1)))),
            float(self.loss[best, true].mean()),
        )


def expected_losses(probabilities: Any, loss: ArrayLike) -> Float[Any, "n c"]:
    """Return what predicting each class would cost; the least is the best prediction.

    Args:
        probabilities: A row for each input, with a column for each class.
        loss: Entry (c, k) is the cost of predicting class c when the truth is k.
    """
    matrix, classes = as_finite(loss, "loss"), probabilities.shape[-1]
    if matrix.shape != (classes, classes):
        raise ValueError(
            f"loss must have shape {(classes, classes)}, with a row for each predicted "
            f"class and a column for each true one, but has {matrix.shape}."
        )
    if isinstance(probabilities, np.ndarray) and not is_traced(matrix):
        return probabilities @ np.asarray(matrix).T
    return jnp.matmul(probabilities, matrix.T, precision="highest")


def _plain(value: Any) -> Hashable:
    """Return NumPy's numbers and strings as Python's, and lists as tuples."""
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    value = value.tolist() if isinstance(value, Array) else value
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value
