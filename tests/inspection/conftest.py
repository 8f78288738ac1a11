import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def people():
    """Inputs, labels and sex; women have lower values of the input ``a``."""
    rng, n = np.random.default_rng(0), 600
    sex = pd.Series(rng.choice(["f", "m"], n), name="sex")
    X = pd.DataFrame({"a": rng.normal(sex == "m"), "b": rng.normal(size=n)})
    return X, (X.a + X.b + rng.normal(size=n) > 0.5).astype(int), sex


@pytest.fixture
def quick():
    return {"hidden_layer_sizes": (), "max_epochs": 10, "learning_rate": 0.1, "random_state": 0}
