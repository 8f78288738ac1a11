"""The bounds that a fit must meet on some rows, and the verdict on its predictions."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning

from skfairdro._data.containers import column_names
from skfairdro._data.encoder import EncodedTable
from skfairdro._data.groups.encode import read_groups
from skfairdro._data.groups.membership import no_groups
from skfairdro._data.names import sensitive_table
from skfairdro._data.proxies import repeating_columns
from skfairdro._estimator.usefulness import warn_if_useless
from skfairdro._models.net import FittedNet
from skfairdro._models.predictions import Predictions
from skfairdro._models.verdict import FairnessRequest, FairnessResult, group_checksums
from skfairdro._utils.text import some, warn
from skfairdro._utils.types import Floats, Indices
from skfairdro.fairness._cutoff import Cutoff
from skfairdro.metrics._cells import Cells, GroupedRows, RateCells, divide
from skfairdro.metrics._criteria import Criterion, find_positive, resolve_criteria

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
        if criterion.on_decisions and value > 1:
            raise ValueError(
                f"bound={value:g} is above 1, the largest gap in {criterion.name}. "
                "Write five percentage points as 0.05."
            )
    return pairs


@dataclass(frozen=True, eq=False)
class FairnessTask(GroupedRows):
    """A request on some rows. ``bounds`` may be tighter than those that it asks for."""

    request: FairnessRequest
    bounds: list[tuple[Criterion, float]]
    cutoff: Cutoff

    @classmethod
    def read(
        cls,
        request: FairnessRequest,
        X: Any,
        y: Any,
        weight: Floats,
        classes: list[Any] | None,
        sensitive_features: Any,
    ) -> "FairnessTask":
        """Check a request against the table ``X``, its encoded targets and its groups."""
        bounds = pair_bounds(request.constraint, request.bound)
        criteria = [criterion for criterion, _ in bounds]
        positive = None if classes is None else find_positive(classes, request.pos_label, criteria)
        if request.sensitive_columns is not None:
            if sensitive_features is not None:
                raise ValueError(
                    "The groups are given twice, by sensitive_columns and by sensitive_features. "
                    "Use one of the two."
                )
            sensitive_features = sensitive_table(X, request.sensitive_columns)
        groups = no_groups(len(y))
        if sensitive_features is not None:
            groups = read_groups(sensitive_features, n_rows=len(y), **request.grouping)
        cutoff = Cutoff.checked(
            request.threshold, request.selection_rate, len(classes or ()), positive
        )
        request = copy.deepcopy(request)  # the user may change a list in place
        return cls(
            groups, y, weight, classes, positive, request.min_group_size, request, bounds, cutoff
        )

    @cached_property
    def constraints(self) -> list[tuple[Cells, float]]:
        """The cells of each criterion, with its bound. There are none without groups."""
        return [(self.cells(c), bound) for c, bound in self.bounds if self.groups.names]

    @property
    def comparable(self) -> list[tuple[Cells, float]]:
        """The constraints that have two groups to compare."""
        return [(cells, bound) for cells, bound in self.constraints if cells.comparable]

    def verdict(self, net: FittedNet, table: EncodedTable, measured: Predictions) -> FairnessResult:
        """Whether the predictions ``measured`` for these rows meet the bounds."""
        gaps = np.full(max(len(self.bounds), 1), np.nan)
        coverage = np.zeros(len(gaps))
        for index, (cells, _) in enumerate(self.constraints):
            gaps[index] = cells.gap(measured.predicted, measured.proba)
            coverage[index] = cells.coverage
        met = [gap <= bound for gap, (_, bound) in zip(gaps, self.bounds, strict=False)]
        return FairnessResult(
            request=self.request,
            gap=self.one_each(gaps),
            feasible=bool(met and all(met)),
            coverage=self.one_each(coverage),
            gap_upper_bound=self.one_each(np.full_like(gaps, np.nan)),
            groups=self._group_table(measured.predicted),
            pos_label=self.pos_label,
            threshold=None if self.positive is None else self.cutoff.as_threshold(measured.cut),
            fingerprint=net.fingerprint(),
            checksums=group_checksums(self.groups, table),
            left_out=tuple(self.groups.dropped.texts),
        )

    def one_each(self, values: Floats) -> Any:
        """An array for a list of criteria, or else a float."""
        return values if isinstance(self.request.constraint, list | tuple) else float(values[0])

    def _group_table(self, predicted: Indices) -> pd.DataFrame:
        if not self.groups.names:
            return pd.DataFrame({"count": [], "counted": []})
        groups, positive = self.groups, self.positive
        columns: dict[str, Any] = {"count": groups.totals(self.weight > 0).astype(np.int64)}
        columns["counted"] = columns["count"] >= max(self.min_group_size, 1)
        if positive is not None:
            selected = groups.totals(self.weight * (predicted == positive))
            columns["selection_rate"] = divide(selected, groups.totals(self.weight))
        for cells, _ in self.constraints:
            columns["counted"] &= cells.counted.all(axis=(0, 1))
            if positive is not None and isinstance(cells, RateCells):
                names = (rate.name for rate in cells.criterion.rates)
                columns.update(zip(names, cells.values(predicted)[0], strict=True))
        return pd.DataFrame(columns, index=groups.index())

    def warn_of_cells(self) -> None:
        """Say what cannot be compared, which is known before training."""
        if self.bounds and not self.groups.names:
            warn(
                "There are no two groups to compare, so the net is trained without a bound: "
                "neither sensitive_features was passed to fit nor sensitive_columns set."
            )
        for cells, _ in self.constraints:
            name, left_out = cells.criterion.name, _some(cells.left_out())
            size = f"min_group_size={self.min_group_size}"
            if not cells.comparable:
                cause = f"under {size}: {left_out}" if left_out else "there is only one group"
                warn(
                    f"There are no two groups to compare for {name}, so the net is trained "
                    f"without that bound ({cause})."
                )
            elif not cells.defined:
                warn(
                    f"The bound on {name} cannot be met in full, so feasible_ will be False: one "
                    f"of its rates has no two groups to compare (under {size}: {left_out}). The "
                    "net is trained under the others. Add rows, or choose another constraint."
                )
            elif left_out:
                warn(
                    f"The bound on {name} covers {cells.coverage:.1%} of the rows. Left out, "
                    f"as under {size}: {left_out}. Lower min_group_size or merge small groups."
                )

    def warn_of_inputs(self, X: Any, withheld: Sequence[int]) -> None:
        """Name the columns of the table ``X`` that the net reads and that repeat a group."""
        for sensitive, repeats in repeating_columns(X, self.groups).items() if self.bounds else ():
            if read := [column_names(X)[j] for j in repeats if j not in withheld]:
                warn(
                    f"Column {some(map(repr, read))} of X repeats the sensitive feature "
                    f"{sensitive!r}, so the model may use it to decide. To withhold it, drop it "
                    "or name it in sensitive_columns."
                )

    def warn_of_result(self, result: FairnessResult, advice: str) -> None:
        """Say if a bound was missed."""
        for (cells, bound), gap in zip(self.constraints, np.atleast_1d(result.gap), strict=False):
            if cells.defined and not gap <= bound:
                found = f"is {gap:.4g}" if gap > bound else "is undefined, as a group's rate is,"
                warn(
                    f"The gap in {cells.criterion.name} {found} on the training rows (coverage "
                    f"{cells.coverage:.1%}), which misses bound={bound:g}. {advice}",
                    ConvergenceWarning,
                )

    def warn_of_use(self, measured: Predictions, causes: Sequence[str], weighted: bool) -> None:
        """Say if the model is of no use whatever its gap. ``weighted`` is by class."""
        if self.comparable:
            causes = [
                *causes,
                f"the bound is too tight for {self.groups.n_groups:,} groups (loosen bound, or "
                "merge groups)",
            ]
        chosen_cut = weighted or self.cutoff.floating or self.cutoff.threshold != 0.5
        warn_if_useless(
            measured.predicted, self.y, self.weight, self.classes or [], causes, chosen_cut
        )


def _some(names: Sequence[str]) -> str:
    return some(names, "; ", _MOST_NAMED) + (" (see groups_)" if len(names) > _MOST_NAMED else "")
