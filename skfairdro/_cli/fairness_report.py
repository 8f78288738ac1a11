"""The table and the plots of the fairness benchmark."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._cli.fairness_trial import METHODS, N_BINS
from skfairdro._utils.optional import require

MEASURES = ["Ind", "Sp", "Ina", "Sf", "Wd", "train_gap", "test_gap"]
_SETTING = ["criterion", "bound", "attribute"]
_COLOURS = {method: f"C{index}" for index, method in enumerate(METHODS)}

Results = dict[str, list[dict[str, Any]]]


def summarise(runs: pd.DataFrame) -> pd.DataFrame:
    """The paper's table: the mean and standard deviation over seeds of each measure."""
    runs = _complete(runs)
    lines = []
    keys = [*_SETTING, "solver", "swept", "factor"]
    for (*setting, solver, swept, factor), seeds in runs.groupby(keys, sort=False):
        line = dict(zip(_SETTING, setting, strict=True))
        line["solver"] = f"{solver}, {_short(swept)} x{factor:g}" if swept else solver
        line |= {name: _mean_and_sd(seeds[name], 4 if name == "Wd" else 3) for name in MEASURES}
        line["bound_met"] = f"{seeds['feasible'].eq(True).sum()} of {len(seeds)}"
        if runs["diverged"].any():
            line["diverged"] = seeds["diverged"].sum()
        lines.append(line | {"seconds": round(seeds["seconds"].mean(), 1)})
    return pd.DataFrame(lines)


def write_plots(results: list[dict[str, Any]], folder: Path) -> None:
    """For each criterion, bound and attribute: progress, scores by group, and any sweep."""
    runs = _complete(pd.DataFrame([result["summary"] for result in results]))
    for (criterion, bound, attribute), part in runs.groupby(_SETTING):
        plain: Results = defaultdict(list)
        for index, solver in part["solver"][(part["swept"] == "") & ~part["diverged"]].items():
            plain[solver].append(results[index])
        figures: dict[str, Any] = {}
        if plain:
            figures.update(progress=_progress(plain, bound), scores=_scores(plain))
        if part["swept"].ne("").any():
            figures["sweep"] = _sweep(part, bound)
        for name, figure in figures.items():
            figure.suptitle(f"{criterion} at most {bound:g}, by {attribute}")
            figure.savefig(folder / f"{name}_{criterion}_{bound:g}_{attribute}.png", dpi=120)


def _complete(runs: pd.DataFrame) -> pd.DataFrame:
    """With every column, which is not a given if all the runs diverged."""
    return runs.reindex(columns=runs.columns.union([*MEASURES, "feasible", "seconds"], sort=False))


def _short(parameter: str) -> str:
    return parameter.removeprefix("solver__")


def _mean_and_sd(values: pd.Series, digits: int) -> str:
    mean = f"{values.mean():.{digits}f}"
    return f"{mean} ({values.std():.{digits}f})" if values.count() > 1 else mean


def _figure(width: float, height: float) -> Any:
    return require("matplotlib.figure").Figure(figsize=(width, height), layout="constrained")


def _progress(results: Results, bound: float) -> Any:
    figure = _figure(11, 4.2)
    axes = figure.subplots(1, 2, sharex=True)
    for solver, seeds in results.items():
        traces = [pd.DataFrame(seed["trace"]) for seed in seeds]
        ends = [trace["seconds"].iloc[-1] for trace in traces]
        times = np.linspace(0, np.median(ends), 100)
        # Each seed is stretched to the median duration, so that all the curves end together.
        traces = [t.assign(seconds=t["seconds"] / t["seconds"].iloc[-1]) for t in traces]
        for ax, name in zip(axes, ("loss", "gap"), strict=True):
            curves = [np.interp(times, t["seconds"] * times[-1], t[name]) for t in traces]
            low, median, high = np.quantile(curves, [0.25, 0.5, 0.75], axis=0)
            ax.plot(times, median, color=_COLOURS[solver], label=solver, marker="o", markevery=[-1])
            ax.fill_between(times, low, high, color=_COLOURS[solver], alpha=0.15, linewidth=0)
    axes[1].axhline(bound, color="black", linestyle="--", linewidth=1, label="bound")
    for ax, label in zip(axes, ("Training loss", "Training gap"), strict=True):
        ax.set(xlabel="CPU seconds (median and quartiles of the seeds)", ylabel=label)
    figure.legend(*axes[1].get_legend_handles_labels(), loc="outside right center")
    return figure


def _scores(results: Results) -> Any:
    n_columns = min(len(results), 4)
    n_rows = -(-len(results) // n_columns)
    figure = _figure(3 * n_columns + 2, 2.5 * n_rows + 0.8)
    axes = figure.subplots(n_rows, n_columns, sharey=True, squeeze=False).ravel()
    for ax, (solver, seeds) in zip(axes, results.items(), strict=False):
        for group in seeds[0]["histograms"]:
            counts = np.sum([seed["histograms"][group] for seed in seeds], axis=0)
            ax.stairs(N_BINS * counts / counts.sum(), np.linspace(0, 1, N_BINS + 1), label=group)
        ax.set(title=solver, yscale="log")
    for ax in axes[len(results) :]:
        ax.remove()
    figure.supxlabel("Predicted probability on the test rows", fontsize="medium")
    figure.supylabel("Density", fontsize="medium")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center")
    return figure


def _sweep(runs: pd.DataFrame, bound: float) -> Any:
    figure = _figure(11, 4.2)
    axes = figure.subplots(1, 2, sharex=True)
    for solver, own in runs.groupby("solver", sort=False):
        names = own["swept"][own["swept"] != ""].unique()
        for name, style in zip(names, ("o-", "s:"), strict=False):
            means = own[own["swept"].isin(["", name])].groupby("factor")[MEASURES].mean()
            for ax, measure in zip(axes, ("Ina", "train_gap"), strict=True):
                label = f"{solver}, {_short(name)}"
                ax.semilogx(means[measure], style, color=_COLOURS[solver], label=label)
    axes[1].axhline(bound, color="black", linestyle="--", linewidth=1, label="bound")
    for ax, label in zip(axes, ("Test error", "Training gap"), strict=True):
        ax.set(xlabel="Factor on the step size", ylabel=label)
    figure.legend(*axes[1].get_legend_handles_labels(), loc="outside right center")
    return figure
