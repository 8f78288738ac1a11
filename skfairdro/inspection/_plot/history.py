"""The plot of a training history."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from skfairdro._utils.text import spoken
from skfairdro._utils.types import Model
from skfairdro._utils.validation import require
from skfairdro.inspection._plot.base import Display, outer_model


class TrainingHistoryDisplay(Display):
    """The loss, and whatever else training recorded, by epoch: a panel for each.

    Parameters
    ----------
    history : DataFrame
        An estimator's ``history_``.

    Attributes
    ----------
    axes_ : ndarray of Matplotlib Axes
    ax_ : Matplotlib Axes
        The first of them.
    figure_ : Matplotlib Figure
    lines_ : list

    Examples
    --------
    >>> import pandas as pd
    >>> from skfairdro.inspection import TrainingHistoryDisplay
    >>> history = pd.DataFrame({"epoch": [1, 2], "train_loss": [0.6, 0.5]})
    >>> TrainingHistoryDisplay(history).plot().ax_.get_ylabel()
    'train loss'
    """

    def __init__(self, history: pd.DataFrame) -> None:
        self.history = history

    def plot(
        self, ax: Any = None, *, columns: str | Sequence[str] | None = None, **style: Any
    ) -> Self:
        """Draw ``columns`` on ``ax``, one Axes for each; by default all that there is room for."""
        history = self.history
        if history.empty:
            raise ValueError("history_ is empty: the model was fitted with max_epochs=0.")
        numeric = history.select_dtypes("number").dropna(axis=1, how="all")
        known = sorted(
            numeric.columns.drop(["epoch", "dur"], errors="ignore"), key="train_loss".__ne__
        )
        columns = [columns] if isinstance(columns, str) else columns
        columns = known[: None if ax is None else np.size(ax)] if columns is None else columns
        if not columns or not set(columns) <= set(known):
            raise ValueError(f"columns must be among {known}; got {columns!r}.")
        if ax is None:
            size = 6.4, 1.2 + 1.8 * len(columns)
            pyplot = require("matplotlib.pyplot")
            _, ax = pyplot.subplots(len(columns), sharex=True, figsize=size, layout="constrained")
        self.axes_ = np.ravel(ax)
        if len(self.axes_) != len(columns):
            raise ValueError(f"ax holds {len(self.axes_)} Axes; pass one for each of {columns}.")
        self.lines_ = []
        for panel, name in zip(self.axes_, columns, strict=True):
            self.lines_ += panel.plot(history["epoch"], history[name], **{"marker": ".", **style})
            panel.set_ylabel(spoken(name), parse_math=False)
            panel.locator_params(axis="x", integer=True)
            panel.grid(True, alpha=0.3)
        self.axes_[-1].set_xlabel("Epoch")
        self._axes(self.axes_[0])
        return self

    @classmethod
    def from_estimator(
        cls,
        estimator: Model,
        *,
        columns: str | Sequence[str] | None = None,
        ax: Any = None,
        **style: Any,
    ) -> Self:
        """Plot the history of a fitted estimator, which may be inside a Pipeline or search."""
        check_is_fitted(estimator)
        needed = "an estimator that trained a net"
        nested = outer_model(estimator, cls, needed, lambda model: hasattr(model, "history_"))
        return cls(nested.model.history_).plot(ax, columns=columns, **style)
