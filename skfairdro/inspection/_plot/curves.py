"""The plot of what a curves net has learnt about each numeric column."""

import math
from collections.abc import Hashable, Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from skfairdro._data.containers import densify, evenly_spaced, positions_of
from skfairdro._data.encoder import EncodedTable
from skfairdro._models.net import FittedNet
from skfairdro._models.stack import ModelStack
from skfairdro._utils.settings import cpu_by_default
from skfairdro._utils.types import Floats, Model
from skfairdro._utils.validation import require
from skfairdro.inspection._plot.base import Display, add_legend
from skfairdro.networks._curves.architecture import Curves

_MOST_PANELS = 24
_ROWS = 100
_TAIL = 0.005


class CurvesDisplay(Display):
    """How the logit changes with each numeric column, one panel a column.

    Parameters
    ----------
    curves : dict of DataFrame
        For each column, the change in the logit by its value, with a column for each class shown.

    Attributes
    ----------
    ax_ : ndarray of Matplotlib Axes
    figure_ : Matplotlib Figure

    Examples
    --------
    >>> from skfairdro import ConstrainedNNClassifier
    >>> from skfairdro.datasets import load_acs_income
    >>> from skfairdro.inspection import CurvesDisplay
    >>> acs = load_acs_income("OK")
    >>> model = ConstrainedNNClassifier(None, max_epochs=2).fit(acs.data, acs.target)
    >>> list(CurvesDisplay.from_estimator(model, acs.data).curves)
    ['AGEP', 'SCHL', 'WKHP']
    """

    def __init__(self, curves: Mapping[Hashable, pd.DataFrame]) -> None:
        self.curves = curves

    def plot(self, ax: Any = None, **style: Any) -> Self:
        """Draw on ``ax``, which holds one Axes a column. ``style`` goes to ``plot``."""
        count = len(self.curves)
        if ax is None:
            across = min(count, 3)
            down = math.ceil(count / across)
            figure = require("matplotlib.pyplot").figure(
                figsize=(3.2 * across, 2.6 * down), layout="constrained"
            )
            ax = [figure.add_subplot(down, across, index + 1) for index in range(count)]
            for other in ax[1:]:
                other.sharey(ax[0])
        axes = np.ravel(ax)
        if len(axes) != count:
            raise ValueError(f"ax holds {len(axes)} Axes; pass one for each of {count} columns.")
        for own, (name, curve) in zip(axes, self.curves.items(), strict=True):
            lines = self._axes(own).plot(curve.index, curve.to_numpy(), **style)
            own.axhline(0, color="black", linewidth=0.8)
            own.set_xlabel(str(name), parse_math=False)
            own.locator_params(axis="x", nbins=5)
            if own is axes[0]:
                label = curve.columns[0] if len(lines) == 1 else ""
                of = "" if label == "" else f" of class {label}"
                own.set_ylabel(f"Change in the score{of}", parse_math=False)
                if len(lines) > 1:
                    add_legend(own, lines, list(curve.columns))
        self.ax_ = axes
        return self

    @classmethod
    @cpu_by_default()
    def from_estimator(
        cls, estimator: Model, X: Any, *, columns: Any = None, ax: Any = None, **style: Any
    ) -> Self:
        """Plot ``columns``, by default the numeric ones, over the middle 99% of their values in X.

        A curve is the mean change in the logit when 100 rows of ``X`` are given each value in place
        of the median. For an additive model that is exactly the column's term. A regressor's
        score is as in :func:`scorecard`.
        """
        check_is_fitted(estimator)
        stack = ModelStack.of(estimator)
        if (net := stack.deciding_net) is not None:
            net.refuse_incumbent("CurvesDisplay")
        if net is None or not isinstance(curves := net.architecture, Curves):
            raise TypeError("CurvesDisplay needs a model that decides with a module='curves' net.")
        encoder = net.encoder
        positions = (
            encoder.numeric if columns is None else positions_of(columns, encoder.names, "columns")
        )
        if others := [encoder.names[j] for j in positions if j not in encoder.numeric]:
            raise ValueError(f"columns names {others[0]!r}, which is not a numeric input.")
        if not 0 < len(positions) <= _MOST_PANELS:
            raise ValueError(
                f"There are {len(positions):,} numeric columns to draw; name 1 to "
                f"{_MOST_PANELS} in columns."
            )
        table, found = encoder.transform(stack.decider.inputs(X)), {}
        for position in positions:
            column = encoder.numeric.index(position)
            values = _values_to_draw(table, column, curves.bends(encoder, column))
            found[encoder.names[position]] = _mean_change(net, table, column, values)
        return cls(found).plot(ax, **style)


def _values_to_draw(table: EncodedTable, column: int, bends: Floats) -> Floats:
    seen = densify(table.values[:, [column]]).ravel()
    seen = seen[~np.isnan(seen)]
    low, high = np.quantile(seen if len(seen) else bends, [_TAIL, 1 - _TAIL], method="nearest")
    low, high = (low, high) if low < high else bends[[0, -1]]
    return np.union1d(np.linspace(low, high, 50), bends[(bends > low) & (bends < high)])


def _mean_change(net: FittedNet, table: EncodedTable, column: int, values: Floats) -> pd.DataFrame:
    sample = table[evenly_spaced(len(table), min(_ROWS, len(table)))]
    rows, means = densify(sample.values).copy(), []
    for value in (table.encoder.median[column], *values):
        rows[:, column] = value
        varied = EncodedTable(table.encoder, rows, sample.codes)
        means.append(net.predictions(varied).logits.mean(0))
    labels = net.labels[1:] if net.n_classes == 2 else net.labels
    _, factor = net.link.line
    return pd.DataFrame(factor * (np.array(means[1:]) - means[0]), values, labels or [""])
