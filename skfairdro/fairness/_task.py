"""The bounds that a fit must meet on some rows, and the verdict on its predictions."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning

from skfairdro._data.containers import column_names, sensitive_table
from skfairdro._data.encoder import EncodedTable
from skfairdro._data.groups.arguments import GroupData
from skfairdro._data.groups.columns import read_people
from skfairdro._data.groups.membership import no_groups
from skfairdro._data.groups.probabilities import group_probabilities
from skfairdro._data.proxies import copying_column, repeating_columns
from skfairdro._estimator.usefulness import warn_if_useless
from skfairdro._models.net import FittedNet
from skfairdro._models.predictions import IDENTITY, Link, Predictions
from skfairdro._models.verdict import FairnessRequest, FairnessResult, storable_checksums
from skfairdro._utils.limits import FEWEST_PEOPLE
from skfairdro._utils.refusals import refuse
from skfairdro._utils.text import some, warn
from skfairdro._utils.types import Floats, Indices
from skfairdro.fairness._cutoff import Cutoff
from skfairdro.metrics._cells import Cells, GroupedRows, RateCells
from skfairdro.metrics._comparison import Comparison
from skfairdro.metrics._criteria import (
    Criterion,
    DemographicParity,
    are_flags,
    check_one_sided,
    find_positive,
    resolve_criteria,
    unknown_favourable,
)
from skfairdro.metrics._gaps import group_means, shape_gaps, stack_tables
from skfairdro.metrics._group_options import find_comparisons
from skfairdro.metrics._regression import suited

_MOST_NAMED = 10
_FOR_RARE = "set threshold, selection_rate or class_weight"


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


def bound_of(bound: Any, attribute: str | None) -> Any:
    """The bound or bounds on one attribute, from the parameter ``bound``."""
    if not isinstance(bound, Mapping):
        return bound
    by_name = {str(name): value for name, value in bound.items()}
    return by_name.get(str(attribute), next(iter(by_name.values())))  # any, if it is unnamed


@dataclass(frozen=True, eq=False)
class FairnessTask(GroupedRows):
    """A request on some rows. ``groups`` are those of the first of its ``comparisons``.

    ``bounds`` has every criterion for each comparison in turn, and may be tighter than the request.
    """

    request: FairnessRequest
    comparisons: tuple[Comparison, ...]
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
        data: GroupData,
        link: Link = IDENTITY,
        chunk: bool = False,
    ) -> "FairnessTask":
        """Check a request against the table ``X``, its encoded targets (or None) and its groups."""
        criteria = [c for c, _ in pair_bounds(request.constraint, bound_of(request.bound, None))]
        criteria = [suited(c, link.power if classes is None else None) for c in criteria]
        positive = None if classes is None else find_positive(classes, request.pos_label, criteria)
        if y is None and (labelled := [c.name for c in criteria if c.needs_labels]):
            raise ValueError(f"{labelled[0]} depends on the true targets, and y is None.")
        comparisons = _read_groups(request, X, data, chunk)
        if any(comparison.reference is not None for comparison in comparisons):
            check_one_sided(criteria, classes, request.pos_label)
        bounds = [
            pair
            for comparison in comparisons
            for pair in pair_bounds(request.constraint, bound_of(request.bound, comparison.name))
        ]
        cutoff = Cutoff.checked(
            request.threshold, request.selection_rate, len(classes or ()), positive
        )
        if request.has_cut_off and request.pos_label is None and not are_flags(classes or []):
            raise unknown_favourable(
                "selection_rate" if cutoff.floating else "threshold", classes or []
            )
        request = copy.deepcopy(request)  # the user may change a list in place
        rows = comparisons[0].groups, y, weight, classes, positive, request.min_group_size
        people = read_people(data.groups)
        return cls(*rows, request, comparisons, bounds, cutoff, link=link, people=people)

    def take(self, rows: Indices) -> Self:
        comparisons = tuple(comparison.take(rows) for comparison in self.comparisons)
        return replace(super().take(rows), comparisons=comparisons)

    @cached_property
    def parts(self) -> dict[str, "FairnessTask"]:
        """A task for each attribute that is bounded on its own."""
        each, parts = len(self.bounds) // len(self.comparisons), {}
        for index, comparison in enumerate(self.comparisons):
            if (name := comparison.name) is not None:
                bound, reference = bound_of(self.request.bound, name), comparison.reference
                parts[name] = replace(
                    self,
                    groups=comparison.groups,
                    comparisons=(replace(comparison, name=None),),
                    bounds=self.bounds[index * each : (index + 1) * each],
                    request=replace(self.request, bound=bound, reference_group=reference),
                )
        return parts

    @cached_property
    def constraints(self) -> list[tuple[Cells, float]]:
        """The cells behind each of ``bounds``, with that bound. There are none without groups."""
        if self.parts:
            return [pair for part in self.parts.values() for pair in part.constraints]
        return [(self.cells(c), bound) for c, bound in self.bounds if self.groups.names]

    @property
    def comparable(self) -> list[tuple[Cells, float]]:
        """The constraints that have two groups to compare."""
        return [(cells, bound) for cells, bound in self.constraints if cells.comparable]

    def name(self, cells: Cells) -> str:
        """How a message refers to one of the constraints."""
        by = f" by {cells.groups.names[-1]!r}" if self.parts else ""
        return cells.criterion.name + by + " (estimated)" * cells.groups.estimated

    def verdict(
        self,
        net: FittedNet,
        table: EncodedTable,
        measured: Predictions,
        upper: Floats | None = None,
    ) -> FairnessResult:
        """Whether the predictions ``measured`` for these rows meet the bounds.

        ``upper`` has a limit on the population's gap for each bound, which must then meet it too.
        """
        if self.parts:
            return self._joint_verdict(net, table, measured, upper)
        gaps = np.full(max(len(self.bounds), 1), np.nan)
        coverage = np.zeros(len(gaps))
        for index, (cells, _) in enumerate(self.constraints):
            gaps[index] = cells.gap(measured.predicted, measured.proba)
            coverage[index] = cells.coverage
        worst = gaps if upper is None else np.maximum(gaps, upper)
        met = [gap <= bound for gap, (_, bound) in zip(worst, self.bounds, strict=False)]
        groups, (comparison,) = self.groups, self.comparisons
        return FairnessResult(
            request=self.request,
            gap=self.one_each(gaps),
            feasible=bool(met and all(met)),
            holds=bool(met and all(met)),
            coverage=self.one_each(coverage),
            gap_upper_bound=self.one_each(np.full_like(gaps, np.nan) if upper is None else upper),
            groups=self._group_table(measured),
            pos_label=self.pos_label,
            threshold=None if self.positive is None else self.cutoff.as_threshold(measured.cut),
            fingerprint=net.fingerprint(),
            checksums=storable_checksums(groups, table),
            left_out=tuple(groups.dropped.texts),
            reference=comparison.reference,
            controls=comparison.controls,
            estimated=comparison.estimated,
            call="fit",
        )

    def _joint_verdict(
        self, net: FittedNet, table: EncodedTable, measured: Predictions, upper: Floats | None
    ) -> FairnessResult:
        limits = [None] * len(self.parts) if upper is None else np.split(upper, len(self.parts))
        parts = {
            name: part.verdict(net, table, measured, limit)
            for (name, part), limit in zip(self.parts.items(), limits, strict=True)
        }
        figures: dict[str, Any] = {
            name: self.one_each(np.ravel([getattr(part, name) for part in parts.values()]))
            for name in ("gap", "coverage", "gap_upper_bound")
        }
        return replace(
            next(iter(parts.values())),
            request=self.request,
            feasible=all(part.feasible for part in parts.values()),
            holds=all(part.holds for part in parts.values()),
            groups=stack_tables({name: part.groups for name, part in parts.items()}),
            checksums=None,
            reference=None,
            parts=parts,
            **figures,
        )

    def one_each(self, values: Floats) -> Any:
        """A figure for each of ``bounds``, in the shape of ``gap_``."""
        return shape_gaps(values, self.request.constraint, self.comparisons)

    def _group_table(self, measured: Predictions) -> pd.DataFrame:
        if not self.groups.names:
            return pd.DataFrame({"count": [], "counted": []})
        counts = np.rint(self.groups.totals(self.weight > 0)).astype(np.int64)
        columns: dict[str, Any] = {"count": counts}
        columns["counted"] = counts >= max(self.min_group_size, 1)
        shown = [cells for cells, _ in self.constraints]
        for cells in shown:
            columns["counted"] &= cells.counted.all(axis=(0, 1))
        if self.regression:
            columns |= group_means(self, measured.predicted)
        if self.positive is not None:
            for cells in [self.cells(DemographicParity()), *shown]:
                if isinstance(cells, RateCells):
                    names = (rate.name for rate in cells.criterion.rates)
                    columns.update(zip(names, cells.values(measured.predicted)[0], strict=True))
        table = pd.DataFrame(columns, index=self.groups.index())
        table.iloc[counts < FEWEST_PEOPLE, 2:] = np.nan
        return table

    def refuse_probabilities_in(self, table: EncodedTable) -> None:
        """A net that reads the groups' probabilities can cancel the estimates and stay unfair."""
        if not self.groups.estimated:
            return
        if (found := copying_column(table.values, group_probabilities(self.groups))) is not None:
            name = table.encoder.names[table.encoder.numeric[found]]
            raise ValueError(
                f"Column {name!r} of X repeats a column of sensitive_proba. A model that reads it "
                "can hide its gap from both estimates. Drop it from X."
            )

    def warn_of_cells(self) -> None:
        """Say what cannot be compared, which is known before training."""
        if self.bounds and not self.groups.names:
            warn(
                "There are no two groups to compare, so the net is trained without a bound: "
                "neither sensitive_features was passed to fit nor sensitive_columns set."
            )
        for cells, _ in self.constraints:
            name, left_out = self.name(cells), _some(cells.left_out())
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
        found = [repeating_columns(X, each.groups) for each in self.comparisons if self.bounds]
        for sensitive, repeats in (pair for each in found for pair in each.items()):
            if read := [column_names(X)[j] for j in repeats if j not in withheld]:
                warn(
                    f"Column {some(map(repr, read))} of X repeats the sensitive feature "
                    f"{sensitive!r}, so the model may use it to decide. To withhold it, drop it "
                    "or name it in sensitive_columns."
                )

    def warn_of_result(self, result: FairnessResult, advice: str) -> None:
        """Say if a bound was missed."""
        for (cells, bound), gap in zip(self.constraints, np.ravel(result.gap), strict=False):
            if cells.defined and not gap <= bound:
                found = f"is {gap:.4g}" if gap > bound else "is undefined, as a group's rate is,"
                warn(
                    f"The gap in {self.name(cells)} {found} on the training rows (coverage "
                    f"{cells.coverage:.1%}), which misses bound={bound:g}. {advice}",
                    ConvergenceWarning,
                )

    def warn_of_use(self, measured: Predictions, causes: Sequence[str], weighted: bool) -> None:
        """Say if the model is of no use whatever its gap. ``weighted`` is by class."""
        if self.y is None:
            return
        if self.comparable:
            causes = [
                *causes,
                f"the bound is too tight for {self.groups.n_groups:,} groups (loosen bound, or "
                "merge groups)",
            ]
        chosen_cut = weighted or self.cutoff.floating or self.cutoff.threshold != 0.5
        warn_if_useless(
            measured.predicted,
            self.y,
            self.weight,
            self.classes or [],
            causes,
            chosen_cut,
            _FOR_RARE,
        )


def _read_groups(
    request: FairnessRequest, X: Any, data: GroupData, chunk: bool
) -> tuple[Comparison, ...]:
    if request.sensitive_columns is not None:
        if data.sensitive_features is not None:
            refuse("sensitive_columns", "sensitive_features")
        data = data._replace(sensitive_features=sensitive_table(X, request.sensitive_columns))
    if data.has_groups:
        return find_comparisons(data, chunk=chunk, **request.group_options)
    if data.control_features is not None:
        raise ValueError("control_features divides the groups, and no sensitive_features is given.")
    return (Comparison.of(no_groups(X.shape[0]), request),)


def _some(names: Sequence[str]) -> str:
    return some(names, "; ", _MOST_NAMED) + (" (see groups_)" if len(names) > _MOST_NAMED else "")
