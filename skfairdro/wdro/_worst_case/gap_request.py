"""Which gap a certificate is asked for, how to say so, and which inputs stay fixed for it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from skfairdro._data.containers import as_table, check_aligned
from skfairdro._data.groups.arguments import GroupData
from skfairdro._data.proxies import repeating_columns
from skfairdro._models.stack import ModelStack
from skfairdro._models.verdict import FairnessResult
from skfairdro._utils.refusals import refuse
from skfairdro._utils.text import some
from skfairdro._utils.types import Model
from skfairdro._utils.validation import is_auto
from skfairdro.metrics._cells import Cells, GroupedRows, RateCells
from skfairdro.metrics._comparison import Comparison
from skfairdro.metrics._criteria import (
    Criterion,
    RateCriterion,
    own_criterion,
    resolve_criteria,
    resolve_criterion,
)
from skfairdro.metrics._decisions import power_of
from skfairdro.metrics._favourable import check_one_sided, find_positive
from skfairdro.metrics._group_options import find_comparisons
from skfairdro.wdro._ball import Ball
from skfairdro.wdro._worst_case.sample import Sample

_CELLS_SHOWN = 5


@dataclass(frozen=True)
class AskedGap:
    """The gap that a call of ``certify`` or ``worst_case_mix`` means: none without a ``criterion``.

    ``pos_label`` is the call's or the model's. ``notes`` say what is compared, or why nothing is.
    ``required`` is whether an argument asked for it.
    """

    criterion: Criterion | None = None
    comparisons: tuple[Comparison, ...] = ()
    pos_label: Any = None
    notes: tuple[str, ...] = ()
    required: bool = False

    def refused(self, refusal: ValueError) -> "AskedGap":
        """No gap, with the ``refusal`` as its note. One that is ``required`` raises it instead."""
        if self.required:
            raise refusal
        return AskedGap(notes=(f"The model's own gap is left out. {refusal}",))

    def describe(self, compared: Sequence[Cells]) -> list[str]:
        """The ``notes``, and what the cells of each comparison assume or leave out."""
        notes = list(self.notes)
        assumed = compared[0].rows.pos_label if self.pos_label is None else None
        if assumed is not None and compared[0].criterion.needs_pos_label:
            notes.append(
                f"The gap takes {assumed!r} to be the positive class. If it is not, pass pos_label."
            )
        for comparison, cells in zip(self.comparisons, compared, strict=True):
            if left_out := some(cells.left_out(), "; ", _CELLS_SHOWN):
                notes.append(f"Too small to count in the {_title(comparison)}: {left_out}.")
        return notes


def find_gap(
    model: Model,
    X: Any,
    data: GroupData,
    constraint: Any,
    pos_label: Any,
    options: dict[str, Any],
    check: Callable[[Criterion, Sequence[Comparison]], None],
    per_group: bool = False,
) -> AskedGap:
    """The gap of the call, or else the model's own. ``options`` are for ``find_comparisons``.

    ``check`` refuses a gap that the caller cannot bound. That is an error if any argument asked
    for a gap. If none did, the model's own is left out, with the refusal as a note.
    """
    given = {"per_group": per_group or None, "constraint": None if is_auto(constraint) else True}
    asked = [name for name, value in (data.given | options | given).items() if value is not None]
    if constraint is None:
        # The groups alone are let through: they stay in a call that only switches the gap off.
        if idle := [name for name in asked if name not in ("sensitive_features", "constraint")]:
            raise ValueError(f"{idle[0]} concerns the gap, and constraint=None asks for none.")
        return AskedGap()
    stack = ModelStack.of(model)
    if not data.has_groups:
        data = data._replace(sensitive_features=stack.sensitive_features(X))
    if not data.has_groups:
        if asked:
            raise ValueError(
                f"{asked[0]} concerns the gap, which needs sensitive_features. Pass them."
            )
        return AskedGap()
    check_aligned(X=X, **data.given)
    comparisons = find_comparisons(data, stack, **options)
    request, notes = stack.request.overridden(pos_label=pos_label), []
    classes = np.asarray(getattr(model, "classes_", ())).tolist()
    try:
        if is_auto(constraint):
            regression = power_of(stack, None) is not None
            criterion = own_criterion(request.constraint, regression, len(classes))
            if request.constraint is not None:
                notes.append(f"The gap is in {criterion.name}, which the model bounds.")
        else:
            criterion = resolve_criterion(constraint)
        check(criterion, comparisons)
        if len(classes) > 1:
            find_positive(classes, request.pos_label, [criterion])
            if any(comparison.reference is not None for comparison in comparisons):
                check_one_sided([criterion], classes, request.pos_label)
    except ValueError as refusal:
        return AskedGap(required=bool(asked)).refused(refusal)
    notes += _comparison_notes(
        comparisons, criterion, stack.fair.info.result if stack.fair else None
    )
    return AskedGap(criterion, comparisons, request.pos_label, tuple(notes), bool(asked))


def _title(comparison: Comparison) -> str:
    return "gap" if comparison.name is None else f"gap for {comparison.name}"


def _comparison_notes(
    comparisons: Sequence[Comparison], criterion: Criterion, result: FairnessResult | None
) -> list[str]:
    """Say what is compared, unless that is every two groups both here and for the model."""
    first, unfollowed = comparisons[0], result and _unfollowed(comparisons, result)
    if not (unfollowed or first.name or first.partial_depth) and first.groups.all_pairs:
        return []
    notes = [f"The {_title(each)} is {each.describe([criterion])}." for each in comparisons]
    if len(comparisons) > 1:
        notes.append(
            "The gap without an attribute's name is the worst of these. Each attribute has a shift "
            "of its own."
        )
    return [*notes, unfollowed] if unfollowed else notes


def _unfollowed(comparisons: Sequence[Comparison], result: FairnessResult) -> str | None:
    """What the model's verdict compared, if that has a way which ``comparisons`` lack."""
    first, bounded = comparisons[0], result.request.constraint
    fitted = [Comparison.of_verdict(part) for part in (result.parts or {"": result}).values()]
    lacking = (result.parts and first.name is None) or any(
        then.estimated
        or (then.controls and not first.controls)
        or (then.attributes and then.partial_depth != first.partial_depth)
        or all(now.other_reference(then) for now in comparisons)
        for then in fitted
    )
    if not lacking:
        return None
    criteria = [] if bounded is None else resolve_criteria(bounded)
    ways = "; and ".join(then.describe(criteria) for then in fitted)
    alone = ", for each attribute on its own," if result.parts else ""
    return f"It is not the model's gap_, which is measured{alone} {ways}."


@dataclass(frozen=True)
class GapRequest:
    """The cells of each comparison under a shift, and the sample that moves.

    ``attributes`` name them, if attributes are compared one at a time. ``fixed`` are the inputs
    that repeat the groups, and so may not move.
    """

    sample: Sample
    gaps: list[RateCells]
    attributes: list[str]
    per_group: bool
    fixed: list[Hashable]
    notes: list[str]


def if_measurable(gap: AskedGap, sample: Sample) -> AskedGap:
    """The gap, or none if it is not ``required`` and these rows cannot show it."""
    if not gap.required:
        try:
            for comparison in gap.comparisons:
                _find_cells(sample, gap, comparison)
        except ValueError as refusal:
            return gap.refused(refusal)
    return gap


def gap_request(
    sample: Sample, gap: AskedGap, ball: Ball, per_group: bool, confidence: float | None
) -> GapRequest:
    """Check a gap whose worst case is derived against the sample. ``ball`` is the largest."""
    compared = [_find_cells(sample, gap, comparison) for comparison in gap.comparisons]
    for cells in compared:
        _check_budgets(cells, ball, per_group, confidence)
    notes = gap.describe(compared)
    if per_group and gap.comparisons[0].controls:
        notes.append("For the gap, each group has a radius of its own in each stratum.")
    repeats, moving = _repeating(sample.X, gap.comparisons), sample.moving
    if fixed := [name for name, position in moving.items() if position in repeats]:
        if len(fixed) == len(moving):
            raise ValueError(
                f"Only {fixed} can move, and they repeat sensitive_features, which stay. Name "
                "another column in feature_scale."
            )
        notes.append(f"Also held fixed for the gap, as they define the groups: {fixed}.")
    attributes = [each.name for each in gap.comparisons if each.name is not None]
    return GapRequest(sample, compared, attributes, bool(per_group), fixed, notes)


def _repeating(X: Any, comparisons: Sequence[Comparison]) -> set[int]:
    """The positions of the columns of ``X`` that repeat a sensitive or a control column."""
    table, crossed = as_table(X), (replace(each.groups, n_controls=0) for each in comparisons)
    found = (repeating_columns(table, groups, by_name=False) for groups in crossed)
    return {j for by_column in found for positions in by_column.values() for j in positions}


def _find_cells(sample: Sample, gap: AskedGap, comparison: Comparison) -> RateCells:
    """The cells of one comparison, of which at least two can be compared."""
    criterion, least = gap.criterion, comparison.request.min_group_size
    assert sample.classes is not None and isinstance(criterion, RateCriterion)
    classes = sample.classes.tolist()
    positive = find_positive(classes, gap.pos_label, [criterion])
    rows = GroupedRows(comparison.groups, sample.y, sample.weight, classes, positive, least)
    cells = rows.cells(criterion)
    present = cells.sizes.any(axis=(0, 1))
    if least <= 1 and not cells.large[..., present].all():
        raise ValueError(
            f"constraint={criterion.name!r} has cells with no rows, whose rates are undefined: "
            f"{some(cells.left_out(), '; ', _CELLS_SHOWN)}. Merge those groups, or raise "
            "min_group_size."
        )
    if not cells.defined:
        raise ValueError(
            f"sensitive_features has no two groups with at least {max(least, 1)} "
            "rows to compare in each rate. Pass more rows, merge groups, or lower min_group_size."
        )
    if np.isnan(cells.gap(sample.predicted)):
        raise ValueError(
            f"constraint={criterion.name!r} is undefined on these rows: it divides by a rate of "
            "zero, as when no row gets the favourable class. Use 'demographic_parity'."
        )
    return cells


def _check_budgets(cells: RateCells, ball: Ball, per_group: bool, confidence: float | None) -> None:
    """Refuse the budgets and confidence statements that are not derived for these cells."""
    if ball.order == np.inf:
        return  # every row has its own budget
    if per_group and cells.groups.overlap:
        refuse("subgroup_depth", "per_group=True")
    if confidence is None or not ball.radius:
        return
    if not per_group:
        refuse("confidence", "a budget that groups share")
    if cells.n_classes > 2 and not np.all([rate.denominator for rate in cells.criterion.rates]):
        name = cells.criterion.name
        refuse("confidence", "a rate within a label, among more than two classes", name)
