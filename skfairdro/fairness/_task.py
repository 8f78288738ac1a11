"""The bounds that a fit must meet on some rows, and what can be said before it."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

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
from skfairdro._models.verdict import FairnessRequest
from skfairdro._training.members import random_folds
from skfairdro._utils.limits import FEWEST_PEOPLE
from skfairdro._utils.refusals import refuse
from skfairdro._utils.text import advised, some, warn
from skfairdro._utils.types import Floats, Indices
from skfairdro.fairness._cutoff import Cutoff
from skfairdro.metrics._cells import Cells, GroupedRows
from skfairdro.metrics._comparison import Comparison
from skfairdro.metrics._criteria import Criterion, resolve_criteria
from skfairdro.metrics._favourable import (
    are_flags,
    check_one_sided,
    find_positive,
    unknown_favourable,
)
from skfairdro.metrics._gaps import shape_gaps
from skfairdro.metrics._group_options import find_comparisons
from skfairdro.metrics._regression import suited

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
    ``margin`` may differ from the request's too. ``left_out`` names, for each row, the member of
    the net that does not learn it.
    """

    request: FairnessRequest
    comparisons: tuple[Comparison, ...]
    bounds: list[tuple[Criterion, float]]
    cutoff: Cutoff
    margin: Any = None
    left_out: Indices | None = None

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
        if people is not None and not chunk and (n_people := people.max() + 1) < FEWEST_PEOPLE:
            raise ValueError(
                f"groups says which person each row belongs to, and names only {n_people}. The "
                "groups to compare go in sensitive_features."
            )
        return cls(
            *rows, request, comparisons, bounds, cutoff, request.margin, link=link, people=people
        )

    def take(self, rows: Indices) -> Self:
        comparisons = tuple(comparison.take(rows) for comparison in self.comparisons)
        left_out = None if self.left_out is None else self.left_out[rows]
        return replace(super().take(rows), comparisons=comparisons, left_out=left_out)

    def leaving_out(self, net: FittedNet) -> Self:
        """The task, with a fold of the rows for each member of ``net`` to leave out, if need be."""
        n_members = net.architecture.n_members
        if self.margin is None or n_members == 1 or not self.comparable:
            return self
        return replace(
            self, left_out=random_folds(len(self.weight), self.people, n_members, net.seed)
        )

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

    @property
    def selects_new_rows(self) -> bool:
        """Whether a selection rate is asked for, and not just for the rows that were given."""
        return self.cutoff.floating and self.request.margin is not None

    def name(self, cells: Cells) -> str:
        """How a message refers to one of the constraints."""
        by = f" by {cells.groups.names[-1]!r}" if self.parts else ""
        return cells.criterion.name + by + " (estimated)" * cells.groups.estimated

    def one_each(self, values: Floats) -> Any:
        """A figure for each of ``bounds``, in the shape of ``gap_``."""
        return shape_gaps(values, self.request.constraint, self.comparisons)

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
                    f"The bound on {name} covers {cells.coverage:.1%} of the rows that enter its "
                    f"rates. Left out, as under {size}: {left_out}. Lower "
                    f"{advised('min_group_size')} or merge small groups."
                )

    def warn_of_inputs(self, X: Any, withheld: Sequence[int]) -> None:
        """Name the columns of the table ``X`` that the net reads and that repeat a group."""
        found = [repeating_columns(X, each.groups) for each in self.comparisons if self.bounds]
        for sensitive, repeats in (pair for each in found for pair in each.items()):
            if read := [column_names(X)[j] for j in repeats if j not in withheld]:
                warn(
                    f"Column {some(map(repr, read))} of X repeats the sensitive feature "
                    f"{sensitive!r}, so the model may use it to decide. To withhold it, drop it "
                    f"or name it in {advised('sensitive_columns')} and pass no sensitive_features."
                )

    def warn_of_use(
        self,
        measured: Predictions,
        causes: Sequence[str],
        weighted: bool,
        for_rare: Sequence[str],
        bound_acted: bool = True,
    ) -> None:
        """Say if the model is of no use whatever its gap. ``weighted`` is by class."""
        if self.y is None:
            return
        if self.comparable and bound_acted:
            causes = [
                *causes,
                f"the bound is too tight for {self.groups.n_groups:,} groups (loosen "
                f"{advised('bound')}, or merge groups)",
            ]
        chosen_cut = weighted or self.cutoff.floating or self.cutoff.threshold != 0.5
        warn_if_useless(
            measured.predicted,
            self.y,
            self.weight,
            self.classes or [],
            causes,
            chosen_cut,
            f"set {' or '.join(map(advised, for_rare))}" if for_rare else "",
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
