"""Compare ways to raise the certified accuracy of a smoothed classifier's worst class."""

import argparse
import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from tqdm.auto import tqdm

from skfairdro._cli.arguments import count, output_folder
from skfairdro._cli.smoothing_plots import plot_results
from skfairdro._utils.optional import require
from skfairdro.datasets import load_letter, load_satimage
from skfairdro.smoothing import SmoothedClassifier

BASELINE = "Gaussian"
RECIPES: dict[str, dict[str, Any]] = {
    BASELINE: {},
    "eigenvalue 0.5": {"eigenvalue_penalty": 0.5},
    "eigenvalue 1": {"eigenvalue_penalty": 1.0},
    "eigenvalue 2": {"eigenvalue_penalty": 2.0},
    "reweighting": {"class_weight": "certified"},
    "reweighting + SmoothAdv": {"class_weight": "certified", "adversarial": True},
}
N_SAMPLES = 1000
FINE_TUNING_EPOCHS = 10
_RADII_IN_SIGMAS = np.arange(10) / 4
_KEY = """
Certified accuracy is the share of rows that are both classified correctly and certified, here at a
radius equal to the standard deviation of the noise.
"lowest seed" is the worst class in the worst run, and "95% bound" is a lower confidence bound on
the worst class. "class std" is the standard deviation over the classes. The changes are in
percentage points, against plain training with Gaussian noise.
"""


@dataclass(frozen=True)
class Task:
    """A data set whose last ``n_test`` rows are its test part, and how to train on it."""

    name: str
    X: Any
    y: Any
    n_test: int
    sigma: float
    gaussian_epochs: int
    hidden_layer_sizes: tuple[int, ...] = (128, 128)
    feature_scale: str | None = "std"

    def evaluate(self, model: SmoothedClassifier) -> pd.DataFrame:
        """The model's report on the test rows, with radii also in multiples of sigma."""
        test = slice(-self.n_test, None)
        radii = self.sigma * _RADII_IN_SIGMAS
        report = model.worst_class_report(self.X[test], self.y[test], radii, N_SAMPLES)
        return report.reset_index().assign(data=self.name, sigmas=_RADII_IN_SIGMAS)


def load_task(name: str) -> Task:
    """``"satimage"`` or ``"letter"``, with its customary test rows."""
    if name == "satimage":
        data = load_satimage()
        return Task(name, data.data, data.target, n_test=2000, sigma=0.5, gaussian_epochs=60)
    data = load_letter()
    return Task(name, data.data, data.target, n_test=4000, sigma=0.25, gaussian_epochs=40)


def compare(task: Task, seed: int, recipes: Sequence[str]) -> pd.DataFrame:
    """Train under Gaussian noise once, then fine-tune a copy by each recipe, for equal epochs."""
    X, y = task.X[: -task.n_test], task.y[: -task.n_test]
    base = SmoothedClassifier(
        sigma=task.sigma,
        feature_scale=task.feature_scale,
        module="mlp",
        hidden_layer_sizes=task.hidden_layer_sizes,
        max_epochs=task.gaussian_epochs,
        batch_size=128,
        learning_rate=0.002,  # the peak of one cycle, whose mean is Adam's usual 0.001
        weight_decay=0,
        shrinkage=0,
        random_state=seed,
    ).fit(X, y)
    base.set_params(warm_start=True, max_epochs=FINE_TUNING_EPOCHS, learning_rate=0.001)
    reports = []
    for name in recipes:
        model = copy.deepcopy(base).set_params(**RECIPES[name]).fit(X, y)
        reports.append(task.evaluate(model).assign(recipe=name, seed=seed))
    return pd.concat(reports, ignore_index=True)


def summarise(results: pd.DataFrame) -> pd.DataFrame:
    """Means over seeds at radius sigma, in percent, and the change from Gaussian training."""
    by_recipe = results[results["sigmas"] == 1].groupby(["data", "recipe"], sort=False)
    table = 100 * by_recipe.agg(
        **{
            "worst class": ("worst_class_accuracy", "mean"),
            "lowest seed": ("worst_class_accuracy", "min"),
            "95% bound": ("worst_class_lower", "mean"),
            "overall": ("certified_accuracy", "mean"),
            "class std": ("class_std", "mean"),
        }
    )
    for column in ("worst class", "overall"):
        baseline = table[column].xs(BASELINE, level="recipe")
        table[f"{column} change"] = table[column].sub(baseline, level="data")
    return table.reset_index()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The options of ``skfairdro benchmark smoothing``."""
    names = ["satimage", "letter"]
    parser.add_argument(
        "--datasets",
        nargs="+",
        choices=names,
        default=names,
        help="the tables to use (default: both)",
    )
    parser.add_argument(
        "--seeds", type=count, default=3, help="runs of each training recipe (default: 3)"
    )
    parser.add_argument("--n-jobs", type=int, help="parallel runs; -1 uses every core")
    parser.add_argument(
        "--output", type=Path, default=Path("benchmark-smoothing"), help="folder for the results"
    )


def run_tasks(
    tasks: Sequence[Task],
    n_seeds: int,
    recipes: Sequence[str] = tuple(RECIPES),
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """A row for each task, seed, recipe and radius."""
    runs = [delayed(compare)(task, seed, recipes) for task in tasks for seed in range(n_seeds)]
    return pd.concat(Parallel(n_jobs=n_jobs)(tqdm(runs, unit="run")), ignore_index=True)


def run(args: argparse.Namespace) -> None:
    """Run the comparison, print its summary, and write the tables and the plots."""
    require("matplotlib")  # before the long part
    output = output_folder(args.output)
    tasks = [load_task(name) for name in dict.fromkeys(args.datasets)]
    results = run_tasks(tasks, args.seeds, n_jobs=args.n_jobs)
    summary = summarise(results)
    results.to_csv(output / "smoothing_runs.csv", index=False)
    summary.to_csv(output / "smoothing_summary.csv", index=False)
    plot_results(results).savefig(output / "smoothing.png", dpi=110)
    print(f"Certified test accuracy in %, mean of {args.seeds} run(s)")
    print(summary.round(1).to_string(index=False))
    print(_KEY)
    print(f"Tables and plots are in {output}")
