"""The table of arXiv 2507.04033 beside our rerun, and every solver at its default settings."""

import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from _common import parser, report, split

from skfairdro import ConstrainedNNClassifier
from skfairdro._cli.fairness import MEASURES, Trial, collect, run_trial, summarise
from skfairdro.datasets import load_acs_income
from skfairdro.fairness.solvers import SOLVERS
from skfairdro.metrics import fairness_gap

N_SEEDS = 10
# The saved output of experiments/model_plots.ipynb in github.com/humancompatible/train, commit
# 72e2e0d, in the order of MEASURES: means, then the standard deviations of the first four.
PUBLISHED = {
    "sgd": ([0.097, 0.176, 0.215, 0.171, 0.0084, 0.063, 0.043], [0.006, 0.016, 0.002, 0.009]),
    "penalty": ([0.100, 0.186, 0.213, 0.171, 0.0067, 0.066, 0.047], [0.006, 0.024, 0.002, 0.015]),
    "ghost": ([0.049, 0.096, 0.276, 0.211, 0.0028, 0.034, 0.046], [0.029, 0.039, 0.022, 0.033]),
    "alm": ([0.058, 0.114, 0.244, 0.221, 0.0033, 0.017, 0.026], [0.012, 0.014, 0.007, 0.017]),
    "ssl_alm": ([0.066, 0.117, 0.240, 0.215, 0.0040, 0.026, 0.025], [0.011, 0.023, 0.012, 0.022]),
    "switching": ([0.080, 0.144, 0.229, 0.175, 0.0017, 0.033, 0.031], [0.029, 0.05, 0.013, 0.031]),
}
OURS = {
    "`loss_parity` at 0.005": {},
    "`demographic_parity` at 0.04": {"criterion": "demographic_parity", "bound": 0.04},
    "`demographic_parity` at 0.025, 30 epochs": {
        "criterion": "demographic_parity",
        "bound": 0.025,
        "epochs": 30,
    },
}
TITLES = {"train_gap": "Train gap", "test_gap": "Test gap", "bound_met": "Bound met"}


def summaries(results):
    return pd.DataFrame([result["summary"] for result in results])


def rerun(folder):
    """Each published row above ours. Bold: more than two published deviations apart."""
    trials = [Trial(solver, seed) for solver in PUBLISHED for seed in range(N_SEEDS)]
    runs = summaries(collect(trials, folder, n_jobs=None))
    table = summarise(runs).set_index("solver")
    lines = []
    for solver, (means, deviations) in PUBLISHED.items():
        theirs = {
            name: f"{mean:.{4 if name == 'Wd' else 3}f}"
            for name, mean in zip(MEASURES, means, strict=True)
        }
        ours = table.loc[solver, [*MEASURES, "bound_met"]].to_dict()
        for name, mean, deviation in zip(MEASURES, means, deviations, strict=False):
            theirs[name] += f" ({deviation:.3f})"
            if abs(runs.loc[runs["solver"] == solver, name].mean() - mean) > 2 * deviation:
                ours[name] = f"**{ours[name]}**"
        lines.append({"Method": f"`{solver}`", "Source": "published", **theirs, "bound_met": ""})
        lines.append({"Method": "", "Source": "rerun", **ours})
    return pd.DataFrame(lines).rename(columns=TITLES)


def default_solver():
    lines = []
    for label, settings in OURS.items():
        runs = summaries(run_trial(Trial("auto", seed, **settings)) for seed in range(N_SEEDS))
        line = summarise(runs).iloc[0]
        lines.append({"Constraint": label, **line[[*MEASURES, "bound_met"]]})
    return pd.DataFrame(lines).rename(columns=TITLES)


def defaults():
    """Demographic parity by sex at 0.03 on Colorado, without the repair: means of three splits."""
    bunch = load_acs_income("CO")
    settings = {"unconstrained": {"constraint": None}}
    for solver in [*SOLVERS, "auto"]:
        settings[f"`{solver}`"] = {"solver": solver, "bound": 0.03, "repair": False}
    lines = []
    for label, options in settings.items():
        runs = []
        for seed in range(3):
            X, X_test, y, y_test, sex, sex_test = split(
                bunch.data, bunch.target, bunch.sensitive["SEX"], seed
            )
            model, start = (
                ConstrainedNNClassifier(**options, margin=None, module="mlp", random_state=seed),
                time.process_time(),
            )
            model.fit(X, y, sensitive_features=sex)
            seconds = time.process_time() - start
            train_gap = fairness_gap(y, model.predict(X), sensitive_features=sex)
            test_gap = fairness_gap(y_test, model.predict(X_test), sensitive_features=sex_test)
            runs.append([model.score(X_test, y_test), train_gap, test_gap, seconds])
        lines.append([label, *np.mean(runs, axis=0)])
    return pd.DataFrame(lines, columns=["Solver", "Accuracy", "Train gap", "Test gap", "CPU s"])


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--runs", type=Path, help="keep and reuse the paper's runs here")
    args = arguments.parse_args()
    warnings.simplefilter("ignore")  # without the repair, bounds are missed
    with tempfile.TemporaryDirectory() as scratch:
        report(args.output, "solvers_paper", rerun(args.runs or Path(scratch)))
    report(args.output, "solvers_auto", default_solver())
    report(args.output, "solvers_defaults", defaults(), ["", ".3f", ".3f", ".3f", ".1f"])


if __name__ == "__main__":
    main()
