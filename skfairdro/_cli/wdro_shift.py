"""A model of Colorado taken to other states, beside its worst cases in a ball and in a mix."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import train_test_split

from skfairdro._cli.shared import People, new_figure
from skfairdro.datasets import load_acs_income
from skfairdro.fairness import ConstrainedNNClassifier
from skfairdro.metrics import fairness_gap
from skfairdro.wdro import Certificate, WDROBoundEstimator, estimate_radius, worst_case_mix

States = dict[str, People]

HOME = "CO"
MIXES = {"mix of cells": ["AGEP", "WKHP", "SCHL"], "any mix": None}
_BOUND, _RATIO = 0.02, 1.5
_DESTINATIONS = ("WA", "MA", "CA", "TX", "OK", "MS", "PR")
_RADII = np.geomspace(1e-4, 1, 17)


def embedded_states() -> States:
    """The rows of Colorado and Oklahoma."""
    tables = {state: load_acs_income(state) for state in (HOME, "OK")}
    return {name: People(t.data, t.target, t.sensitive["SEX"]) for name, t in tables.items()}


def read_states(path: Path, destinations: Sequence[str] | None) -> States:
    """The rows of Colorado and of ``destinations``, from a national table."""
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
    everyone = People(X, y, frame.get("SEX"))
    return {state: everyone.take(np.flatnonzero(frame["STATE"] == state)) for state in wanted}


def fit_at_home(states: States) -> tuple[ConstrainedNNClassifier, People]:
    """The default net on three quarters of Colorado, fair by sex if that is known, and the rest."""
    train, test = train_test_split(np.arange(len(states[HOME].y)), test_size=0.25, random_state=0)
    X, y, sex = states[HOME].take(train)
    model = ConstrainedNNClassifier(None, random_state=0)
    if sex is not None:
        model.set_params(constraint="demographic_parity", bound=_BOUND)
    return model.fit(X, y, sensitive_features=sex), states[HOME].take(test)


def real_figures(model: ConstrainedNNClassifier, state: People) -> dict[str, float]:
    """The model's error in a state, and its gap if sex is known."""
    predicted = model.predict(state.X)
    figures = {"error": float(np.mean(predicted != state.y))}
    if state.sex is not None:
        figures["gap"] = fairness_gap(state.y, predicted, sensitive_features=state.sex)
    return figures


def state_shift(states: States) -> tuple[pd.DataFrame, Certificate]:
    """A row for each other state, and the curve of brackets around held-out rows of Colorado."""
    model, (X, y, sex) = fit_at_home(states)
    ball = WDROBoundEstimator(FrozenEstimator(model), feature_scale="std").fit(*states[HOME][:2])
    mixes = {
        name: worst_case_mix(model, X, y, sensitive_features=sex, ratio=_RATIO, columns=columns)
        for name, columns in MIXES.items()
    }
    curve, rows = ball.certify(X, y, _RADII), []
    assert curve.error is not None
    for name, state in states.items():
        if name == HOME:
            continue
        shift = estimate_radius(X, state.X, feature_scale=ball.feature_scale_)
        near = ball.certify(X, y, shift.distance, sensitive_features=sex, per_group=sex is not None)
        row, real = {"state": name, "distance": shift.distance}, real_figures(model, state)
        for quantity, there in real.items():
            bracket = getattr(near, quantity)
            row |= {f"{quantity} at home": bracket.empirical, f"{quantity} there": there}
            row |= {f"{quantity}, {k}": getattr(mix, quantity).upper for k, mix in mixes.items()}
            row |= {f"{quantity}, ball {end}": getattr(bracket, end) for end in ("lower", "upper")}
        attained = np.append(curve.error.empirical[0], curve.error.lower)
        reached = np.interp(real["error"], attained, np.append(0, _RADII))
        rows.append(row | {"floor": shift.floor, "radius that does as much": reached})
    return pd.DataFrame(rows), curve


def plot_shift(table: pd.DataFrame, curve: Certificate) -> Any:
    """The bounds on the error against the radius, with each state at its distance."""
    figure = new_figure(7, 4)
    ax, error = figure.subplots(), curve.error
    assert error is not None
    ax.fill_between(curve.radius, error.lower, error.upper, alpha=0.3)
    ax.plot(curve.radius, error.upper, color="C0", label="rows move: proved bound")
    ax.plot(curve.radius, error.lower, "--", color="C0", label="rows move: worst case found")
    for name, style in zip(MIXES, ("-", ":"), strict=True):
        level = table[f"error, {name}"].iloc[0]
        ax.axhline(level, color="C2", linestyle=style, label=f"{name}, ratio {_RATIO:g}")
    ax.axhline(error.empirical[0], color="grey", linewidth=1, label="Colorado, held out")
    states = "other states: " + ", ".join(map(str, table["state"]))
    ax.plot(table["distance"], table["error there"], "o", color="C1", markersize=4, label=states)
    ax.set(xscale="log", xlabel="distance from Colorado (standard deviations)", ylabel="error rate")
    ax.legend(loc="upper left")
    return figure
