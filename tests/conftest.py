import os

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import settings

os.environ.setdefault("MPLBACKEND", "Agg")
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture
def people():
    """A small raw table whose outcome, and best prediction, differ by group: X, y, group."""
    rng = np.random.default_rng(0)
    n = 1200
    group = rng.choice(["a", "b"], n, p=[0.6, 0.4])
    hours = np.rint(rng.normal(38 + 6 * (group == "a"), 7))
    age = rng.integers(18, 70, n).astype(float)
    job = rng.choice(["clerk", "nurse", "driver"], n)
    merit = (hours - 42) / 5 + (age - 44) / 15 + (job == "nurse") + rng.logistic(size=n) * 0.7
    return pd.DataFrame({"age": age, "hours": hours, "job": job}), (merit > 0) * 1, group


@pytest.fixture(scope="session")
def loopback():
    """Options under which every server of a Dask cluster listens on loopback, or not at all."""
    local = "127.0.0.1:0"  # without an address the HTTP servers start too, on every interface
    return {
        "host": "127.0.0.1",
        "protocol": "tcp://",
        "dashboard_address": local,
        "worker_dashboard_address": local,
        "scheduler_kwargs": {"dashboard": False},
        "dashboard": False,
    }
