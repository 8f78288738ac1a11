"""One row of a frontier, from what a model did on the test rows of all folds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._data.groups.arguments import GroupData
from skfairdro._models.verdict import FairnessRequest
from skfairdro._utils.types import Array
from skfairdro.metrics._cells import RateCells
from skfairdro.metrics._comparison import Comparison
from skfairdro.metrics._criteria import Criterion, is_binomial
from skfairdro.metrics._decisions import Decisions
from skfairdro.metrics._gaps import warn_of_omissions
from skfairdro.metrics._group_options import find_comparisons
from skfairdro.metrics._intervals.gaps import gap_interval
from skfairdro.metrics._swaps import swap_set
from skfairdro.model_selection._folds import Fold, Outcome, Split

COLUMNS = ["bound", "gap", "gap_low", "gap_high"]
_ALPHA = 0.05
_RESAMPLES = 100


@dataclass(frozen=True, eq=False)
class Pooled:
    """The test rows of all folds, one fold after another. ``classes`` are each fold's own."""

    y: Array
    people: Any
    classes: list[Array]
    comparisons: tuple[Comparison, ...]
    criteria: Sequence[Criterion]
    pos_label: Any
    scores: list[str]

    @classmethod
    def of(
        cls,
        folds: list[Fold],
        splits: list[Split],
        y: Any,
        data: GroupData,
        request: FairnessRequest,
        criteria: Sequence[Criterion],
        scores: list[str],
    ) -> "Pooled":
        rows = np.concatenate([test for _, test in splits])
        y, data, classes = np.asarray(y)[rows], data.take(rows), [fold.classes for fold in folds]
        comparisons = find_comparisons(data, **request.group_options)
        if taken := sorted({f"gap_{each.name}" for each in comparisons} & {*COLUMNS, *scores}):
            raise ValueError(f"Two columns would be named {taken[0]!r}. Rename that attribute.")
        return cls(y, data.groups, classes, comparisons, criteria, request.pos_label, scores)

    def decisions(self, outcomes: list[Outcome]) -> Decisions:
        """The answers of all folds, as if one model had given them."""
        classes = np.unique(np.concatenate(self.classes))
        blocks = [
            pd.DataFrame(outcome.proba, columns=own).reindex(columns=classes, fill_value=0.0)
            for outcome, own in zip(outcomes, self.classes, strict=True)
            if outcome.proba is not None
        ]
        return Decisions.read(
            self.y,
            np.concatenate([outcome.predicted for outcome in outcomes]),
            self.comparisons,
            self.criteria,
            y_proba=np.vstack(blocks) if blocks else None,
            classes=classes,
            pos_label=self.pos_label,
            groups=self.people,
        )

    def point(
        self, outcomes: list[Outcome], incumbent: list[Outcome] | None = None
    ) -> dict[str, float]:
        """A model's gaps and scores, and how its decisions differ from those of an incumbent."""
        pooled = self.decisions(outcomes)
        gaps = np.max(
            [[_gap(pooled.within(each), c) for each in self.comparisons] for c in self.criteria],
            axis=0,
        )
        point = dict(zip(COLUMNS[1:], gaps.max(axis=0), strict=True))
        for each, (gap, *_) in zip(self.comparisons, gaps, strict=True):
            if each.name is not None:
                point[f"gap_{each.name}"] = gap
        sizes = [len(outcome.predicted) for outcome in outcomes]
        for name in self.scores:
            point[name] = np.average([outcome.scores[name] for outcome in outcomes], weights=sizes)
        before = None if incumbent is None else self.decisions(incumbent).predicted
        point |= {k: v for k, v in _selection(pooled, before).items() if k not in self.scores}
        return {name: float(value) for name, value in point.items()}


def _selection(decisions: Decisions, before: Array | None) -> dict[str, Any]:
    """Who gets the favourable decision; of more than two classes, only what share has changed."""
    if (positive := decisions.positive) is None:
        return {} if before is None else {"changed": np.mean(decisions.predicted != before)}
    selected = decisions.predicted == positive
    found = {"selection_rate": selected.mean()}
    if before is None:
        return found
    return found | swap_set(selected, before == positive, decisions.y == positive)._asdict()


def _gap(decisions: Decisions, criterion: Criterion) -> tuple[float, float, float]:
    """The gap and its interval: binomial for shares of rows, and otherwise by the bootstrap.

    The interval is approximate, because it treats the models of the folds as one model.
    """
    cells, predicted = decisions.cells(criterion), decisions.predicted
    gap = cells.gap(predicted, decisions.proba)
    warn_of_omissions(cells, gap)
    if np.isnan(gap) or cells.groups.estimated:
        return gap, np.nan, np.nan
    if isinstance(cells, RateCells) and is_binomial(criterion):
        return gap, *gap_interval(cells, predicted, _ALPHA)
    people = np.arange(len(predicted)) if decisions.people is None else decisions.people
    rng, n_people = np.random.default_rng(0), people.max() + 1
    weights = (rng.exponential(size=n_people)[people] for _ in range(_RESAMPLES))
    samples = (replace(decisions, weight=weight) for weight in weights)
    resampled = [rows.cells(criterion).gap(predicted, decisions.proba) for rows in samples]
    reach = float(np.quantile(np.abs(np.subtract(resampled, gap)), 1 - _ALPHA))
    return gap, max(gap - reach, 0.0), gap + reach
