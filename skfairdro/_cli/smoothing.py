"""Compare ways to raise the certified accuracy of a smoothed classifier's worst class."""

import argparse
import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from joblib import delayed

from skfairdro._cli.shared import Options, new_figure, run_all
from skfairdro._utils.validation import integer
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
_CURVES = {"certified_accuracy": "all classes", "worst_class_accuracy": "worst class"}
_RADII_IN_SIGMAS = np.arange(10) / 4
_KEY = """
Certified accuracy is the share of rows that are both classified correctly and certified, here at a
radius equal to the standard deviation of the noise.
"lowest seed" is the worst class in the worst run, and "95% bound" is a lower confidence bound on
the worst class. "class std" is the standard deviation over the classes. The changes are in
percentage points, against plain training with Gaussian noise."""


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
    tuning_epochs: int = 10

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
    base.set_params(warm_start=True, max_epochs=task.tuning_epochs, learning_rate=0.001)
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


def add_arguments(options: Options) -> None:
    names = ["satimage", "letter"]
    options.add("--datasets", "the tables to use", names, choices=names)
    options.add("--seeds", "runs of each training recipe", 3, integer(1), type=int)


def run_tasks(
    tasks: Sequence[Task],
    n_seeds: int,
    recipes: Sequence[str] = tuple(RECIPES),
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """A row for each task, seed, recipe and radius."""
    runs = [delayed(compare)(task, seed, recipes) for task in tasks for seed in range(n_seeds)]
    return pd.concat(run_all(runs, n_jobs), ignore_index=True)


def run(args: argparse.Namespace) -> None:
    """Run the comparison, print its summary, and write the tables and the plots."""
    tasks = [load_task(name) for name in dict.fromkeys(args.datasets)]
    results = run_tasks(tasks, args.seeds, n_jobs=args.n_jobs)
    summary = summarise(results)
    results.to_csv(args.output / "smoothing_runs.csv", index=False)
    summary.to_csv(args.output / "smoothing_summary.csv", index=False)
    plot_results(results).savefig(args.output / "smoothing.png", dpi=110)
    print(f"Certified test accuracy in %, mean of {args.seeds} run(s)")
    print(summary.round(1).to_string(index=False))
    print(_KEY)


def plot_results(results: pd.DataFrame) -> Any:
    """For each data set: certified accuracy against radius, and worst class against overall."""
    tasks = results.groupby("data", sort=False)
    figure = new_figure(11, 0.6 + 3 * len(tasks))
    colors = {recipe: f"C{index}" for index, recipe in enumerate(results["recipe"].unique())}
    grid = figure.subplots(len(tasks), 3, squeeze=False)
    for (*curves, trade_off), (name, runs) in zip(grid, tasks, strict=True):
        for recipe, rows in runs.groupby("recipe", sort=False):
            means = 100 * rows.groupby("radius")[list(_CURVES)].mean()
            for ax, column in zip(curves, _CURVES, strict=True):
                ax.plot(means[column], color=colors[recipe], label=recipe)
            at_sigma = 100 * rows.loc[rows["sigmas"] == 1, list(_CURVES)]
            trade_off.scatter(*at_sigma.to_numpy().T, color=colors[recipe], s=22)
        for ax, title in zip(curves, _CURVES.values(), strict=True):
            ax.set(title=f"{name}: {title}", xlabel="radius", ylabel="certified accuracy (%)")
            ax.set_ylim(0, 100)
        trade_off.set(
            title=f"{name}: runs at radius sigma",
            xlabel="all classes (%)",
            ylabel="worst class (%)",
        )
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    return figure
