"""A kernel, together with what the user left for the estimator to decide about it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxrk_plus.constraints import Frozen, NonNegative, constraints_of
from jaxrk_plus.estimators.columns import Columns
from jaxrk_plus.kern import DotProductKernel, Kernel, StationaryKernel
from jaxrk_plus.kern.base import map_part_columns, map_parts, part_columns, parts


class Candidate(eqx.Module):
    """What the estimators tune.

    Attributes:
        kernels: One kernel, or one for each class, all of one structure.
        damping: See `Columns.lengths`.
        standardized: For each part of a kernel, whether its length scale is in units
            of the standardised columns, because the user gave none.
        free: For each parameter of a kernel, whether to tune it.
        settings: The model's own numbers, such as a noise variance.
        held: The names of the settings that are not to be tuned.
    """

    kernels: tuple[Kernel, ...]
    damping: Any
    standardized: tuple[bool, ...] = eqx.field(static=True)
    free: tuple[bool, ...] = eqx.field(static=True)
    settings: dict[str, Any] = eqx.field(
        default_factory=dict, metadata={"constraint": NonNegative}
    )
    held: tuple[str, ...] = eqx.field(static=True, default=())

    def on(self, columns: Columns) -> Any:
        """Return the plain kernel, or one for each class, for these columns."""
        lengths = columns.lengths(self.damping)
        flags = iter(self.standardized * len(self.kernels))

        def convert(part: Any, seen: np.ndarray) -> Kernel:
            if not next(flags):
                return part
            if isinstance(part, DotProductKernel) and part.origin is None:
                part = with_field(part, "origin", columns.centre[seen])
            return with_field(part, "length_scale", part.length_scale * lengths[seen])

        plain = tuple(map_part_columns(convert, k, len(lengths)) for k in self.kernels)
        return plain if len(plain) > 1 else plain[0]

    def frozen(self) -> list[Any]:
        """List the leaves that tuning must leave alone."""
        pairs = zip(
            jax.tree.leaves(self.kernels), self.free * len(self.kernels), strict=True
        )
        held = [leaf for leaf, free in pairs if not free]
        held += [self.settings[name] for name in self.held]
        return held if any(self.standardized) else [*held, self.damping]

    def tunes_anything(self) -> bool:
        """Whether some parameter or setting is free."""
        return bool(self.free_names()) or len(self.settings) > len(self.held)

    def free_names(self) -> list[str]:
        """Name the parameters of a kernel that are tuned."""
        pairs = zip(constraints_of(self.kernels[0]), self.free, strict=True)
        return [
            name
            for (name, _, rule), free in pairs
            if free and not isinstance(rule, Frozen)
        ]

    def can_narrow(self) -> bool:
        """Whether we chose the width of some part, and so may choose again."""
        return bool(self._our_widths())

    def narrowed(self, factor: float) -> "Candidate":
        """Multiply the widths that we chose by `factor`."""
        return self._with_widths(self._our_widths(), lambda width: width * factor)

    def narrowed_to(self, length: float) -> "Candidate":
        """Set the narrowest width that we chose to `length`, in standard units."""
        finest = min(self._our_widths(), key=lambda part: np.mean(part.length_scale))
        return self._with_widths([finest], lambda width: np.full_like(width, length))

    def _our_widths(self) -> list[Any]:
        pairs = zip(
            parts(self.kernels), self.standardized * len(self.kernels), strict=True
        )
        return [
            part for part, ours in pairs if ours and isinstance(part, StationaryKernel)
        ]

    def _with_widths(self, chosen: list, change: Callable) -> "Candidate":
        def changed(part: Any) -> Kernel:
            if not any(part is other for other in chosen):
                return part
            return with_field(
                part, "length_scale", change(np.asarray(part.length_scale))
            )

        return replace(self, kernels=map_parts(changed, self.kernels))

    def per_class(self, classes: int) -> "Candidate":
        """Give each class its own copy of the kernel."""
        return replace(self, kernels=self.kernels * classes)

    def per_column(self, width: int) -> "Candidate":
        """Give each column its own copy of each length scale, and tune them all."""

        def has_scale(part: Any, seen: np.ndarray) -> bool:
            return len(seen) > 0 and getattr(part, "length_scale", None) is not None

        def widen(part: Any, seen: np.ndarray) -> Kernel:
            if not has_scale(part, seen):
                return part
            return with_field(
                part, "length_scale", part.length_scale * np.ones(len(seen))
            )

        if not any(has_scale(*pair) for pair in part_columns(self.kernels[0], width)):
            raise ValueError(
                f"ard=True needs a length scale, but {self.kernels[0]!r} has none."
            )
        kernels = tuple(map_part_columns(widen, k, width) for k in self.kernels)
        new = added_since(kernels[0], self.kernels[0])
        return replace(self, kernels=kernels, free=tuple(map(max, new, self.free)))


def added_since(kernel: Kernel, original: Kernel | None) -> tuple[bool, ...]:
    """Say of each parameter of `kernel` whether it is not one of `original`'s own."""
    given = {id(leaf) for leaf in jax.tree.leaves(original)}
    return tuple(id(leaf) not in given for leaf in jax.tree.leaves(kernel))


def with_field(part: Any, name: str, value: Any) -> Any:
    """Return `part` with one field replaced, and its other leaves the same objects."""
    return eqx.tree_at(
        lambda k: getattr(k, name), part, value, is_leaf=lambda v: v is None
    )
