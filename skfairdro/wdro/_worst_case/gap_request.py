"""Which cells a certified gap compares, and which inputs must stay fixed for it."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from skfairdro._data.containers import as_table, check_aligned
from skfairdro._data.groups.comparisons import Comparisons, GroupData, read_comparisons
from skfairdro._data.groups.membership import Groups
from skfairdro._data.proxies import repeating_columns
from skfairdro._models.stack import ModelStack
from skfairdro._models.verdict import FairnessRequest
from skfairdro._utils.text import some
from skfairdro._utils.types import Model
from skfairdro._utils.validation import is_auto
from skfairdro.metrics._cells import GroupedRows, RateCells
from skfairdro.metrics._criteria import (
    RateCriterion,
    check_one_sided,
    find_positive,
    own_criterion,
    resolve_criterion,
)
from skfairdro.wdro._ball import Ball
from skfairdro.wdro._worst_case.gap import check_criterion
from skfairdro.wdro._worst_case.gap_notes import assumed_positive
from skfairdro.wdro._worst_case.sample import Sample

_CELLS_SHOWN = 5


@dataclass(frozen=True)
class GapRequest:
    """The cells of each attribute's gap, or under None of all together, and the sample that moves.

    ``held`` are the inputs that repeat the groups and so stay fixed.
    """

    sample: Sample
    cells: dict[str | None, RateCells]
    per_group: bool
    held: list[Hashable]
    notes: list[str]


def find_groups(
    model: Model, X: Any, data: GroupData, by_attribute: bool | None, given: dict[str, Any]
) -> tuple[Comparisons | None, FairnessRequest]:
    """The groups, if any, and the model's fairness settings with those ``given`` in their place."""
    stack, table = ModelStack.of(model), as_table(X)
    settings, encoder = stack.request.overridden(**given), stack.outer.info.encoder
    # X may come without the sensitive_columns, as predict allows.
    if not data.has_groups and encoder and table.shape[1] >= len(encoder.names):
        data = data._replace(sensitive_features=stack.sensitive_features(X))
    if not data.has_groups:
        asked = given | data.given | {"by_attribute": by_attribute}
        refuse_without_groups([name for name, value in asked.items() if value is not None])
        return None, settings
    check_aligned(X=table, **data.given)
    comparing = settings.comparing_as(by_attribute, given["reference_group"])
    return read_comparisons(data, **comparing), settings


def refuse_without_groups(names: list[str]) -> None:
    if names:
        raise ValueError(f"{names[0]} concerns the gap, which needs sensitive_features. Pass them.")


def find_criterion(
    constraint: Any,
    compared: Comparisons,
    settings: FairnessRequest,
    classes: list[Any],
    ball: Ball,
) -> RateCriterion:
    """The criterion that is asked for, or under ``"auto"`` the model's, if it can be certified."""
    criterion = (
        own_criterion(settings.constraint, False, len(classes))
        if is_auto(constraint)
        else resolve_criterion(constraint)
    )
    derived = check_criterion(criterion, ball.labels_move)
    find_positive(classes, settings.pos_label, [derived])
    if any(groups.reference is not None for groups in compared.values()):
        check_one_sided([derived], classes, settings.pos_label)
    return derived


def gap_request(
    sample: Sample,
    compared: Comparisons,
    criterion: RateCriterion,
    settings: FairnessRequest,
    ball: Ball,
    per_group: bool,
    confidence: float | None,
) -> GapRequest:
    """Check the arguments of ``certify`` that concern the gap. ``ball`` is the largest."""
    cells = {name: _find_cells(sample, g, criterion, settings) for name, g in compared.items()}
    assert sample.classes is not None
    notes = assumed_positive(cells.values(), sample.classes.tolist(), settings.pos_label)
    for name, each in cells.items():
        _check_budgets(each, ball, per_group, confidence)
        if left_out := each.left_out():
            gap = "the gap" if name is None else f"the gap for {name}"
            notes.append(f"Too small to count in {gap}: {some(left_out, '; ', _CELLS_SHOWN)}.")
    if per_group and any(groups.n_controls for groups in compared.values()):
        notes.append("For the gap, each group has a radius of its own in each stratum.")
    repeats = _repeating(sample.X, compared)
    moving = sample.moving
    if held := [name for name, position in moving.items() if position in repeats]:
        if len(held) == len(moving):
            raise ValueError(
                f"Only {held} can move, and they repeat sensitive_features, which stay. Name "
                "another column in feature_scale."
            )
        notes.append(f"Also held fixed for the gap, as they define the groups: {held}.")
    return GapRequest(sample, cells, bool(per_group), held, notes)


def _repeating(X: Any, compared: Comparisons) -> set[int]:
    """The positions of the columns of ``X`` that repeat a sensitive or a control column."""
    table, crossed = as_table(X), (replace(groups, n_controls=0) for groups in compared.values())
    found = (repeating_columns(table, groups, by_name=False) for groups in crossed)
    return {j for by_column in found for positions in by_column.values() for j in positions}


def _find_cells(
    sample: Sample, groups: Groups, criterion: RateCriterion, settings: FairnessRequest
) -> RateCells:
    """The cells of ``criterion``, of which at least two can be compared."""
    assert sample.classes is not None
    classes = sample.classes.tolist()
    positive = find_positive(classes, settings.pos_label, [criterion])
    rows = GroupedRows(groups, sample.y, sample.weight, classes, positive, settings.min_group_size)
    cells = rows.cells(criterion)
    present = cells.sizes.any(axis=(0, 1))
    if settings.min_group_size <= 1 and not cells.large[..., present].all():
        raise ValueError(
            f"constraint={criterion.name!r} has cells with no rows, whose rates are undefined: "
            f"{some(cells.left_out(), '; ', _CELLS_SHOWN)}. Merge those groups, or raise "
            "min_group_size."
        )
    if not cells.defined:
        raise ValueError(
            f"sensitive_features has no two groups with at least {max(settings.min_group_size, 1)} "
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
    if per_group and cells.groups.membership.sum(axis=0).max() > 1:
        raise ValueError(
            "per_group=True needs groups that do not overlap, and the model's subgroup_depth makes "
            "them overlap. Pass one sensitive column at a time, or per_group=False."
        )
    if confidence is None or not ball.radius:
        return
    if not per_group:
        raise ValueError(
            "confidence covers a gap only if each group has its own budget: no finite-sample term "
            "is derived for a shared one. Set per_group=True, or leave sensitive_features out."
        )
    if cells.n_classes > 2 and not np.all([rate.denominator for rate in cells.criterion.rates]):
        raise ValueError(
            f"confidence does not cover constraint={cells.criterion.name!r} with more than two "
            "classes. Use 'demographic_parity' or 'error_parity', or leave confidence out."
        )
