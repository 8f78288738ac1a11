"""Drift sees the moves that a coarse index hides, and seldom anything else."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from skfairdro import audit

pytestmark = pytest.mark.filterwarnings("ignore")


def drift(now, then, convert=pd.DataFrame):
    now, then = (each if isinstance(each, dict) else {"x": each} for each in (now, then))
    now, then = convert(pd.DataFrame(now)), convert(pd.DataFrame(then))
    logged = {"y_pred": [0] * len(now), "sensitive_features": [0] * len(now)}
    return audit(X=now, reference=then, **logged).drift


@pytest.mark.parametrize("dtype", [int, str, "category"])
@pytest.mark.parametrize(("n_levels", "main"), [(200, 0), (3000, 0), (200, 0.9)])
def test_a_move_among_small_levels_is_seen(dtype, n_levels, main):
    rng = np.random.default_rng(0)

    def draw(n, levels):
        return pd.Series(np.where(rng.random(n) < main, -1, rng.choice(levels, n))).astype(dtype)

    levels = np.arange(n_levels)
    then = draw(20_000, levels)
    assert drift(draw(4000, levels), then).status.item() == ""
    found = drift(draw(4000, levels[::3]), then).iloc[0]
    assert found.status == "shifted" and found.psi > 0.25


@pytest.mark.parametrize("usual", [0, np.nan])
@pytest.mark.parametrize("share", [0.01, 0.2])
@pytest.mark.parametrize("amounts", [np.arange(1, 999) * 7.5, [50.0, 100.0, 200.0]])
def test_another_unit_is_seen_beside_a_value_that_most_rows_have(usual, share, amounts):
    rng = np.random.default_rng(0)

    def draw(n):
        return np.where(rng.random(n) < share, rng.choice(amounts, n), usual)

    then = draw(20_000)
    assert drift(draw(5000), then).status.item() == ""
    assert drift(12 * draw(5000), then).status.item() == "shifted"


@pytest.mark.parametrize("n_values", [4, 15, 400])
@pytest.mark.parametrize("dtype", ["float32", "Float32", "float64", "category"])
def test_single_precision_is_no_shift(n_values, dtype):
    rates = pd.Series(np.random.default_rng(0).integers(n_values, size=2000) * 0.001 + 0.049)
    single = rates.astype("float32").astype(dtype)
    for found in (drift(single, rates), drift(rates, single)):
        assert found[["psi", "new", "status"]].iloc[0].tolist() == [0, 0, ""]


@pytest.mark.parametrize("n_days", [5, 300])
@pytest.mark.parametrize(
    "dtype",
    [
        "date32[pyarrow]",
        "timestamp[s][pyarrow]",
        "timestamp[us, tz=UTC][pyarrow]",
        "object",
        "duration[ms][pyarrow]",
        "timedelta64[s]",
        "polars",
    ],
)
def test_dates_and_durations_are_read_in_any_type(dtype, n_days):
    days = pd.Series(pd.to_timedelta(np.arange(1000) % n_days, "D")).mask(np.arange(1000) < 100)
    then = days if dtype.startswith(("dur", "timed")) else days + pd.Timestamp("2024")

    def compared(now):
        if dtype == "polars":
            return drift(now.dt.date, then.dt.date, pl.from_pandas).iloc[0]
        return drift(now.dt.date if dtype == "object" else now.astype(dtype), then).iloc[0]

    assert compared(then).tolist() == [0, 0.1, 0.1, 0, ""]
    later = compared(then + pd.Timedelta(days=n_days))
    assert (later.status, later.new) == ("shifted", 0.9)


def test_samples_of_one_population_seldom_raise_an_alarm():
    rng = np.random.default_rng(0)

    def draw(n):
        kinds = {
            "number": lambda: rng.normal(size=n),
            "count": lambda: rng.poisson(3, n),
            "amount": lambda: (rng.random(n) < 0.08) * rng.lognormal(size=n),
            "seldom": lambda: np.where(rng.random(n) < 0.1, rng.random(n), np.nan),
            "level": lambda: rng.integers(40, size=n).astype(str),
            "skewed": lambda: rng.zipf(1.3, n).astype(str),
        }
        return {f"{name}{k}": column() for name, column in kinds.items() for k in range(25)}

    sizes = [(5, 1000), (30, 1000), (20, 20), (200, 200), (1000, 30), (1000, 3000)]
    assert sum(drift(draw(n), draw(m)).status.ne("").sum() for n, m in sizes) <= 2  # of 900
