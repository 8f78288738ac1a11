"""The plots of the smoothing benchmark."""

from typing import Any

import pandas as pd

from skfairdro._utils.optional import require

_CURVES = {"certified_accuracy": "all classes", "worst_class_accuracy": "worst class"}


def plot_results(results: pd.DataFrame) -> Any:
    """For each data set: certified accuracy against radius, and worst class against overall."""
    tasks = results.groupby("data", sort=False)
    figure = require("matplotlib.figure").Figure(
        figsize=(11, 0.6 + 3 * len(tasks)), layout="constrained"
    )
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
