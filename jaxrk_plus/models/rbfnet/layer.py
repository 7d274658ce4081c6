"""The hidden layer, as a function of the numbers that training moves."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxrk_plus._arrays import cast_like
from jaxrk_plus.kern import ScaledKernel, StationaryKernel
from jaxrk_plus.kern.base import map_parts
from jaxrk_plus.linalg import fence, matmul
from jaxrk_plus.models.kmeans import column_units, is_plain
from jaxrk_plus.rkhs import Vec


class Shape(NamedTuple):
    """The centres, and the logarithm of a factor on the kernel's length scales."""

    places: Float[Array, "m d"]
    width: Float[Array, ""]


class Layer(eqx.Module):
    """Gives the basis functions of a `Shape`, and their values on the training rows."""

    features: Vec

    @abc.abstractmethod
    def basis(self, shape: Shape) -> Vec:
        """Return the kernel at each centre."""

    def points(self, places: Float[Array, "m d"]) -> Float[Array, "m d"]:
        """Return the centres' coordinates, which the penalty sees."""
        return places

    def spread(self) -> Any:
        """Return about how far a column of the rows reaches, up to one length scale."""
        return 1.0

    def values(self, shape: Shape) -> Float[Array, "m n"]:
        """Evaluate each basis function on each training row."""
        return self.basis(shape).inner(widened(self.features, shape.width))


class PinnedLayer(Layer):
    """Centres that cannot move, such as bags. Their `places` have no columns."""

    centers: Vec

    def basis(self, shape: Shape) -> Vec:
        return widened(self.centers, shape.width)


class PointLayer(Layer):
    """Centres that are points. `places` are centred, and in length scales."""

    origin: Float[Array, " d"]
    unit: Float[Array, " d"]
    rows: Float[Array, "n d"]

    @staticmethod
    def of(features: Any) -> "PointLayer":
        origin, unit = lax.stop_gradient(features.insp_pts.mean(0)), column_units(
            features
        )
        rows = (features.insp_pts - origin) / unit
        if type(_split(features.k)[1]).pairwise is StationaryKernel.pairwise:
            return _RadialLayer(
                features, origin, unit, rows, fence(jnp.sum(rows**2, 1))
            )
        return PointLayer(features, origin, unit, rows)

    def points(self, places: Array) -> Array:
        return self.origin + self.unit * places

    def spread(self) -> Array:
        return jnp.minimum(jnp.sqrt(fence(jnp.mean(self.rows**2))), 1)

    def basis(self, shape: Shape) -> Vec:
        return widened(self.features, shape.width).embed(self.points(shape.places))


class _RadialLayer(PointLayer):
    """Spares training from scaling all the rows anew for each of its evaluations."""

    norms: Float[Array, " n"]

    def values(self, shape: Shape) -> Array:
        places, kernel = shape.places, self.features.k  # type: ignore[attr-defined]
        own = fence(jnp.sum(places**2, 1, keepdims=True))
        squared = own + self.norms - 2 * matmul(places, self.rows.T)
        squared = jnp.maximum(squared, 0) * fence(jnp.exp(-2 * shape.width))
        amplitude, radial = _split(kernel)
        return cast_like(amplitude, own) * radial.profile(squared)


def _split(kernel: Any) -> tuple[Any, Any]:
    scaled = isinstance(kernel, ScaledKernel)
    return (kernel.amplitude, kernel.kernel) if scaled else (1.0, kernel)


def layer_of(features: Vec, centers: Vec) -> tuple[Layer, Float[Array, "m d"]]:
    """Return the layer that suits these rows and centres, and the centres' places."""
    if not (is_plain(features) and is_plain(centers)):
        return PinnedLayer(features, centers), jnp.zeros(
            (len(centers), 0), features.dtype
        )
    layer, points = PointLayer.of(features), centers.insp_pts  # type: ignore[attr-defined]
    return layer, (points.astype(features.dtype) - layer.origin) / layer.unit


def widened(tree: Any, width: Any) -> Any:
    """Multiply the length scale of each stationary kernel in `tree` by exp(`width`)."""

    def widen(part: Any) -> Any:
        if not isinstance(part, StationaryKernel):
            return part
        scale = 1.0 if part.length_scale is None else part.length_scale
        return eqx.tree_at(
            lambda k: k.length_scale,
            part,
            scale * jnp.exp(width),
            is_leaf=lambda v: v is None,
        )

    return map_parts(widen, tree)
