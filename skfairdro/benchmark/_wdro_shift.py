"""A model of Colorado taken to other states, beside the brackets at the distance between them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

from skfairdro._utils.optional import require
from skfairdro.datasets import load_acs_income
from skfairdro.wdro import Certificate, WDROBoundEstimator, estimate_radius

States = dict[str, tuple[pd.DataFrame, pd.Series]]

HOME = "CO"
_DESTINATIONS = ("WA", "MA", "CA", "TX", "OK", "MS", "PR")
_RADII = np.geomspace(1e-4, 1, 17)


def embedded_states() -> States:
    """The inputs and labels of Colorado and Oklahoma."""
    tables = {state: load_acs_income(state) for state in (HOME, "OK")}
    return {state: (table.data, table.target) for state, table in tables.items()}


def read_states(path: Path, destinations: Sequence[str] | None) -> States:
    """The inputs and labels of Colorado and of ``destinations``, from a national table."""
    frame = pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path)
    inputs = load_acs_income("OK").data
    if missing := [name for name in (*inputs, "PINCP", "STATE") if name not in frame]:
        raise ValueError(f"--national lacks the columns {missing}; pass ACS income rows.")
    present = set(frame["STATE"])
    wanted = [HOME, *(destinations or [state for state in _DESTINATIONS if state in present])]
    if unknown := [state for state in wanted if state not in present]:
        raise ValueError(f"--national has no rows of {unknown}; its states are {sorted(present)}.")
    X = frame[inputs.columns].astype(dict.fromkeys(inputs.select_dtypes("category"), "category"))
    y = frame["PINCP"] > (50_000 if frame["PINCP"].max() > 1 else 0)  # dollars, or already 0/1
    return {state: (X[frame["STATE"] == state], y[frame["STATE"] == state]) for state in wanted}


def state_shift(states: States) -> tuple[pd.DataFrame, Certificate]:
    """A row for each other state, and the curve of brackets around held-out rows of Colorado."""
    X, X_test, y, y_test = train_test_split(*states[HOME], test_size=0.25, random_state=0)
    model = WDROBoundEstimator(feature_scale="std", random_state=0).fit(X, y)
    curve, rows = model.certify(X_test, y_test, _RADII), []
    assert curve.error is not None
    for state, (X_new, y_new) in states.items():
        if state == HOME:
            continue
        shift = estimate_radius(X_test, X_new, feature_scale=model.feature_scale_)
        error = 1 - model.score(X_new, y_new)
        lower, upper = (
            np.interp(np.log(shift.distance), np.log(_RADII), end)
            for end in (curve.error.lower, curve.error.upper)
        )
        reached = np.interp(
            error, np.append(curve.error.empirical[0], curve.error.lower), np.append(0, _RADII)
        )
        rows.append(
            {
                "state": state,
                "distance": shift.distance,
                "floor": shift.floor,
                "error at home": curve.error.empirical[0],
                "error there": error,
                "worst error, lower": lower,
                "worst error, upper": upper,
                "radius that does as much": reached,
            }
        )
    return pd.DataFrame(rows), curve


def plot_shift(table: pd.DataFrame, curve: Certificate) -> Any:
    """The bracket on the error against the radius, with each state at its distance."""
    figure = require("matplotlib.figure").Figure(figsize=(7, 4), layout="constrained")
    ax, error = figure.subplots(), curve.error
    assert error is not None
    ax.fill_between(curve.radius, error.lower, error.upper, alpha=0.3)
    ax.plot(curve.radius, error.upper, color="C0", label="worst case: proved bound")
    ax.plot(curve.radius, error.lower, "--", color="C0", label="worst case: witness")
    ax.axhline(error.empirical[0], color="grey", linewidth=1, label="Colorado, held out")
    states = "other states: " + ", ".join(map(str, table["state"]))
    ax.plot(table["distance"], table["error there"], "o", color="C1", markersize=4, label=states)
    ax.set(xscale="log", xlabel="distance from Colorado (standard deviations)", ylabel="error rate")
    ax.legend(loc="upper left")
    return figure
