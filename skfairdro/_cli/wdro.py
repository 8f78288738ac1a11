"""Measure how tight the worst-case bounds are, and compare them with a real shift in the data."""

import argparse
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from joblib import delayed
from sklearn.frozen import FrozenEstimator

from skfairdro._cli.shared import Dataset, Options, new_figure, run_all
from skfairdro._utils.validation import require
from skfairdro.datasets import load_acs_income, load_satimage
from skfairdro.fairness import ConstrainedNNClassifier
from skfairdro.metrics import fairness_gap
from skfairdro.wdro import Certificate, WDROBoundEstimator, estimate_radius, worst_case_mix

DATASETS = ("acs", "acs-numeric", "satimage")
METHODS = ("product", "fast", "tuned", "auto")
N_HELD_OUT = 2000
LOSS_RADIUS = 0.1
DECISION_RADIUS = 0.01
_TIGHTNESS_KEY = f"""\
How tight are the bounds? Each figure is the increase that the proved bound allows, divided by the
increase that a real shifted data set attains. 1 means that the worst case is known exactly.
They are measured on {N_HELD_OUT:,} held-out rows. The radius is {LOSS_RADIUS} standard deviations
for the loss, and {DECISION_RADIUS} for the error rate and the two fairness gaps (demographic parity
and equalized odds).
"""
_STATES_KEY = """
A model trained on Colorado is used in other states. Each column is one state.
  distance            the Wasserstein distance from Colorado, in standard deviations
  at home, there      the real figure in Colorado, and in that state
  mix of cells        the worst case if the mix of age, hours and schooling changes
  any mix             the worst case if the rows are reweighted in any way, by the same ratio
  ball lower, upper   bounds on the worst case if Colorado's rows move by that distance
  floor               the distance that sampling alone gives
  radius that does as much
                      the radius at which the worst shift found raises the error as far
"""
States = dict[str, Dataset]

HOME = "CO"
MIXES = {"mix of cells": ["AGEP", "WKHP", "SCHL"], "any mix": None}
_BOUND, _RATIO = 0.02, 1.5
_DESTINATIONS = ("WA", "MA", "CA", "TX", "OK", "MS", "PR")
_RADII = np.geomspace(1e-4, 1, 17)


def load_split(name: str, seed: int = 0) -> list[Dataset]:
    """Training and held-out rows.

    They are of Colorado, with categories held fixed or as numbers that move, or the Landsat table.
    """
    if name == "satimage":
        data = load_satimage()
        return Dataset(data.data, data.target).split(test_size=N_HELD_OUT, shuffle=False)
    data = load_acs_income()
    X = data.data.astype(float) if name == "acs-numeric" else data.data
    white = (data.sensitive["RAC1P"] == 1).rename("white")
    return Dataset(X, data.target, white).split(test_size=N_HELD_OUT, random_state=seed)


def _measure(model: WDROBoundEstimator, test: Dataset, method: str) -> Iterator[dict[str, Any]]:
    """The loss at orders 1 and 2, then the error and gaps at order 1, with each call's time."""
    calls: list[tuple[list[str], int, float, str | None]] = [
        (["loss"], 1, LOSS_RADIUS, None),
        (["loss"], 2, LOSS_RADIUS, None),
        (["error", "gap"], 1, DECISION_RADIUS, "demographic_parity"),
        (["gap"], 1, DECISION_RADIUS, "equalized_odds"),
    ]
    if test.groups is None:
        calls[2:] = [(["error"], 1, DECISION_RADIUS, None)]
    certify = partial(model.certify, test.X, test.y, sensitive_features=test.groups, method=method)
    for quantities, order, radius, constraint in calls:
        start = time.process_time()
        model.set_params(order=order)
        found = certify(radius, constraint=constraint)
        seconds = time.process_time() - start
        for bracket in (getattr(found, quantity) for quantity in quantities):
            rise = bracket.lower - bracket.empirical
            yield {
                "quantity": bracket.name,
                "order": order,
                "radius": radius,
                **{end: getattr(bracket, end) for end in ("empirical", "lower", "upper")},
                "ratio": (bracket.upper - bracket.empirical) / rise if rise else float("nan"),
                "seconds": seconds,
            }


def tightness(data: str, seed: int, methods: Sequence[str], **options: Any) -> pd.DataFrame:
    """Fit one model with ``options``, and bracket it on held-out rows by each method."""
    train, test = load_split(data, seed)
    model = WDROBoundEstimator(feature_scale="std", random_state=seed, **options)
    start = time.process_time()
    model.fit(train.X, train.y)
    about = {
        "data": data,
        "module": model.module,
        "training": model.training_ or "plain",
        "seed": seed,
        "fit seconds": time.process_time() - start,
        "accuracy": model.score(test.X, test.y),
    }
    return pd.DataFrame(
        {**about, "method": method, **row}
        for method in methods
        for row in _measure(model, test, method)
    )


def summarise(results: pd.DataFrame, by: Sequence[str]) -> pd.DataFrame:
    """The largest ratio of each quantity over the seeds, the mean accuracy and the slowest call."""
    names = results["quantity"].replace({"demographic_parity": "parity", "equalized_odds": "odds"})
    names = names.mask(names == "log_loss", "loss, order " + results["order"].astype(str))
    ratios = results.assign(quantity=names).pivot_table("ratio", by, "quantity", "max", sort=False)
    rest = results.groupby(list(by), sort=False).agg({"accuracy": "mean", "seconds": "max"})
    return rest[["accuracy"]].join(ratios).join(rest["seconds"]).reset_index()


def embedded_states() -> States:
    """The rows of Colorado and Oklahoma."""
    tables = {state: load_acs_income(state) for state in (HOME, "OK")}
    return {name: Dataset(t.data, t.target, t.sensitive["SEX"]) for name, t in tables.items()}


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
    everyone = Dataset(X, y, frame.get("SEX"))
    return {state: everyone.take(np.flatnonzero(frame["STATE"] == state)) for state in wanted}


def fit_at_home(states: States) -> tuple[ConstrainedNNClassifier, Dataset]:
    """The default net on three quarters of Colorado, fair by sex if that is known, and the rest."""
    (X, y, sex), test = states[HOME].split(test_size=0.25, random_state=0)
    model = ConstrainedNNClassifier(None, random_state=0)
    if sex is not None:
        model.set_params(constraint="demographic_parity", bound=_BOUND)
    return model.fit(X, y, sensitive_features=sex), test


def real_figures(model: ConstrainedNNClassifier, state: Dataset) -> dict[str, float]:
    """The model's error in a state, and its gap if sex is known."""
    predicted = model.predict(state.X)
    figures = {"error": float(np.mean(predicted != state.y))}
    if state.groups is not None:
        figures["gap"] = fairness_gap(state.y, predicted, sensitive_features=state.groups)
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


def add_arguments(options: Options) -> None:
    add = options.add
    tables = "acs is the Colorado census table; acs-numeric treats its categories as numbers"
    add("--datasets", tables, ["acs", "satimage"], choices=DATASETS)
    add("--modules", "the networks to certify", ["mlp"], choices=["mlp", "resnet", "transformer"])
    add("--methods", "certify's methods to compare", ["product", "fast", "auto"], choices=METHODS)
    national = (
        "a Parquet or CSV file of ACS income rows with a STATE column, which holds the states to "
        "test a Colorado model in (default: the embedded Oklahoma table)"
    )
    add("--national", national, type=Path)
    add("--states", "postal codes of the states to test in", nargs="+")


def run(args: argparse.Namespace) -> None:
    """Run both experiments, print their tables, and write the tables and a plot."""
    require("ot")  # before the long part
    if args.national is None and args.states:
        raise ValueError("--states needs --national: only Colorado and Oklahoma are embedded.")
    states = embedded_states() if args.national is None else read_states(args.national, args.states)
    runs = [
        delayed(tightness)(data, 0, args.methods, module=module, training=training)
        for data in args.datasets
        for module in args.modules
        for training in (None, "lipschitz")
    ]
    results = pd.concat(run_all(runs, args.n_jobs), ignore_index=True)
    results.to_csv(args.output / "wdro_tightness.csv", index=False)
    print(_TIGHTNESS_KEY)
    summary = summarise(results, ["data", "module", "training", "method"])
    print(summary.round(3).to_string(index=False, na_rep=""))
    table, curve = state_shift(states)
    table.to_csv(args.output / "wdro_states.csv", index=False)
    plot_shift(table, curve).savefig(args.output / "wdro_states.png", dpi=110)
    print(_STATES_KEY)
    print(table.set_index("state").T.to_string(float_format="{:.3g}".format))
