import os
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxrk_plus.estimators.programs import make_room_for_programs


@pytest.fixture(autouse=True)
def room_for_programs():
    make_room_for_programs()


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def data_set():
    """Loads (X, y, X_test, y_test) from the folder that JAXRK_DATA names."""

    def load(name):
        path = Path(os.environ.get("JAXRK_DATA", "")) / f"{name}.npz"
        if not path.exists():
            pytest.skip(f"set JAXRK_DATA to a folder that holds {name}.npz")
        parts = np.load(path)
        return [parts[key] for key in ("X_train", "y_train", "X_test", "y_test")]

    return load


@pytest.fixture
def compilations():
    """A list that grows by one name each time XLA compiles a program."""
    names = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)
