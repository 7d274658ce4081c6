"""Choosing the centres."""

from numbers import Integral
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from jaxrk_plus._arrays import as_count, as_weights
from jaxrk_plus.linalg.factor import factorise
from jaxrk_plus.linalg.lowrank import draw_rows, random_pivots
from jaxrk_plus.models.kmeans import column_units, is_plain, lloyd
from jaxrk_plus.rkhs import TiledGram, Vec
from jaxrk_plus.rkhs.base import checked_vector

Method = Literal["uniform", "pivoted", "leverage", "kmeans"]

_CANDIDATES = 4  # Rows considered for each centre.


def choose_centers(
    key: PRNGKeyArray,
    features: Vec,
    count: int,
    method: Method = "uniform",
    *,
    sample_weight: ArrayLike | None = None,
) -> Vec:
    """Return `count` centres, of which any leading ones are a fair choice too.

    Args:
        key: The source of randomness.
        features: The rows to choose from.
        count: How many to choose.
        method: `"uniform"` draws rows. The others start from four times as many draws.
            `"pivoted"` is randomly pivoted Cholesky, in blocks, which avoids rows that
            earlier ones explain. `"leverage"` draws by approximate ridge leverage
            scores. `"kmeans"` moves the centres by Lloyd's algorithm, in the kernel's
            length scales, and needs plain points.
        sample_weight: Rows are drawn in proportion to it.
    """
    n = len(checked_vector(features, "features"))
    if as_count(count, "The number of centres") > n:
        raise ValueError(f"Cannot choose {count} centres from {n} rows.")
    methods = {
        "uniform": None,
        "pivoted": _pivoted,
        "leverage": _leverage,
        "kmeans": _kmeans,
    }
    if method not in methods:
        raise ValueError(f"method must be one of {list(methods)}, not {method!r}.")
    if method == "kmeans" and not is_plain(features):
        raise ValueError("k-means needs plain, dense points. Use the method 'pivoted'.")
    weights = as_weights(sample_weight, n, "sample_weight")
    return _chosen(key, features, weights, int(count), methods[method])


def as_centers(
    features: Vec,
    centers: Any,
    weights: Any,
    key: PRNGKeyArray | None,
    name: str = "centers",
) -> Vec:
    """Read centres given as a vector, as points, or as a count and a key."""
    if centers is None:
        raise TypeError(f"{name} must be a vector, points or a number of rows to draw.")
    if isinstance(centers, Integral):
        if key is None:
            raise ValueError(
                f"A number for {name} needs a key, such as key=jax.random.key(0)."
            )
        return choose_centers(key, features, int(centers), sample_weight=weights)
    vector = centers if isinstance(centers, Vec) else features.embed(centers)
    if len(vector) == 0:
        raise ValueError(f"{name} must hold at least one point.")
    return features._in_one_space(vector)[1]


@eqx.filter_jit
def _chosen(
    key: PRNGKeyArray, features: Vec, weights: Array, count: int, method: Any
) -> Vec:
    first, second = jax.random.split(key)
    if method is None:
        return features[draw_rows(first, weights, count)].compact()
    index = draw_rows(first, weights, min(len(features), _CANDIDATES * count))
    return method(
        second, features[index].compact(), weights[index] > 0, count
    ).compact()


def _ridged(gram: Array, share: float) -> Any:
    ridge = share * jnp.diagonal(gram).mean() + jnp.finfo(gram.dtype).tiny
    return factorise(gram + ridge * jnp.eye(len(gram), dtype=gram.dtype))


def _pivoted(key: PRNGKeyArray, pool: Vec, usable: Array, count: int) -> Vec:
    return pool[random_pivots(key, TiledGram(pool), usable, count)]


def _leverage(key: PRNGKeyArray, pool: Vec, usable: Array, count: int) -> Vec:
    """The scores are what ridge regression on a uniform pilot leaves unexplained."""
    fixed = lax.stop_gradient(pool)
    pilot = fixed[: -(-count // 2)]
    explained = _ridged(pilot.inner(), 1e-2).whiten(pilot.inner(fixed))
    scores = fixed.diag_inner() - jnp.sum(explained**2, 0)
    return pool[draw_rows(key, usable * jnp.maximum(scores, 1e-30), count)]


def _kmeans(key: PRNGKeyArray, pool: Any, usable: Array, count: int) -> Vec:
    points, unit = lax.stop_gradient(pool.insp_pts), column_units(pool)
    origin = points.mean(0)
    scaled = ((points - origin) / unit).astype(jnp.float32)
    return pool.embed(origin + unit * lloyd(scaled, usable, scaled[:count]))
