"""Refusing a job that cannot fit, before any of it is done."""

import jax
import numpy as np
import psutil
from jax.typing import DTypeLike


def require_memory(entries: float, dtype: DTypeLike, job: str, remedy: str) -> None:
    """Raise `MemoryError` unless the default device has room for `entries` numbers."""
    needed = entries * np.dtype(dtype).itemsize
    device = jax.local_devices()[0].memory_stats()  # None for a CPU.
    free = device["bytes_limit"] if device else psutil.virtual_memory().available
    if needed > free:
        raise MemoryError(
            f"{job} needs about {needed / 1e9:.1f} GB of memory, but {free / 1e9:.1f} "
            f"GB is free. {remedy}"
        )
