"""Keeping compiled programs from filling the process's table of memory maps."""

import gc
import sys
from pathlib import Path

import jax

# Linux allows 65,530 maps by default, and one fit may compile several thousand.
_MOST_MAPS = 45_000


def make_room_for_programs() -> None:
    """Drop JAX's compiled programs if there are so many that another could crash it."""
    if (
        sys.platform == "linux"
        and Path("/proc/self/maps").read_bytes().count(b"\n") > _MOST_MAPS
    ):
        jax.clear_caches()
        gc.collect()
