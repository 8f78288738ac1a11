"""The plots of one row's reasons, and of the columns behind a gap."""

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import pandas as pd

from skfairdro._data.containers import as_table
from skfairdro._shapley.players import Players
from skfairdro._utils.types import Classifier
from skfairdro._utils.validation import integer
from skfairdro.inspection._audit.phrases import outcome
from skfairdro.inspection._explain.dummies import group_value
from skfairdro.inspection._explain.gaps import gap_contributions
from skfairdro.inspection._explain.reasons import contributions, favourable_class
from skfairdro.inspection._plot.base import ABOVE, Display, add_legend
from skfairdro.metrics._comparison import label_text

_AGAINST, _IN_FAVOUR, _OTHERS = "tab:red", "tab:blue", "tab:gray"
_LONGEST_VALUE, _LONGEST_LINE = 30, 45  # characters
_MOST_GROUPS = 10
_UNITS = {"decision_function": "score", "predict_proba": "probability"}


class ReasonsDisplay(Display):
    """The columns that count most against one row, and most in its favour, as bars.

    Parameters
    ----------
    contributions : Series
        One row of :func:`contributions`, with its sign changed if ``classes_[0]`` is favourable.
    values : sequence, optional
        The row's value in each column, to show beside the column's name. For a group of columns it
        may be a dict of their values, of which the first few are shown.
    pos_label : label, optional
        The favourable class. Without it, no bar is marked as being for or against the row.

    Attributes
    ----------
    ax_, figure_ : Matplotlib Axes and Figure
    bars_ : Matplotlib BarContainer

    Examples
    --------
    >>> import pandas as pd
    >>> from skfairdro.inspection import ReasonsDisplay
    >>> row = pd.Series({"income": 0.3, "debt": -0.8})
    >>> display = ReasonsDisplay(row, values=[52000, 0.45]).plot()
    >>> [label.get_text() for label in display.ax_.get_yticklabels()]
    ['debt = 0.45', 'income = 52000']
    """

    def __init__(self, contributions: pd.Series, values: Any = None, pos_label: Any = None) -> None:
        self.contributions = contributions
        self.values = values
        self.pos_label = pos_label

    def plot(self, ax: Any = None, *, top: int = 4, **style: Any) -> Self:
        """Draw up to ``top`` columns on each side, and the sum of the others.

        ``style`` goes to ``barh``.
        """
        integer(1).check("top", top)
        if not isinstance(self.contributions, pd.Series):
            raise TypeError(
                "contributions must be one row as a Series, such as table.iloc[0]; got "
                f"{type(self.contributions).__name__}."
            )
        sizes, names = self.contributions.to_numpy(np.float64), self._names()
        order = np.argsort(sizes, kind="stable")
        shown = np.append(order[sizes[order] < 0][:top], order[sizes[order] > 0][-top:])
        below = _IN_FAVOUR if self.pos_label is None else _AGAINST
        bars = [(names[j], sizes[j], below if sizes[j] < 0 else _IN_FAVOUR) for j in shown]
        if len(others := np.delete(sizes, shown)):
            bars.append((_other_columns(len(others)), others.sum(), _OTHERS))
        labels, widths, colours = zip(*bars, strict=True)
        pitch = 0.45 if any("\n" in label for label in labels) else 0.3
        ax = self._axes(ax, height=1.2 + pitch * min(len(bars), 100))
        places = np.arange(len(bars))
        self.bars_ = ax.barh(places, widths, **{"color": colours, "height": 0.7, **style})
        ax.bar_label(self.bars_, fmt="{:+.3g}", padding=3, fontsize="small")
        _frame_bars(ax, labels, margin=0.3)
        unit = _UNITS.get(self.contributions.attrs.get("score"), "score")
        if self.pos_label is not None:
            unit += f" of a favourable outcome ({outcome(self.pos_label, None)})"
        ax.set_xlabel(f"Effect on the {unit}", loc="right", parse_math=False)
        return self

    def _names(self) -> list[str]:
        names = self.contributions.index.tolist()
        if self.values is None:
            return list(map(str, names))
        if len(self.values) != len(names):
            raise ValueError(
                f"values has {len(self.values)} entries; pass one for each of {len(names)} columns."
            )
        return list(map(_label, names, self.values))

    @classmethod
    def from_estimator(
        cls,
        estimator: Classifier,
        X: Any,
        *,
        reference: Any,
        top: int = 4,
        pos_label: Any = None,
        feature_groups: Any = None,
        ax: Any = None,
        **style: Any,
    ) -> Self:
        """Plot the reasons of the one row in ``X``. Arguments are as in :func:`reason_codes`."""
        integer(1).check("top", top)
        if isinstance(X, pd.Series) or (table := as_table(X)).shape[0] != 1:
            raise ValueError(
                f"X must be a table of one row, such as X.iloc[[0]]; got the shape {np.shape(X)}."
            )
        label, sign = favourable_class(estimator, pos_label)
        found = contributions(estimator, X, reference=reference, feature_groups=feature_groups)
        row, players = sign * found.iloc[0] + 0.0, Players.of(table, feature_groups)
        others = as_table(reference)
        values = [group_value(table, others, players.columns(k)) for k in range(len(row))]
        return cls(row, values, label).plot(ax, top=top, **style)


class GapContributionsDisplay(Display):
    """Each column's part in the difference in mean score, with a bar for each group.

    Parameters
    ----------
    contributions : DataFrame
        The result of :func:`gap_contributions`, or up to 10 of its rows.

    Attributes
    ----------
    ax_, figure_ : Matplotlib Axes and Figure
    bars_ : list
        The BarContainer of each group.

    Examples
    --------
    >>> import pandas as pd
    >>> from skfairdro.inspection import GapContributionsDisplay
    >>> table = pd.DataFrame({"debt": [0.1], "income": [-0.4]}, index=["women"])
    >>> display = GapContributionsDisplay(table).plot()
    >>> [label.get_text() for label in display.ax_.get_yticklabels()]
    ['income', 'debt']
    """

    def __init__(self, contributions: pd.DataFrame) -> None:
        self.contributions = contributions

    def plot(self, ax: Any = None, *, top: int = 10, **style: Any) -> Self:
        """Draw the ``top`` columns by size, and the sum of the others.

        ``style`` goes to ``barh``.
        """
        integer(1).check("top", top)
        table = self.contributions
        if len(table) > _MOST_GROUPS:
            raise ValueError(
                f"contributions has {len(table):,} groups, and a plot is readable up to "
                f"{_MOST_GROUPS}. Plot a part: GapContributionsDisplay(table.head())."
            )
        values = table.to_numpy(np.float64)
        order = np.argsort(-np.abs(values).max(axis=0), kind="stable")
        labels, widths = list(map(str, table.columns[order[:top]])), values[:, order[:top]]
        if len(others := order[top:]):
            labels.append(_other_columns(len(others)))
            widths = np.column_stack([widths, values[:, others].sum(axis=1)])
        height = 1.4 + 0.2 * len(table) + min(len(labels), 100) * (0.15 + 0.15 * len(table))
        ax, places, thickness = self._axes(ax, height), np.arange(len(labels)), 0.7 / len(table)
        self.bars_ = [
            ax.barh(places - 0.35 + (k + 0.5) * thickness, row, **{"height": thickness, **style})
            for k, row in enumerate(widths)
        ]
        _frame_bars(ax, labels, margin=0.05)
        unit = _UNITS.get(table.attrs.get("score"), "score")
        if "label" in table.attrs:
            unit += f" of class {table.attrs['label']}"
        ax.set_xlabel(f"Part of the difference in mean {unit}", loc="right", parse_math=False)
        totals = zip(table.index, values.sum(axis=1), strict=True)
        entries = [f"{self._compared(group)}: {total:+.3g} in all" for group, total in totals]
        add_legend(ax, self.bars_, entries, **ABOVE)
        return self

    def _compared(self, group: Any) -> str:
        reference = self.contributions.attrs.get("reference_group")
        if isinstance(reference, Mapping):
            reference = reference.get(group[0]) if isinstance(group, tuple) else None
        return label_text(group) + (
            "" if reference is None else f" against {label_text(reference)}"
        )

    @classmethod
    def from_estimator(
        cls,
        estimator: Classifier,
        X: Any,
        *,
        sensitive_features: Any = None,
        reference_group: Any = None,
        sample_weight: Any = None,
        feature_groups: Any = None,
        top: int = 10,
        ax: Any = None,
        **style: Any,
    ) -> Self:
        """Run :func:`gap_contributions` and plot its result."""
        table = gap_contributions(
            estimator,
            X,
            sensitive_features=sensitive_features,
            reference_group=reference_group,
            sample_weight=sample_weight,
            feature_groups=feature_groups,
        )
        return cls(table).plot(ax, top=top, **style)


def _frame_bars(ax: Any, labels: Sequence[str], margin: float) -> None:
    """Label horizontal bars from the top down, and mark zero."""
    ax.axvline(0, color="black", linewidth=0.8)
    ax.set_yticks(np.arange(len(labels)), labels, parse_math=False)
    ax.tick_params(axis="y", length=0)
    ax.grid(False, axis="y")
    ax.set(axisbelow=True, ylim=(len(labels) - 0.5, -0.5))
    ax.use_sticky_edges = False
    ax.margins(x=margin)


def _other_columns(count: int) -> str:
    return f"{count:,} other column{'s' * (count > 1)}"


def _label(name: Any, value: Any) -> str:
    """A column with its value, or a group above those of its cells that fit on a line."""
    if not isinstance(value, Mapping):
        return f"{name} = {_shown(value)}"
    cells = [f"{_shown(column)} = {_shown(cell)}" for column, cell in value.items()]
    fitting = max(1, int(np.sum(np.cumsum([len(c) + 2 for c in cells]) <= _LONGEST_LINE)))
    line = ", ".join(cells[:fitting] + ["…"] * (len(cells) > fitting))
    return f"{name}\n({line})" if cells else str(name)


def _shown(value: Any) -> str:
    """A cell as short text."""
    if pd.isna(value) is True:
        return "(missing)"
    if isinstance(value, Real) and not isinstance(value, Integral):
        return f"{float(value):.0f}" if 1e4 <= abs(float(value)) < 1e15 else f"{float(value):.4g}"
    text = " ".join(str(value).splitlines())
    return text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 1] + "…"
