"""What ``worst_case_mix`` returns."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from skfairdro._utils.text import some
from skfairdro.wdro._certificate import Bracket, BracketTable

_KINDS_SHOWN = 3


@dataclass(frozen=True, eq=False, repr=False)
class MixCertificate(BracketTable):
    """How bad a model can get under another mix of people. Printing it states what it covers.

    With a list of ratios the brackets hold arrays, and the words are about the largest ratio.

    Attributes
    ----------
    error : Bracket
        The share of wrong predictions. For a regressor it is the mean loss: the deviance that a
        :class:`~skfairdro.ConstrainedNNRegressor` was fitted with, or else the squared error.
        Without ``confidence`` both ends are the exact worst case. The witness holds the rows as
        they were given, and new weights that sum to one.
    gap : Bracket or None
        The same for the fairness gap; None without groups.
    ratio : float or ndarray
        The most by which a weight may be multiplied or divided.
    columns : list or None
        The columns that define the kinds of people.
    growing : DataFrame or None
        Given ``columns``, each ``kind`` that grows in the witness of a ``quantity`` at a
        ``ratio``, with the largest gain first. ``share`` and ``new_share`` are its part of its
        ``group``, ``n_rows`` is its size, and ``rate`` is its error, or the rate in which the gap
        is widest.
    n_rows : int
        The number of rows.
    confidence : float or None
        With which the upper ends hold together for the population.
    notes : list of str
        Where the gap is widest, what it compares, and which groups are too small to count.

    Examples
    --------
    >>> import pandas as pd
    >>> from sklearn.dummy import DummyClassifier
    >>> from skfairdro.wdro import worst_case_mix
    >>> X, y = pd.DataFrame({"home": ["rented", "rented", "owned", "owned"]}), [1, 0, 0, 0]
    >>> result = worst_case_mix(DummyClassifier().fit(X, y), X, y, ratio=2, columns=["home"])
    >>> result.growing[["kind", "share", "new_share"]]
              kind  share  new_share
    0  home rented    0.5       0.75
    """

    error: Bracket
    gap: Bracket | None
    ratio: Any
    columns: list[Hashable] | None
    growing: pd.DataFrame | None
    n_rows: int
    confidence: float | None
    notes: list[str]

    _size: ClassVar[str] = "ratio"
    _saved_as: ClassVar[str] = "mix certificate"

    def _sentences(self) -> list[str]:
        """Which mixes are covered, in sentences."""
        who = "kind of person" if self.columns else "row"
        lines = [
            f"Among the {self.n_rows:,} rows given, each {who} may become up to "
            f"{np.max(self.ratio):g} times as common or as rare"
            + ("; for the gap, within each group." if self.gap else "."),
            "A real shift can exceed this ratio, or bring people unlike any of these.",
        ]
        if self.columns:
            lines.append(
                f"People are of one kind if they match in {some(self.columns, most=20)} (for "
                "numbers, in their decile). Each kind's outcomes are assumed to stay as they are."
            )
        if self.confidence is not None:
            lines.append(
                f"The upper ends hold together for the population with confidence "
                f"{self.confidence:g}, if these are independent rows that the model has not seen."
                + " They allow any weights, also within a kind." * bool(self.columns)
                + " The gap is between the groups compared here." * bool(self.gap)
            )
        return [*lines, *self.notes, *self._growth()]

    def _growth(self) -> list[str]:
        """The few kinds that grow most."""
        if self.growing is None:
            return []
        lines, largest = [], self.growing[self.growing["ratio"] == np.max(self.ratio)]
        for (quantity, group), kinds in largest.groupby(["quantity", "group"], sort=False):
            among = f" in group {group}" if quantity == "gap" else ""
            lines.append(
                f"For the {quantity}, these grow most{among} (of {len(kinds):,} that grow):"
            )
            lines += [
                f"  {row.kind}: from {100 * row.share:.3g}% to {100 * row.new_share:.3g}%"
                for row in kinds[:_KINDS_SHOWN].itertuples()
            ]
        return lines
