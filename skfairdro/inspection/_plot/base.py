"""What the Displays share."""

from collections.abc import Callable, Sequence
from typing import Any

from skfairdro._models.stack import ModelStack, NestedModel
from skfairdro._utils.types import Model
from skfairdro._utils.validation import require

ABOVE = {"loc": "lower right", "bbox_to_anchor": (1, 1), "frameon": False, "fontsize": "small"}
"""The options of a legend that stands above the axes, where it hides nothing."""


class Display:
    """A plot in scikit-learn's manner: it keeps its data, and ``plot`` draws it again."""

    ax_: Any
    figure_: Any

    def _axes(self, ax: Any, height: float = 4.2) -> Any:
        if ax is None:
            pyplot = require("matplotlib.pyplot")
            _, ax = pyplot.subplots(figsize=(6.4, height), layout="constrained")
        self.ax_, self.figure_ = ax, ax.figure
        ax.grid(True, alpha=0.3)
        return ax


def add_legend(ax: Any, handles: Sequence[Any], labels: Sequence[Any], **options: Any) -> None:
    """Add entries to the legend as typed: Matplotlib would read ``$x$`` and drop ``_x``."""
    handles, labels = list(handles), [str(label) for label in labels]
    if (earlier := ax.get_legend()) is not None:
        handles[:0] = earlier.legend_handles
        labels[:0] = [text.get_text() for text in earlier.get_texts()]
    legend = ax.legend(handles, ["."] * len(handles), **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)


def outer_model(
    estimator: Model, display: type, needed: str, suits: Callable[[Any], bool]
) -> NestedModel:
    """The model that makes the decisions, if it ``suits`` the display."""
    nested = ModelStack.of(estimator).outer
    if not suits(nested.model):
        found = type(nested.model).__name__
        raise TypeError(f"{display.__name__} needs {needed}; got {found}.")
    return nested
