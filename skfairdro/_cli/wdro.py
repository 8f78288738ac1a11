"""Measure how tight the worst-case bounds are, and compare them with a real shift in the data."""

import argparse
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from joblib import delayed
from sklearn.model_selection import train_test_split

from skfairdro._cli.shared import Options, run_all
from skfairdro._cli.wdro_shift import embedded_states, plot_shift, read_states, state_shift
from skfairdro._utils.validation import require
from skfairdro.datasets import load_acs_income, load_satimage
from skfairdro.wdro import WDROBoundEstimator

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


@dataclass(frozen=True)
class Task:
    """Training rows, and held-out rows with their groups if they have any."""

    X: Any
    X_test: Any
    y: Any
    y_test: Any
    groups: Any = None


def load_task(name: str, seed: int = 0) -> Task:
    """Colorado, with categories held fixed or as numbers that move, or the Landsat table."""
    if name == "satimage":
        data, cut = load_satimage(), -N_HELD_OUT
        return Task(data.data[:cut], data.data[cut:], data.target[:cut], data.target[cut:])
    data = load_acs_income()
    X = data.data.astype(float) if name == "acs-numeric" else data.data
    white = (data.sensitive["RAC1P"] == 1).rename("white")
    X, X_test, y, y_test, _, groups = train_test_split(
        X, data.target, white, test_size=N_HELD_OUT, random_state=seed
    )
    return Task(X, X_test, y, y_test, groups)


def _measure(model: WDROBoundEstimator, task: Task, method: str) -> Iterator[dict[str, Any]]:
    """The loss at orders 1 and 2, then the error and gaps at order 1, with each call's time."""

    def rows(quantities: list[str], order: int, radius: float, **options: Any) -> Iterator[dict]:
        start = time.process_time()
        model.set_params(order=order)
        found = model.certify(task.X_test, task.y_test, radius, method=method, **options)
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

    for order in (1, 2):
        yield from rows(["loss"], order, LOSS_RADIUS)
    if task.groups is None:
        yield from rows(["error"], 1, DECISION_RADIUS)
        return
    groups = {"sensitive_features": task.groups}
    yield from rows(["error", "gap"], 1, DECISION_RADIUS, **groups)
    yield from rows(["gap"], 1, DECISION_RADIUS, constraint="equalized_odds", **groups)


def tightness(data: str, seed: int, methods: Sequence[str], **options: Any) -> pd.DataFrame:
    """Fit one model with ``options``, and bracket it on held-out rows by each method."""
    task = load_task(data, seed)
    model = WDROBoundEstimator(feature_scale="std", random_state=seed, **options)
    start = time.process_time()
    model.fit(task.X, task.y)
    about = {
        "data": data,
        "module": model.module,
        "training": model.training_ or "plain",
        "seed": seed,
        "fit seconds": time.process_time() - start,
        "accuracy": model.score(task.X_test, task.y_test),
    }
    rows = [
        {**about, "method": method, **row}
        for method in methods
        for row in _measure(model, task, method)
    ]
    return pd.DataFrame(rows)


def summarise(results: pd.DataFrame, by: Sequence[str]) -> pd.DataFrame:
    """The largest ratio of each quantity over the seeds, the mean accuracy and the slowest call."""
    names = results["quantity"].replace({"demographic_parity": "parity", "equalized_odds": "odds"})
    names = names.mask(names == "log_loss", "loss, order " + results["order"].astype(str))
    ratios = results.assign(quantity=names).pivot_table("ratio", by, "quantity", "max", sort=False)
    rest = results.groupby(list(by), sort=False).agg({"accuracy": "mean", "seconds": "max"})
    return rest[["accuracy"]].join(ratios).join(rest["seconds"]).reset_index()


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
