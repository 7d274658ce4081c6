"""Making sure that vectors belong to one space."""

from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrk_plus._arrays import is_traced
from jaxrk_plus.kern import Kernel

DIFFERENT = "The vectors belong to different spaces"

Tree = TypeVar("Tree")


def same_kernel(a: Kernel, b: Kernel) -> Kernel:
    """Return `a`, or raise if `b` differs; at run time, where values are traced."""
    reason = f"{DIFFERENT}: their kernels differ"
    leaves, others = jax.tree.leaves(a), jax.tree.leaves(b)
    if jax.tree.structure(a) != jax.tree.structure(b):  # type: ignore[operator]
        raise ValueError(f"{reason} ({a!r} and {b!r}).")
    for p, q in zip(leaves, others, strict=True):
        if p is q:
            continue
        fit = np.size(p) == np.size(q) or 1 in (np.size(p), np.size(q))
        # Passing through `jit` may have rounded one copy to float32.
        if fit and is_traced((p, q)):
            differ = ~jnp.allclose(*lax.stop_gradient((p, q)), rtol=2e-7, atol=0)
            a = eqx.error_if(a, differ, f"{reason}.")
        elif not (fit and np.allclose(p, q, rtol=2e-7, atol=0)):
            raise ValueError(f"{reason} ({a!r} and {b!r}).")
    return a


def kernels_in(vector: Any) -> list[Kernel]:
    """List the kernels of a vector and of those it is built on."""
    return [node for node in jax.tree.leaves(vector, _is_kernel) if _is_kernel(node)]


def with_kernels(vector: Tree, kernels: list[Kernel]) -> Tree:
    """Return `vector` with `kernels` in place of `kernels_in(vector)`."""
    if all(a is b for a, b in zip(kernels_in(vector), kernels, strict=True)):
        return vector
    fresh = iter(kernels)
    return jax.tree.map(
        lambda node: next(fresh) if _is_kernel(node) else node,
        vector,
        is_leaf=_is_kernel,
    )


def _is_kernel(node: Any) -> bool:
    return isinstance(node, Kernel)
