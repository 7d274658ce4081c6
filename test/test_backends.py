"""Faults that depend on the compiler or the device, not on the mathematics."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrk_plus import kern
from jaxrk_plus.models import klr
from jaxrk_plus.rkhs import FiniteVec


@pytest.mark.parametrize("options", [{}, {"gram": "tiled"}, {"solver": "exact"}])
def test_every_product_asks_for_full_precision(rng, options):
    own = kern.FunctionKernel(lambda x, y: x @ y)
    kernel = (
        kern.LaplaceKernel(1.0) + kern.PeriodicKernel(2.0) * kern.LinearKernel() + own
    )

    def criterion(x):
        folds = np.arange(40) % 4
        return klr.cv_loss(FiniteVec(kernel, x), folds % 3, folds, **options)

    traced = jax.jit(jax.grad(criterion)).trace(jnp.zeros((40, 3)))
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products
    assert all("[HIGHEST, HIGHEST]" in line for line in products)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux limits memory maps.")
def test_programs_are_dropped_before_they_fill_the_memory_maps():
    script = """
import jax
from jaxrk_plus.estimators import programs
def maps():
    return open("/proc/self/maps").read().count("\\n")
step = jax.jit(lambda x: x.cumsum() * 2)
step(jax.numpy.ones(1))
start = maps()
for n in range(2, 12):
    step(jax.numpy.ones(n))
grown, programs._MOST_MAPS = maps(), start
programs.make_room_for_programs()
assert maps() - start < (grown - start) / 2
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
def test_batched_float32_equals_float64_at_sizes_where_xla_fuses_sums(rng):
    x = rng.normal(size=(2100, 5))
    y = np.argmax(x + rng.normal(size=x.shape), 1)

    def criterion(scale, x):
        features = FiniteVec(2.0 * kern.GaussianKernel(scale), x)
        return klr.cv_loss(features, y, np.arange(2100) % 5, tol=1e-3)

    scales = np.array([1.0, 3.0])[:, None] * np.ones(5)
    batched = jax.jit(jax.vmap(jax.value_and_grad(criterion, (0, 1)), (0, None)))
    single = batched(scales, x)
    with jax.enable_x64():
        double = jax.device_get(batched(scales, x))
    for got, wanted in zip(*map(jax.tree.leaves, (single, double)), strict=True):
        assert got.dtype == np.float32 and wanted.dtype == np.float64
        assert_allclose(got, wanted, atol=5e-3 * np.abs(wanted).max())
