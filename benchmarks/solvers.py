"""The table of arXiv 2507.04033 beside our rerun of it, and our default solver on the same task."""

import pandas as pd
from _common import parser, report

from skfairdro._cli.fairness import Trial, run_trial

N_SEEDS = 5
MEASURES = {"Ind": "Independence", "Sp": "Separation", "Sf": "Sufficiency", "Ina": "Error"}
# The saved output of experiments/model_plots.ipynb in github.com/humancompatible/train, commit
# 72e2e0d: the mean and the standard deviation of each of MEASURES.
PUBLISHED = {
    "sgd": [(0.097, 0.006), (0.176, 0.016), (0.171, 0.009), (0.215, 0.002)],
    "penalty": [(0.100, 0.006), (0.186, 0.024), (0.171, 0.015), (0.213, 0.002)],
    "ghost": [(0.049, 0.029), (0.096, 0.039), (0.211, 0.033), (0.276, 0.022)],
    "alm": [(0.058, 0.012), (0.114, 0.014), (0.221, 0.017), (0.244, 0.007)],
    "ssl_alm": [(0.066, 0.011), (0.117, 0.023), (0.215, 0.022), (0.240, 0.012)],
    "switching": [(0.080, 0.029), (0.144, 0.050), (0.175, 0.031), (0.229, 0.013)],
}


def cell(ours, mean=None, deviation=None):
    """Our mean and the published one. Ours is bold if they are over two deviations apart."""
    if mean is None:
        return f"{ours:.3f}"
    stars = "**" if abs(ours - mean) > 2 * deviation else ""
    return f"{stars}{ours:.3f}{stars} ({mean:.3f})"


def rerun(solver):
    runs = pd.DataFrame([run_trial(Trial(solver, seed))["summary"] for seed in range(N_SEEDS)])
    published = PUBLISHED.get(solver, [()] * len(MEASURES))
    row = {"Solver": f"`{solver}`"}
    for (name, title), theirs in zip(MEASURES.items(), published, strict=True):
        row[title] = cell(runs[name].mean(), *theirs)
    row["Test gap"] = runs["test_gap"].mean()
    return row | {"Bound met": f"{runs['feasible'].eq(True).sum()}/{len(runs)}"}


def main():
    args = parser(__doc__).parse_args()
    report(args.output, "solvers", pd.DataFrame(map(rerun, [*PUBLISHED, "auto"])))


if __name__ == "__main__":
    main()
