"""Plots of rates by group, and of the trade between a score and the gap."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from skfairdro._data.groups.arguments import GroupData
from skfairdro._models.boosters import as_estimator
from skfairdro._utils.settings import cpu_by_default
from skfairdro._utils.text import spoken
from skfairdro._utils.types import Classifier, Estimator
from skfairdro._utils.validation import number
from skfairdro.inspection._audit.arguments import read_inputs
from skfairdro.inspection._audit.layout import group_heading, group_titles
from skfairdro.inspection._audit.sections.groups import group_table
from skfairdro.inspection._plot.base import ABOVE, Display, add_legend
from skfairdro.metrics._favourable import are_flags, unknown_favourable
from skfairdro.model_selection import fairness_frontier

_DEFAULT_RATES = ("selection_rate", "true_positive_rate", "false_positive_rate")
_MOST_GROUPS = 300
_BELOW = ABOVE | {"loc": "upper center", "bbox_to_anchor": (0.5, -0.16), "ncols": 2}


class GroupRatesDisplay(Display):
    """Each group's rates, with their confidence intervals.

    Parameters
    ----------
    groups : DataFrame
        The ``groups`` table of an audit.

    Attributes
    ----------
    ax_, figure_ : Matplotlib Axes and Figure
    errorbars_ : list
        The artists of each rate.

    Examples
    --------
    >>> from skfairdro.inspection import GroupRatesDisplay
    >>> display = GroupRatesDisplay.from_predictions(
    ...     [1, 0, 1, 0] * 5, [1, 1, 1, 0] * 5, sensitive_features=["m", "m", "f", "f"] * 5)
    >>> [label.get_text() for label in display.ax_.get_yticklabels()]
    ['f', 'm']
    """

    def __init__(self, groups: pd.DataFrame) -> None:
        self.groups = groups

    def plot(
        self, ax: Any = None, *, rates: str | Sequence[str] | None = None, **style: Any
    ) -> Self:
        """Draw ``rates``: by default the selection, true positive and false positive rates.

        Any column of ``groups`` that has an interval will do. ``style`` goes to ``errorbar``.
        """
        table = self.groups
        known = [name for name in table if f"{name}_low" in table]
        rates = [rates] if isinstance(rates, str) else rates
        rates = [name for name in _DEFAULT_RATES if name in known] if rates is None else rates
        if not rates or not set(rates) <= set(known):
            raise ValueError(f"rates must be among {known}; got {rates!r}. Most need true labels.")
        if len(table) > _MOST_GROUPS:
            raise ValueError(
                f"groups has {len(table):,} rows, and a plot is readable up to {_MOST_GROUPS}. "
                "Plot a part: GroupRatesDisplay(report.groups.nsmallest(40, 'selection_rate'))."
            )
        ax = self._axes(ax, height=1.8 + len(table) * (0.12 + 0.07 * len(rates)))
        places = np.arange(len(table))
        self.errorbars_ = []
        for i, name in enumerate(rates):
            value = table[name]
            errors = np.abs([value - table[f"{name}_low"], table[f"{name}_high"] - value])
            offset = 0.7 * (i + 0.5) / len(rates) - 0.35
            options = {"fmt": "osD^v"[i % 5], "markersize": 4, **style}
            self.errorbars_.append(ax.errorbar(value, places + offset, xerr=errors, **options))
        ax.set_yticks(places, _labels(table.index), parse_math=False)
        ax.set_yticks(places[1:] - 0.5, minor=True)
        ax.tick_params(axis="y", which="both", length=0)
        ax.grid(False, axis="y")
        ax.grid(True, axis="y", which="minor", alpha=0.3)
        ax.set_ylabel(group_heading(table.index), parse_math=False)
        ax.set(xlabel="Rate, with its confidence interval", ylim=(len(table) - 0.5, -0.5))
        points = [bars.lines[0] for bars in self.errorbars_]
        add_legend(ax, points, list(map(spoken, rates)), ncols=3, **ABOVE)
        return self

    @classmethod
    def from_estimator(
        cls,
        estimator: Classifier,
        X: Any,
        y: Any = None,
        *,
        sensitive_features: Any = None,
        rates: str | Sequence[str] | None = None,
        pos_label: Any = None,
        missing_groups: str | None = None,
        confidence: float = 0.95,
        ax: Any = None,
        **style: Any,
    ) -> Self:
        """Plot the rates of a fitted classifier. Arguments are as in :func:`~skfairdro.audit`."""
        options = {"pos_label": pos_label, "missing_groups": missing_groups}
        table = _rates(as_estimator(estimator), X, y, sensitive_features, confidence, options)
        return cls(table).plot(ax, rates=rates, **style)

    @classmethod
    def from_predictions(
        cls,
        y_true: Any,
        y_pred: Any,
        *,
        sensitive_features: Any,
        rates: str | Sequence[str] | None = None,
        pos_label: Any = None,
        missing_groups: str = "raise",
        confidence: float = 0.95,
        ax: Any = None,
        **style: Any,
    ) -> Self:
        """Plot the rates of given decisions. ``y_true`` may be None."""
        options = {"y_pred": y_pred, "pos_label": pos_label, "missing_groups": missing_groups}
        table = _rates(None, None, y_true, sensitive_features, confidence, options)
        return cls(table).plot(ax, rates=rates, **style)


def _labels(index: pd.Index) -> list[str]:
    """Each group's title. In a table by attribute, the attribute names its own groups."""
    if (index.names[0], index.names[-1]) != ("attribute", "group"):
        return group_titles(index)
    attributes, labels = index.get_level_values(0), np.empty(len(index), dtype=object)
    for name in attributes.unique():
        own = index[attributes == name].droplevel(0)
        labels[attributes == name] = (
            [f"{name}: {title}" for title in group_titles(own)]
            if own.nlevels == 1
            else group_titles(own.set_names([*own.names[:-1], name]))
        )
    return labels.tolist()


@cpu_by_default()
def _rates(
    model: Classifier | None, X: Any, y: Any, groups: Any, confidence: float, options: dict
) -> pd.DataFrame:
    number(0, 1, "()").check("confidence", confidence)
    audited = read_inputs(model, X, y, GroupData(groups), alpha=1 - confidence, **options)
    if audited.regression:
        raise ValueError(f"{type(model).__name__} is a regressor, and rates are a classifier's.")
    classes = audited.decisions.classes
    if len(classes) == 2 and not (audited.favourable or are_flags(classes)):
        raise unknown_favourable("What the rates count", classes)
    return group_table(audited)


class FrontierDisplay(Display):
    """A score against the held-out gap, for each bound, each dropped column and the incumbent.

    Parameters
    ----------
    frontier : DataFrame
        The result of :func:`~skfairdro.model_selection.fairness_frontier`. The incumbent is its
        ``attrs["baseline"]``, if it has one.

    Attributes
    ----------
    ax_, figure_ : Matplotlib Axes and Figure
    errorbar_ : Matplotlib ErrorbarContainer
    baseline_ : Matplotlib ErrorbarContainer or None
        The incumbent's mark.
    dropped_ : list
        The mark of each model that does without a column.

    Examples
    --------
    >>> import pandas as pd
    >>> from skfairdro.inspection import FrontierDisplay
    >>> frontier = pd.DataFrame({"bound": [0.02, 0.1], "gap": [0.03, 0.1], "gap_low": [0.01, 0.08],
    ...                          "gap_high": [0.05, 0.12], "accuracy": [0.78, 0.8]})
    >>> FrontierDisplay(frontier).plot().ax_.get_ylabel()
    'accuracy'
    """

    def __init__(self, frontier: pd.DataFrame) -> None:
        self.frontier = frontier

    def plot(
        self, ax: Any = None, *, score: str | None = None, name: str | None = None, **style: Any
    ) -> Self:
        """Draw the column ``score``, by default the first. ``name`` goes in the legend."""
        columns = self.frontier.get("dropped", pd.Series(None, self.frontier.index, object))
        table, dropped = self.frontier[columns.isna()], self.frontier[columns.notna()]
        table = table.sort_values("gap" if table["bound"].dtype == "O" else "bound")
        others = [c for c in table if c not in ("bound", "dropped", "gap", "gap_low", "gap_high")]
        scores = sorted(others, key=lambda c: str(c).startswith("gap_"))  # an attribute's gap
        score = scores[0] if score is None else score
        if score not in scores:
            raise ValueError(f"score must be one of {scores}; got {score!r}.")
        ax, gap = self._axes(ax, 4.2 + 0.15 * len(dropped)), table["gap"]
        errors = np.maximum([gap - table["gap_low"], table["gap_high"] - gap], 0)
        options = {"fmt": "o-", "elinewidth": 0.8, "capsize": 2, **style}
        self.errorbar_ = ax.errorbar(gap, table[score], xerr=errors, **options)
        # Bounds that are too loose to bind give the same model; one label serves for them all.
        spans = np.ptp(table[["gap", score]].fillna(0).to_numpy(), axis=0) / 25
        last = np.full(2, np.inf)
        for bound, point in zip(table["bound"], table[["gap", score]].to_numpy(), strict=True):
            if (np.abs(point - last) > spans).any():
                label = str(bound) if isinstance(bound, dict) else f"{bound:g}"
                ax.annotate(label, point, (-5, 5), textcoords="offset points", ha="right")
                last = point
        ax.margins(y=0.1)
        ax.set_xlabel("Held-out gap, with its 95% interval (points are labelled by bound)")
        ax.set_ylabel(score, parse_math=False)
        marks = (
            [] if name is None and dropped.empty else [(self.errorbar_, name or "under a bound")]
        )
        of, self.baseline_, self.dropped_ = "" if name is None else f" of {name}", None, []
        if score in (point := self.frontier.attrs.get("baseline", {})):
            self.baseline_ = _mark(ax, point, score, fmt="D", color="black")
            marks.append((self.baseline_, f"incumbent{of}"))
        for k, row in enumerate(dropped.to_dict("records")):
            self.dropped_.append(_mark(ax, row, score, fmt="s^vPX"[k % 5]))
            marks.append((self.dropped_[-1], f"incumbent{of} without {row['dropped']}"))
        if marks:
            place = _BELOW if len(dropped) else {}
            add_legend(
                ax, [bars.lines[0] for bars, _ in marks], [text for _, text in marks], **place
            )
        return self

    @classmethod
    def from_estimator(
        cls,
        estimator: Estimator,
        X: Any,
        y: Any,
        *,
        bounds: Sequence[Any],
        sensitive_features: Any = None,
        control_features: Any = None,
        groups: Any = None,
        scoring: Any = "accuracy",
        cv: Any = None,
        n_jobs: int | None = None,
        baseline: Estimator | None = None,
        drop: int = 0,
        feature_groups: Any = None,
        name: str | None = None,
        ax: Any = None,
        **style: Any,
    ) -> Self:
        """Run :func:`~skfairdro.model_selection.fairness_frontier` and plot its result."""
        frontier = fairness_frontier(
            estimator,
            X,
            y,
            sensitive_features=sensitive_features,
            control_features=control_features,
            groups=groups,
            bounds=bounds,
            scoring=scoring,
            cv=cv,
            n_jobs=n_jobs,
            baseline=baseline,
            drop=drop,
            feature_groups=feature_groups,
        )
        return cls(frontier).plot(ax, name=name, **style)


def _mark(ax: Any, point: Any, score: str, **style: Any) -> Any:
    """One model of a frontier on its own."""
    reach = np.maximum([[point["gap"] - point["gap_low"]], [point["gap_high"] - point["gap"]]], 0)
    options = {"elinewidth": 0.8, "capsize": 2, "zorder": 3, **style}
    return ax.errorbar(point["gap"], point[score], xerr=reach, **options)
