"""A model's decisions on some rows, read once for any number of ratios."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from skfairdro._data.containers import check_aligned, count_rows
from skfairdro._data.groups.arguments import GroupData
from skfairdro._data.groups.encode import read_groups
from skfairdro._data.kinds import Kinds
from skfairdro._models.stack import ModelStack
from skfairdro._utils.refusals import refuse
from skfairdro._utils.text import some
from skfairdro._utils.types import Indices, Model
from skfairdro._utils.validation import number
from skfairdro.metrics._cells import Cells
from skfairdro.metrics._comparison import Comparison
from skfairdro.metrics._criteria import (
    Criterion,
    ErrorParity,
    LossParity,
    MeanCriterion,
    RateCriterion,
    is_binomial,
)
from skfairdro.metrics._decisions import Decisions
from skfairdro.metrics._group_options import find_comparisons
from skfairdro.metrics._mix.worst import Statistic, statistics

RATIO = number(1, 10**6, "[]")


@dataclass(frozen=True, eq=False)
class MixRequest:
    """``compared`` has the ``rows`` in the groups of each comparison of ``criterion``, if any."""

    rows: Decisions
    compared: list[Decisions]
    criterion: Criterion | None
    kinds: Kinds | None

    @classmethod
    def read(
        cls,
        model: Model,
        X: Any,
        y: Any,
        comparisons: Sequence[Comparison],
        criterion: Criterion | None,
        columns: Any,
        pos_label: Any,
        sample_weight: Any,
    ) -> Self:
        """Ask the model. Without a ``criterion`` there are no ``comparisons``, and no gap."""
        if y is None:
            raise ValueError("y is None; the worst case under another mix needs the true labels.")
        check_aligned(X=X, y=y, sample_weight=sample_weight)
        if criterion is not None:
            check_exact(criterion, comparisons)
        grouped = comparisons or find_comparisons(GroupData(np.zeros(count_rows(X, "X"), np.intp)))
        rows = Decisions.of_model(
            model, X, y, grouped, criterion, pos_label, sample_weight, always_predict=True
        )
        kinds = None
        if columns is not None:
            kinds = Kinds.read(X, columns, rows.weight, ModelStack.of(model).categorical)
        return cls(rows, [rows.within(each) for each in comparisons], criterion, kinds)

    @property
    def kind_of_row(self) -> Indices | None:
        return None if self.kinds is None else self.kinds.of_row

    @cached_property
    def error(self) -> Statistic:
        """The share of wrong decisions, or a regressor's mean loss."""
        everyone = read_groups(np.zeros(len(self.rows.weight), np.intp))
        rows = replace(self.rows, groups=everyone, min_group_size=1)
        cells = rows.cells(LossParity() if rows.regression else ErrorParity())
        return statistics(rows, cells, self.kind_of_row)[0]

    @cached_property
    def cells(self) -> list[Cells]:
        """The criterion in each comparison."""
        return [rows.cells(self.criterion) for rows in self.compared if self.criterion]

    @cached_property
    def gaps(self) -> list[Statistic]:
        """Every statistic that is compared."""
        kinds, pairs = self.kind_of_row, zip(self.compared, self.cells, strict=True)
        return [found for rows, cells in pairs for found in statistics(rows, cells, kinds)]

    @cached_property
    def gap(self) -> float:
        """The gap on the rows as they are; NaN if it is undefined, as it then is in every mix."""
        return float(np.max([c.gap(self.rows.predicted, self.rows.proba) for c in self.cells]))

    @property
    def left_out(self) -> list[str]:
        return [text for cells in self.cells for text in cells.left_out()]

    def check_binomial(self) -> None:
        """Refuse ``confidence`` where no exact limits are known."""
        weight = self.rows.weight
        if self.rows.regression:
            refuse("confidence", "a regressor")
        if self.criterion and not is_binomial(self.criterion):
            refuse("confidence", "this constraint", self.criterion.name)
        if np.ptp(weight[weight > 0]):
            refuse("confidence", "sample_weight")


def check_exact(criterion: Criterion, comparisons: Sequence[Comparison] = ()) -> None:
    """Refuse a gap whose worst case the weights of ``highest_rates`` do not attain."""
    if any(comparison.groups.overlap for comparison in comparisons):
        refuse("subgroup_depth", "another mix of people")
    refusal = f"The worst gap under another mix is not exact for constraint={criterion.name!r}"
    if not isinstance(criterion, RateCriterion | MeanCriterion):
        raise ValueError(
            f"{refusal}, which compares whole distributions. Choose one that compares rates or "
            "means, such as 'demographic_parity' or 'mean_parity'."
        )
    if isinstance(criterion, RateCriterion) and (
        signed := [
            rate.name
            for rate in criterion.rates
            if np.min(rate.denominator) < 0 or (criterion.ratio and np.min(rate.numerator) < 0)
        ]
    ):
        raise ValueError(
            f"{refusal}, which divides by sums that can be negative, in {some(signed)}. Choose "
            "another constraint."
        )
