"""The exact worst error and gap when the mix of people changes."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from skfairdro._data.containers import check_aligned
from skfairdro._data.kinds import Kinds
from skfairdro._data.labels import read_labels
from skfairdro._models.boosters import as_estimator
from skfairdro._utils.text import some, spoken
from skfairdro._utils.types import Model
from skfairdro._utils.validation import (
    NONE,
    number,
    one_or_more,
)
from skfairdro.metrics._cells import divide
from skfairdro.metrics._criteria import Criterion
from skfairdro.metrics._group_options import group_arguments
from skfairdro.metrics._mix import (
    RATIO,
    MixRequest,
    Worst,
    check_exact,
    error_limit,
    gap_limit,
    worst_error,
    worst_gap,
)
from skfairdro.wdro._certificate import Bracket, BracketTable, Witness, as_curve
from skfairdro.wdro._worst_case.gap_request import find_gap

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


def worst_case_mix(
    model: Model,
    X: Any,
    y: Any,
    *,
    ratio: Any = 1.5,
    columns: Any = None,
    sample_weight: Any = None,
    confidence: float | None = None,
    constraint: str | Criterion | None = "auto",
    pos_label: Any = None,
    sensitive_features: Any = None,
    control_features: Any = None,
    by_attribute: bool | None = None,
    reference_group: Any = None,
    missing_groups: str | None = None,
    min_group_size: int | None = None,
) -> MixCertificate:
    """The exact worst error and gap of any model when the mix of people changes.

    No row changes. Each gets a weight from ``1 / ratio`` to ``ratio``, and the weights have a mean
    of one: over all rows for the error, and within each group for the gap. A real shift can exceed
    the ratio, or bring people unlike any of these rows. Read more in the
    :doc:`guide </guide/mix>`.

    Parameters
    ----------
    model : estimator
        A fitted classifier or regressor of any kind. Only its predictions on ``X`` are used.
    X : DataFrame, array or anything else that ``model`` reads
        Rows that stand for today's mix. Use rows that the model has not seen.
    y : array-like of shape (n_samples,)
        Their labels or targets.
    ratio : float or list of float, default=1.5
        By what factor, at most, a kind of person becomes more or less common. 1 is no change.
    columns : list of str or int, optional
        Columns of ``X`` whose combinations are the kinds of people, with numbers in deciles.
        Weights are then constant within a kind, which assumes that its outcomes stay as they are.
        By default every row has its own weight, so that this assumption is not needed.
    sample_weight : array-like of shape (n_samples,), optional
        Today's weight of each row, which the new weights multiply.
    confidence : float, optional
        Make the upper ends hold together, with this probability, for the population that the rows
        were drawn from. They then allow any weights, whatever ``columns``. It needs independent
        rows of equal weight that the model has not seen, and a criterion on decisions.
    constraint : str, Criterion or None, default="auto"
        Any criterion on rates or means; ``"wasserstein"`` is refused. ``"auto"`` is a fair model's
        own, and otherwise demographic parity or a regressor's mean parity. None asks for no gap.
    pos_label : label, optional
        The favourable class; by default the model's.
    sensitive_features : array-like of shape (n_samples,) or (n_samples, n_columns), optional
        The groups; by default the model's ``sensitive_columns``. Without either there is no gap.
    control_features : array-like of shape (n_samples,) or (n_samples, n_columns), optional
        Each row's stratum. Groups are compared, and keep their sizes, within each stratum.
    by_attribute, reference_group, missing_groups, min_group_size : optional
        As in :meth:`~skfairdro.WDROBoundEstimator.certify`. Each one left out follows a fair model,
        but subgroups that overlap are refused.

    Returns
    -------
    MixCertificate
        ``error`` and ``gap`` are brackets whose witness holds the weights. Given ``columns``,
        ``growing`` names the kinds of people that grow.

    See Also
    --------
    skfairdro.WDROBoundEstimator : The worst case when the rows themselves move.
    skfairdro.metrics.mix_scorer : Select models by this worst case.
    skfairdro.inspection.MixCurveDisplay : Plot it against the ratio.

    Examples
    --------
    One decision in four is wrong, and such rows may become twice as common:

    >>> from sklearn.dummy import DummyClassifier
    >>> from skfairdro.wdro import worst_case_mix
    >>> X, y = [[20], [30], [40], [50]], [1, 0, 0, 0]
    >>> error = worst_case_mix(DummyClassifier().fit(X, y), X, y, ratio=2).error
    >>> error.empirical, round(error.upper, 6)
    (0.25, 0.5)
    """
    data, options = group_arguments(locals())
    model = as_estimator(model)
    (number(0, 1, "()") | NONE).check("confidence", confidence)
    ratio = one_or_more("ratio", ratio, RATIO)
    ratios = np.atleast_1d(ratio).tolist()
    check_aligned(X=X, y=y, sample_weight=sample_weight, **data.given)
    gap = find_gap(model, X, data, constraint, pos_label, options, check_exact)
    request = MixRequest.read(
        model, X, y, gap.comparisons, gap.criterion, columns, pos_label, sample_weight
    )
    try:
        _check_defined(request)
    except ValueError as refusal:
        gap, request = gap.refused(refusal), replace(request, compared=[], criterion=None)
    criterion, notes = gap.criterion, list(gap.notes)
    rows, kinds = request.rows, request.kinds
    if confidence is not None:
        request.check_binomial()
    worst = {"error": [worst_error(request.error, each) for each in ratios]}
    if criterion:
        worst["gap"] = [worst_gap(request.gaps, each) for each in ratios]
    labels = rows.y if rows.regression else read_labels(y)
    unmoved = Witness(X, labels, rows.weight, np.arange(len(labels)), np.zeros(len(labels)))
    alpha = None if confidence is None else (1 - confidence) / len(worst)
    brackets, tables = {}, []
    for quantity, cases in worst.items():
        found = list(zip(ratios, cases, strict=True))
        each = [_bracket(request, quantity, case, unmoved, r, alpha) for r, case in found]
        brackets[quantity] = as_curve(each) if ratio.ndim else each[0]
        tables += [_growing(kinds, quantity, case, r) for r, case in found if kinds]
    if criterion:
        widest = _where_widest(worst["gap"][np.argmax(ratios)], len(gap.comparisons) > 1)
        notes = [widest, *gap.describe(request.cells)]
        if data.control_features is not None:
            notes.append("For the gap, the ratio applies within each group in each stratum.")
    return MixCertificate(
        error=brackets["error"],
        gap=brackets.get("gap"),
        ratio=ratio if ratio.ndim else ratios[0],
        columns=kinds.names if kinds else None,
        growing=pd.concat(tables, ignore_index=True) if kinds else None,
        n_rows=len(labels),
        confidence=confidence,
        notes=notes,
    )


def _check_defined(request: MixRequest) -> None:
    if (criterion := request.criterion) and np.isnan(request.gap):
        small = f" Too small to count: {some(request.left_out, '; ')}." * bool(request.left_out)
        raise ValueError(
            f"The {criterion.name} gap is undefined on these rows, in any mix: a rate has no two "
            f"groups to compare, or has a denominator of zero.{small} Pass more rows, merge "
            "groups, or choose another constraint."
        )


def _bracket(
    request: MixRequest,
    quantity: str,
    worst: Worst,
    unmoved: Witness,
    ratio: float,
    alpha: float | None,
) -> Bracket:
    rows, limit = request.rows, worst.value
    if quantity == "gap":
        name, empirical = worst.statistic.cells.criterion.name, request.gap
        if alpha is not None:
            limit = gap_limit(request.cells, rows.predicted, ratio, alpha)
    else:
        error = request.error
        name = "deviance" if rows.link.power else "squared_error" if rows.regression else "error"
        empirical = float(error.hits.sum() / error.trials.sum())
        if alpha is not None:
            limit = error_limit(error.cells, rows.predicted, ratio, alpha)
    weight = rows.weight * worst.row_weights
    witness = replace(unmoved, weight=weight / weight.sum())
    value = max(worst.value, empirical)  # they differ by rounding where the mix changes nothing
    return Bracket(name, empirical, value, max(limit, value), witness, value)


def _growing(kinds: Kinds, quantity: str, worst: Worst, ratio: float) -> pd.DataFrame:
    """The cells whose weight is above one, with the largest gain in share first."""
    statistic, partition = worst.statistic, worst.statistic.partition
    share = partition.mass / np.bincount(partition.group, partition.mass)[partition.group]
    order = np.argsort(share * (1 - worst.weights), kind="stable")
    grow = order[worst.weights[order] > 1 + 1e-9]
    titles = statistic.cells.groups.titles if quantity == "gap" else ["all"]
    table = {
        "ratio": ratio,
        "quantity": quantity,
        "group": np.array(titles, dtype=object)[partition.group[grow]],
        "kind": np.array(kinds.describe(partition.example[grow]), dtype=object),
        "n_rows": np.bincount(partition.of_row + 1)[1:][grow],
        "rate": divide(statistic.hits[grow], statistic.trials[grow]),
        "share": share[grow],
        "new_share": (share * worst.weights)[grow],
    }
    return pd.DataFrame(table)


def _where_widest(worst: Worst, several_attributes: bool) -> str:
    groups = worst.statistic.cells.groups
    high, low = (f"{end:.3g} in group {groups.titles[g]}" for g, end in worst.ends.items())
    by = f" of {groups.names[0]}" if several_attributes and not groups.n_controls else ""
    return f"At its worst, the {spoken(worst.statistic.name)} is {high} and {low}{by}."
