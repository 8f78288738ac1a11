"""The plot of training histories."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from skfairdro._utils.text import spoken
from skfairdro._utils.validation import options, require
from skfairdro.inspection._plot.base import Display, add_legend, outer_model

_AGAINST = {"epoch": "Epoch", "time": "Seconds of training"}
_FIRST = ["train_loss", "gap", "violation"]


class TrainingHistoryDisplay(Display):
    """The loss, the gap and whatever else training recorded, a panel for each, of one or more fits.

    Parameters
    ----------
    history : DataFrame, list or dict
        An estimator's ``history_``, or a dict of them by name. A list holds runs of one method,
        such as with other seeds. They are drawn as their median, in a band between the quartiles.
    bound : float, optional
        Drawn as a dashed line in the panel of the gap.

    Attributes
    ----------
    axes_ : ndarray of Matplotlib Axes
    ax_ : Matplotlib Axes
        The first of them.
    figure_ : Matplotlib Figure
    lines_ : list
        Those of each panel in turn.

    Examples
    --------
    >>> import pandas as pd
    >>> from skfairdro.inspection import TrainingHistoryDisplay
    >>> history = pd.DataFrame({"epoch": [1, 2], "train_loss": [0.6, 0.5]})
    >>> TrainingHistoryDisplay(history).plot().ax_.get_ylabel()
    'train loss'
    """

    def __init__(self, history: Any, bound: float | None = None) -> None:
        self.history, self.bound = history, bound

    def plot(
        self,
        ax: Any = None,
        *,
        columns: str | Sequence[str] | None = None,
        against: str = "epoch",
        **style: Any,
    ) -> Self:
        """Draw ``columns`` on ``ax``, one Axes for each, ``against`` ``"epoch"`` or ``"time"``.

        By default they are those that all the fits have, as far as there is room.
        """
        options(*_AGAINST).check("against", against)
        fits = {name: _quartiles(runs, against) for name, runs in _by_name(self.history).items()}
        columns = _chosen([middle for _, middle, _ in fits.values()], columns, ax)
        if ax is None:
            size = 6.4, 1.2 + 1.8 * len(columns)
            pyplot = require("matplotlib.pyplot")
            _, ax = pyplot.subplots(len(columns), sharex=True, figsize=size, layout="constrained")
        self.axes_ = np.ravel(ax)
        if len(self.axes_) != len(columns):
            raise ValueError(f"ax holds {len(self.axes_)} Axes; pass one for each of {columns}.")
        self.lines_: list[Any] = []
        for panel, column in zip(self.axes_, columns, strict=True):
            for quartiles in fits.values():
                self._draw(panel, column, quartiles, {"marker": ".", **style})
            if column == "gap" and self.bound is not None:
                panel.axhline(self.bound, color="black", linestyle="--", linewidth=1)
            panel.set_ylabel(spoken(column), parse_math=False)
            panel.locator_params(axis="x", integer=against == "epoch")
            panel.grid(True, alpha=0.3)
        for panel in self.axes_:
            if (place := panel.get_subplotspec()) is None or place.is_last_row():
                panel.set_xlabel(_AGAINST[against])
        self.axes_[-1].set_xlabel(_AGAINST[against])
        if isinstance(self.history, Mapping):
            add_legend(self.axes_[0], self.lines_[: len(fits)], list(fits))
        self._axes(self.axes_[0])
        return self

    def _draw(
        self, panel: Any, column: str, quartiles: list[pd.DataFrame], style: dict[str, Any]
    ) -> None:
        """A fit without this column draws an empty line, so that each keeps its colour."""
        low, middle, high = quartiles
        values = middle.reindex(columns=[column])[column]
        self.lines_ += panel.plot(middle.index, values, **style)
        if column in middle and not low[column].equals(high[column]):
            shade = {"color": self.lines_[-1].get_color(), "alpha": 0.2, "linewidth": 0}
            panel.fill_between(middle.index, low[column], high[column], **shade)

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        *,
        columns: str | Sequence[str] | None = None,
        against: str = "epoch",
        ax: Any = None,
        **style: Any,
    ) -> Self:
        """Plot the history of a fitted estimator, which may be inside a Pipeline or search.

        Pass a dict of them by name to compare fits, and a list for the runs of one method.
        """
        bounds: set[Any] = set()

        def read(fitted: Any) -> pd.DataFrame:
            check_is_fitted(fitted)
            needed = "an estimator that trained a net"
            nested = outer_model(fitted, cls, needed, lambda model: hasattr(model, "history_"))
            if "gap" in (history := nested.model.history_):
                bound = nested.info.result and nested.info.result.request.bound
                bounds.add(bound if isinstance(bound, Real) else None)
            return history

        found = {name: list(map(read, runs)) for name, runs in _by_name(estimator).items()}
        given = {name: runs[0] if len(runs) == 1 else runs for name, runs in found.items()}
        history = given if isinstance(estimator, Mapping) else given[None]
        display = cls(history, bounds.pop() if len(bounds) == 1 else None)
        return display.plot(ax, columns=columns, against=against, **style)


def _by_name(given: Any) -> dict[Any, list[Any]]:
    """The runs of each method."""
    named = given if isinstance(given, Mapping) else {None: given}
    runs = {k: list(v) if isinstance(v, list | tuple) else [v] for k, v in named.items()}
    if not runs or not all(runs.values()):
        raise ValueError("There is no fit to plot: a dict or a list is empty.")
    return runs


def _quartiles(runs: list[pd.DataFrame], against: str) -> list[pd.DataFrame]:
    """The quartiles of the runs in each epoch, indexed by that or by the median time until then."""
    if any(history.empty for history in runs):
        raise ValueError("history_ is empty: no epoch was run, as with max_epochs=0.")
    if against == "time":
        if not all("dur" in history and history["dur"].notna().all() for history in runs):
            raise ValueError("history_ lacks the times, as in an older model. Use against='epoch'.")
        runs = [history.assign(dur=history["dur"].cumsum()) for history in runs]
    by_epoch = pd.concat(runs).select_dtypes("number").dropna(axis=1, how="all").groupby("epoch")
    low, middle, high = (by_epoch.quantile(share) for share in (0.25, 0.5, 0.75))
    index = middle["dur"] if against == "time" else middle.index
    return [
        each.set_axis(index).drop(columns="dur", errors="ignore") for each in (low, middle, high)
    ]


def _chosen(histories: list[pd.DataFrame], columns: Any, ax: Any) -> list[str]:
    recorded = list(dict.fromkeys(name for history in histories for name in history))
    known = [name for name in dict.fromkeys(_FIRST + recorded) if name in recorded]
    if columns is None:
        shared = [name for name in known if all(name in history for history in histories)]
        return shared[: None if ax is None else np.size(ax)]
    columns = [columns] if isinstance(columns, str) else list(columns)
    if not columns or not set(columns) <= set(known):
        raise ValueError(f"columns must be among {known}; got {columns!r}.")
    return columns
