"""The bounds that a fit must meet on some rows, and the verdict on its predictions."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning

from skfairdro._data.groups.membership import Groups
from skfairdro._estimator.classifier import decide, probabilities
from skfairdro._utils.text import some
from skfairdro._utils.types import Floats, Indices
from skfairdro.fairness._cutoff import Cutoff
from skfairdro.metrics._cells import Cells, divide
from skfairdro.metrics._criteria import Criterion, RateCriterion, resolve_criteria

_MOST_NAMED = 10


def pair_bounds(constraint: Any, bound: Any) -> list[tuple[Criterion, float]]:
    """Each criterion with its bound."""
    criteria = [] if constraint is None else resolve_criteria(constraint)
    if constraint is not None and not criteria:
        raise ValueError("constraint is an empty list; name a criterion, or pass None.")
    if criteria and np.ndim(bound) and len(bound) != len(criteria):
        raise ValueError(
            f"bound has {len(bound)} values for {len(criteria)} criteria in constraint; "
            "give one bound, or one for each."
        )
    pairs = list(zip(criteria, np.resize(bound, len(criteria)).astype(float).tolist(), strict=True))
    for criterion, value in pairs:
        if isinstance(criterion, RateCriterion) and value > 1:
            raise ValueError(
                f"bound={value:g} is above 1, the largest gap in {criterion.name}. "
                "Write five percentage points as 0.05."
            )
    return pairs


@dataclass(frozen=True)
class FairnessTask:
    """Criteria and bounds on labelled, weighted and grouped rows.

    ``listed`` says that the user gave a list of criteria, and so expects a list of gaps.
    """

    bounds: list[tuple[Criterion, float]]
    listed: bool
    groups: Groups | None
    y: Indices
    weight: Floats
    classes: NDArray[Any]
    cutoff: Cutoff
    min_group_size: int

    @cached_property
    def constraints(self) -> list[tuple[Cells, float]]:
        """The cells of each criterion, with its bound. There are none without groups."""
        if self.groups is None:
            return []
        settings: dict[str, Any] = {
            "n_classes": len(self.classes),
            "positive": self.cutoff.positive,
            "sample_weight": self.weight,
            "min_group_size": self.min_group_size,
        }
        return [(Cells(c, self.groups, self.y, **settings), bound) for c, bound in self.bounds]

    @property
    def comparable(self) -> list[tuple[Cells, float]]:
        """The constraints that have two groups to compare."""
        return [(cells, bound) for cells, bound in self.constraints if cells.comparable]

    def verdict(self, logits: Floats, cut: float) -> dict[str, Any]:
        """The fitted attributes that describe the predictions from ``logits``."""
        predicted, proba = decide(logits, cut), probabilities(logits)
        gaps, coverage = (
            np.full(max(len(self.bounds), 1), np.nan),
            np.zeros(max(len(self.bounds), 1)),
        )
        for index, (cells, _) in enumerate(self.constraints):
            gaps[index], coverage[index] = cells.gap(predicted, proba), cells.coverage
        met = [gap <= bound for gap, (_, bound) in zip(gaps, self.bounds, strict=False)]
        positive = self.cutoff.positive
        return {
            "gap_": self.one_each(gaps),
            "feasible_": bool(met and all(met)),
            "coverage_": self.one_each(coverage),
            "gap_upper_bound_": self.one_each(np.full_like(gaps, np.nan)),
            "groups_": self._group_table(predicted),
            "pos_label_": None if positive is None else self.classes.tolist()[positive],
            "threshold_": None if positive is None else self.cutoff.as_threshold(cut),
        }

    def one_each(self, values: Floats) -> Any:
        """An array for a list of criteria, or else a float."""
        return values if self.listed else float(values[0])

    def _group_table(self, predicted: Indices) -> pd.DataFrame:
        if self.groups is None:
            return pd.DataFrame({"count": [], "counted": []})
        groups, positive = self.groups, self.cutoff.positive
        columns: dict[str, Any] = {"count": groups.totals(self.weight > 0).astype(np.int64)}
        columns["counted"] = columns["count"] >= max(self.min_group_size, 1)
        if positive is not None:
            selected = groups.totals(self.weight * (predicted == positive))
            columns["selection_rate"] = divide(selected, groups.totals(self.weight))
        for cells, _ in self.constraints:
            columns["counted"] &= cells.counted.all(axis=(0, 1))
            if positive is not None and isinstance(cells.criterion, RateCriterion):
                names = (rate.name for rate in cells.criterion.rates)
                columns.update(zip(names, cells.values(predicted)[0], strict=True))
        return pd.DataFrame(columns, index=groups.index())

    def warn_of_cells(self) -> None:
        """Say what cannot be compared, which is known before training."""
        if self.bounds and self.groups is None:
            _warn(
                "There are no two groups to compare, so the net is trained without a bound: "
                "neither sensitive_features was passed to fit nor sensitive_columns set."
            )
        for cells, _ in self.constraints:
            name, left_out = cells.criterion.name, _some(cells.left_out(self.classes))
            size = f"min_group_size={self.min_group_size}"
            if not cells.comparable:
                cause = f"under {size}: {left_out}" if left_out else "there is only one group"
                _warn(
                    f"There are no two groups to compare for {name}, so the net is trained "
                    f"without that bound ({cause})."
                )
            elif left_out:
                _warn(
                    f"The bound on {name} covers {cells.coverage:.1%} of the rows. Left out, "
                    f"as under {size}: {left_out}. Lower min_group_size or merge small groups."
                )

    def warn_of_result(self, logits: Floats, cut: float, advice: str) -> None:
        """Say if a bound was missed, or if the model predicts one class."""
        predicted, proba = decide(logits, cut), probabilities(logits)
        for cells, bound in self.comparable:
            if not (gap := cells.gap(predicted, proba)) <= bound:
                found = f"is {gap:.4g}" if gap > bound else "is undefined, as a group's rate is,"
                _warn(
                    f"The gap in {cells.criterion.name} {found} on the training rows (coverage "
                    f"{cells.coverage:.1%}), which misses bound={bound:g}. {advice}",
                    ConvergenceWarning,
                )
        if predicted.min() == predicted.max():
            _warn(
                f"The model predicts one class, {self.classes.tolist()[predicted[0]]!r}, for every "
                "training row, so it is of no use whatever its gap. Loosen bound, or set "
                "threshold, selection_rate or class_weight if a class is rare."
            )


def _some(names: Sequence[str]) -> str:
    return some(names, "; ", _MOST_NAMED) + (" (see groups_)" if len(names) > _MOST_NAMED else "")


def _warn(message: str, category: type[Warning] = UserWarning) -> None:
    warnings.warn(message, category, stacklevel=5)
