"""Accuracy, gaps and CPU time of our estimator, without a margin, beside other fairness libraries.

Needs the ``peers`` extra. Every run is kept in the file ``--rows``, so ``--methods ours`` measures
one method again and takes the others from there.
"""

import time
import warnings
from pathlib import Path

import _peers
import numpy as np
import pandas as pd
from _common import load_by_sex, load_national, parser, read, report, split
from _peers import Task
from fairlearn.metrics import demographic_parity_difference, equalized_odds_difference
from tqdm.auto import tqdm

from skfairdro.datasets import load_acs_income

TASKS = {
    "none": Task(None, np.nan),
    "A": Task("demographic_parity", 0.02),
    "B": Task("equalized_odds", 0.03),
    "C": Task("demographic_parity", 0.05, with_race=True),
}
METHODS = {
    "ours": ("**skfairdro**, no margin", _peers.ours),
    "boosting": ("Boosting, unconstrained", _peers.boosting),
    "reduction": ("fairlearn ExponentiatedGradient, boosting", _peers.exponentiated_gradient),
    "adversarial": ("fairlearn Adversarial", _peers.adversarial),
    "cooper": ("Cooper", _peers.cooper_strict),
    "humancompatible": ("humancompatible-train ALM", _peers.humancompatible_alm),
    "oxonfair": ("OxonFair, boosting, inferred groups", _peers.oxonfair),
    "threshold": (
        "fairlearn ThresholdOptimizer, boosting (needs the group to predict)",
        _peers.threshold_optimizer,
    ),
}
OTHER_TABLES = ["Adult", "AZ", "MA", "VA"]
KEY = ["table", "task", "method", "seed"]


def load(table, folder):
    """Inputs, labels, and for each row whether it is of a man and of a White person."""
    if table == "Adult":
        X, y, sex = load_by_sex(folder, "adult")
        X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))
        return X, y, np.column_stack([sex == "Male", read(folder, "adult")["race"] == "White"])
    if table == "CO":
        bunch = load_acs_income("CO")
        X, y, sensitive = bunch.data, bunch.target.astype(int), bunch.sensitive
    else:
        X, y, sensitive = load_national(folder, table)
    return X, y, np.column_stack([sensitive["SEX"] == 1, sensitive["RAC1P"] == 1])


def measure(data, task, method, seed):
    X, y, flags = data
    groups = flags[:, 0] + 2 * flags[:, 1] * task.with_race
    X_train, X_test, y_train, y_test, g_train, g_test = split(X, y, groups, seed)
    start = time.process_time()
    predict = method(X_train, y_train, g_train, task, seed)
    seconds = time.process_time() - start
    odds = task.constraint == "equalized_odds"
    gap = equalized_odds_difference if odds else demographic_parity_difference
    predicted = predict(X_test, g_test)
    return {
        "accuracy": np.mean(predicted == y_test),
        "train_gap": gap(y_train, predict(X_train, g_train), sensitive_features=g_train),
        "test_gap": gap(y_test, predicted, sensitive_features=g_test),
        "seconds": seconds,
    }


def planned(table, methods, n_seeds):
    """The (task, method, seed) of each run on a table."""
    if table != "CO":
        methods = [name for name in methods if name in ("ours", "boosting", "reduction")]
    for method in methods:
        tasks = {"ours": TASKS, "boosting": ["none"]}.get(method, "ABC")
        yield from ((task, method, seed) for task in tasks for seed in range(n_seeds))


def summary(rows):
    """One line a method: its means on each task, how often it met the bound, and its time."""

    def cell(runs, task):
        if runs.empty:
            return ""
        means = runs[["accuracy", "train_gap", "test_gap"]].mean()
        return " / ".join(f"{value:.3f}" for value in means[: 1 if task == "none" else 3])

    lines = []
    for method, (label, _) in METHODS.items():
        runs = rows[rows["method"] == method]
        if runs.empty:
            continue
        bounded = runs[runs["task"] != "none"]
        met = bounded["train_gap"] <= [TASKS[task].bound for task in bounded["task"]]
        cells = {task: cell(runs[runs["task"] == task], task) for task in TASKS}
        seconds = (bounded if len(met) else runs)["seconds"].median()
        lines.append(
            {"Method": label, "Unconstrained": cells.pop("none"), **cells}
            | {"Bound met": f"{met.sum()} of {len(met)}" if len(met) else ""}
            | {"CPU": f"{seconds:.1f} s"}
        )
    return pd.DataFrame(lines)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--methods", nargs="*", choices=METHODS, default=list(METHODS))
    arguments.add_argument("--tables", nargs="*", choices=["CO", *OTHER_TABLES])
    arguments.add_argument("--rows", type=Path, default=Path("build/peers.csv"))
    args = arguments.parse_args()
    warnings.simplefilter("ignore")
    args.rows.parent.mkdir(parents=True, exist_ok=True)
    for table in args.tables or ["CO", *OTHER_TABLES]:
        data = load(table, args.data)
        plan = list(planned(table, args.methods, n_seeds=3 if table == "CO" else 1))
        for task, method, seed in tqdm(plan, desc=table):
            row = dict(zip(KEY, (table, task, method, seed), strict=True))
            row |= measure(data, TASKS[task], METHODS[method][1], seed)
            pd.DataFrame([row]).to_csv(
                args.rows, mode="a", header=not args.rows.exists(), index=False
            )
    rows = pd.read_csv(args.rows).drop_duplicates(KEY, keep="last")
    report(args.output, "peers", summary(rows[rows["table"] == "CO"]))
    others = {table: summary(rows[rows["table"] == table]) for table in OTHER_TABLES}
    table = pd.concat(others, names=["Table"]).reset_index("Table")
    report(args.output, "peers_other_tables", table)


if __name__ == "__main__":
    main()
