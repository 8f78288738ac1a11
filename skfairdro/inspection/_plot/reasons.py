"""The plot of one row's reasons."""

from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import pandas as pd

from skfairdro._data.containers import as_table, column_at
from skfairdro._utils.types import Classifier
from skfairdro._utils.validation import integer
from skfairdro.inspection._audit.phrases import outcome
from skfairdro.inspection._explain.reasons import contributions, favourable_class
from skfairdro.inspection._plot.base import Display

_AGAINST, _IN_FAVOUR, _OTHERS = "tab:red", "tab:blue", "tab:gray"
_LONGEST_VALUE = 30  # characters
_UNITS = {"decision_function": "score", "predict_proba": "probability"}


class ReasonsDisplay(Display):
    """The columns that count most against one row, and most in its favour, as bars.

    Parameters
    ----------
    contributions : Series
        One row of :func:`contributions`, with its sign changed if ``classes_[0]`` is favourable.
    values : sequence, optional
        The row's value in each column, to show beside the column's name.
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
            name = f"{len(others):,} other column{'s' * (len(others) > 1)}"
            bars.append((name, others.sum(), _OTHERS))
        labels, widths, colours = zip(*bars, strict=True)
        ax = self._axes(ax, height=1.2 + 0.3 * min(len(bars), 100))
        places = np.arange(len(bars))
        self.bars_ = ax.barh(places, widths, **{"color": colours, "height": 0.7, **style})
        ax.bar_label(self.bars_, fmt="{:+.3g}", padding=3, fontsize="small")
        ax.axvline(0, color="black", linewidth=0.8)
        ax.set_yticks(places, labels, parse_math=False)
        ax.tick_params(axis="y", length=0)
        ax.grid(False, axis="y")
        ax.set(axisbelow=True, ylim=(len(bars) - 0.5, -0.5))
        ax.use_sticky_edges = False
        ax.margins(x=0.3)
        unit = _UNITS.get(self.contributions.attrs.get("score"), "score")
        if self.pos_label is not None:
            unit += f" of a favourable outcome ({outcome(self.pos_label, None)})"
        ax.set_xlabel(f"Effect on the {unit}", parse_math=False)
        return self

    def _names(self) -> list[str]:
        names = self.contributions.index.tolist()
        if self.values is None:
            return list(map(str, names))
        if len(self.values) != len(names):
            raise ValueError(
                f"values has {len(self.values)} entries; pass one for each of {len(names)} columns."
            )
        return [f"{n} = {_shown(value)}" for n, value in zip(names, self.values, strict=True)]

    @classmethod
    def from_estimator(
        cls,
        estimator: Classifier,
        X: Any,
        *,
        reference: Any,
        top: int = 4,
        pos_label: Any = None,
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
        row = sign * contributions(estimator, X, reference=reference).iloc[0] + 0.0
        values = [next(iter(column_at(table, j))) for j in range(table.shape[1])]
        return cls(row, values, label).plot(ax, top=top, **style)


def _shown(value: Any) -> str:
    """A cell as short text."""
    if pd.isna(value) is True:
        return "(missing)"
    if isinstance(value, Real) and not isinstance(value, Integral):
        return f"{float(value):.0f}" if 1e4 <= abs(float(value)) < 1e15 else f"{float(value):.4g}"
    text = " ".join(str(value).splitlines())
    return text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 1] + "…"
