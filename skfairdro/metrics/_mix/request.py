"""A model's decisions on some rows, read once for any number of ratios."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from skfairdro._data.containers import check_aligned, count_rows
from skfairdro._data.groups.comparisons import GroupData
from skfairdro._data.groups.encode import read_groups
from skfairdro._data.kinds import Kinds
from skfairdro._models.recorded import check_columns
from skfairdro._models.stack import ModelStack
from skfairdro._utils.text import some
from skfairdro._utils.types import Indices
from skfairdro._utils.validation import number
from skfairdro.metrics._cells import Cells
from skfairdro.metrics._criteria import (
    Criterion,
    ErrorParity,
    LossParity,
    MeanCriterion,
    RateCriterion,
    is_binomial,
)
from skfairdro.metrics._decisions import Decisions, power_of, read_compared
from skfairdro.metrics._mix.statistic import Statistic, statistics

RATIO = number(1, 10**6, "[]")


@dataclass(frozen=True, eq=False)
class MixRequest:
    """``rows`` has everyone in one group. ``compared`` has each comparison of ``criterion``."""

    rows: Decisions
    compared: list[Decisions]
    criterion: Criterion | None
    kinds: Kinds | None

    @property
    def kind_of_row(self) -> Indices | None:
        return None if self.kinds is None else self.kinds.of_row

    @cached_property
    def error(self) -> Statistic:
        """The share of wrong decisions, or a regressor's mean loss."""
        cells = self.rows.cells(LossParity() if self.rows.regression else ErrorParity())
        return statistics(self.rows, cells, self.kind_of_row)[0]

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
            raise ValueError("confidence does not cover a regressor's loss. Leave it out.")
        if self.criterion and not is_binomial(self.criterion):
            raise ValueError(
                f"confidence does not cover constraint={self.criterion.name!r}, which does not "
                "compare shares of rows. Choose another constraint, or leave confidence out."
            )
        if np.ptp(weight[weight > 0]):
            raise ValueError(
                "confidence needs rows of equal weight, as its limits are exact only for those. "
                "Leave out sample_weight or confidence."
            )


def read_mix(
    model: Any,
    X: Any,
    y: Any,
    sensitive_features: Any,
    criterion: Criterion | None,
    columns: Any,
    pos_label: Any,
    sample_weight: Any,
    by_attribute: bool | None = None,
    reference_group: Any = None,
) -> MixRequest:
    """Ask the model, and compare groups as it does. Without a ``criterion`` there is no gap."""
    if y is None:
        raise ValueError("y is None; the worst case under another mix needs the true labels.")
    check_aligned(X=X, y=y, sensitive_features=sensitive_features, sample_weight=sample_weight)
    stack, everyone = ModelStack.of(model), np.zeros(count_rows(X, "X"), dtype=np.intp)
    request, power = stack.request.overridden(pos_label=pos_label), power_of(stack, criterion)
    if criterion is None:
        data, criteria, comparing = GroupData(everyone), [], {"min_group_size": 1}
    else:
        check_exact(criterion)
        data, criteria = GroupData(sensitive_features), [criterion]
        comparing = request.comparing_as(by_attribute, reference_group)
    check_columns(model, X)
    scored = power is None and isinstance(criterion, MeanCriterion)
    compared = read_compared(
        y,
        model.predict(X),
        data,
        criteria,
        comparing,
        power,
        y_proba=model.predict_proba(X) if scored else None,
        classes=getattr(model, "classes_", None),
        sample_weight=sample_weight,
        pos_label=request.pos_label,
    ).values()
    if any(rows.groups.membership.sum(axis=0).max(initial=0) > 1 for rows in compared):
        raise ValueError(
            "The worst gap under another mix is not exact for groups that overlap, and the model's "
            "subgroup_depth makes them overlap. Pass one column at a time as sensitive_features, "
            "or constraint=None for the error alone."
        )
    rows = replace(next(iter(compared)), groups=read_groups(everyone), min_group_size=1)
    kinds = None if columns is None else Kinds.read(X, columns, rows.weight, _categorical(stack))
    return MixRequest(rows, list(compared) if criterion else [], criterion, kinds)


def check_exact(criterion: Criterion) -> None:
    """Refuse a criterion whose worst case the weights of ``highest_rates`` do not attain."""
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


def _categorical(stack: ModelStack) -> list[Any]:
    """The columns of X that the model reads as categories, whatever their dtype."""
    encoder = None if stack.outer.steps else stack.outer.info.encoder
    return [encoder.names[j] for j in encoder.categorical] if encoder else []
