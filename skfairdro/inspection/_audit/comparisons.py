"""Which groups an audit compares: those that the call names, in the way that the model does."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._data.groups.comparisons import GroupData, read_comparisons
from skfairdro._data.groups.encode import read_groups
from skfairdro._data.groups.membership import Groups, no_groups, own_names
from skfairdro._models.verdict import FairnessRequest, FairnessResult
from skfairdro._utils.text import quietly


@dataclass(frozen=True)
class Comparison:
    """Groups, with the reference that the call or the model names, if any.

    ``one_sided`` says that only being worse off than the reference is judged. ``attribute`` is
    the one that these groups seem to be, among those that the model bounds one at a time.
    """

    groups: Groups
    one_sided: bool = False
    attribute: str | None = None

    @property
    def reference_text(self) -> str:
        return label_text(reference_of(self.groups))


def find_comparisons(
    data: GroupData,
    settings: FairnessRequest,
    result: FairnessResult | None,
    reference_group: Any,
    by_attribute: bool | None,
    own_columns: bool,
) -> dict[str | None, Comparison]:
    """One comparison under None, or several by attribute.

    ``own_columns`` says that the groups are the model's ``sensitive_columns``. Those that it does
    not bound are then left out.
    """
    named = reference_group if isinstance(reference_group, Mapping) else None
    parts = (result and result.parts) or {}
    separate = bool(parts) if by_attribute is None else by_attribute
    grouping = settings.grouping
    special = data.control_features is not None or data.sensitive_proba is not None
    if separate or special or named is not None:
        grouping["subgroup_depth"] = None
    overlapping = grouping["subgroup_depth"] is not None
    found = read_comparisons(
        data,
        attributes=separate and (data.sensitive_proba is None or bool(by_attribute)),
        reference_group=None if overlapping else reference_group,
        **grouping,
    )
    if by_attribute is False and None not in found:
        raise ValueError(
            "by_attribute=False crosses the sensitive columns, and a dict in reference_group takes "
            "them one at a time. Name one crossed group, as a tuple."
        )
    if own_columns and by_attribute is None and parts:
        wanted = {*parts, *map(str, named or ())}
        found = {name: groups for name, groups in found.items() if name in wanted} or found
    comparisons = {}
    for name, groups in found.items():
        _check_not_empty(groups)
        if overlapping and reference_group is not None:
            groups = _subgroup_as_reference(groups, reference_group)
        given = reference_group is not None if named is None else _names_it(named, groups)
        attribute = _attribute_of(groups, parts)
        fitted = _fitted_reference(groups, parts.get(attribute or "") if parts else result)
        groups = groups if given else replace(groups, reference=fitted)
        judged = named is not None or groups.reference == fitted
        comparisons[name] = Comparison(groups, groups.reference is not None and judged, attribute)
    return comparisons if len(comparisons) > 1 else {None: comparisons.popitem()[1]}


def pooled_groups(
    data: GroupData, comparisons: dict[str | None, Comparison], settings: FairnessRequest
) -> Groups:
    """The groups of all the sensitive columns, without strata; none for probabilities."""
    groups = next(iter(comparisons.values())).groups
    if groups.estimated:
        return no_groups(len(groups.atoms))
    if None in comparisons and not groups.n_controls:
        return groups.two_sided()
    depth = None if None in comparisons else 1
    with quietly():  # the columns have been read once already
        return read_groups(data.sensitive_features, **settings.grouping | {"subgroup_depth": depth})


def attribute_names(groups: Groups) -> list[str]:
    """The sensitive columns behind some groups; none for probabilities."""
    return [] if groups.estimated else list(groups.names[groups.n_controls :])


def control_names(groups: Groups) -> list[str]:
    """The columns that define the strata of some groups."""
    return [] if groups.estimated else list(groups.names[: groups.n_controls])


def reference_of(groups: Groups) -> Any:
    """The reference's label without its stratum, also if it is a subgroup; None without one."""
    if groups.reference is None:
        return None
    label = label_parts(groups.labels[groups.is_reference.argmax()])[groups.n_controls :]
    return label[0] if len(label) == 1 else label


def label_parts(label: Any) -> tuple[Any, ...]:
    """A group's value in each column, with None in a free one."""
    parts = label if isinstance(label, tuple) else (label,)
    return tuple(None if pd.isna(part) is True else part for part in parts)


def label_text(label: Any) -> str:
    """A group's values, for a sentence."""
    return ", ".join(str(part) for part in label_parts(label) if part is not None)


def typed(label: Any) -> tuple[Any, ...]:
    """A key under which True is not 1."""
    return tuple((isinstance(part, bool | np.bool_), part) for part in label_parts(label))


def _check_not_empty(groups: Groups) -> None:
    if not groups.n_groups:
        raise ValueError(
            "sensitive_features leaves no group to report on: it has no rows, every value is "
            "missing, or every subgroup has fewer rows than min_group_size."
        )


def _names_it(references: Mapping[Any, Any], groups: Groups) -> bool:
    return groups.names[-1] in map(str, references)


def _subgroup_as_reference(groups: Groups, label: Any) -> Groups:
    wanted = tuple(label) if isinstance(label, list) else label
    if wanted not in groups.labels:
        raise ValueError(
            f"reference_group {label!r} is not one of the groups {reprlib.repr(groups.labels)}."
        )
    return replace(groups, reference=tuple(groups.codes[groups.labels.index(wanted)].tolist()))


def _kinds(groups: Groups) -> list[tuple[Any, ...]]:
    """Each group's typed label, without its stratum."""
    return [typed(label)[groups.n_controls :] for label in groups.labels]


def _attribute_of(groups: Groups, parts: Mapping[str, FairnessResult]) -> str | None:
    """The part of this name or, for a column without one, the only part that has its labels."""
    names = attribute_names(groups)
    if len(names) != 1 or not parts:
        return None
    if names[0] in parts or own_names(names):
        return names[0] if names[0] in parts else None
    kinds = set(_kinds(groups))
    alike = [
        name
        for name, part in parts.items()
        if kinds <= {typed(label)[-1:] for label in part.groups.index}
    ]
    return alike[0] if len(alike) == 1 else None


def _fitted_reference(groups: Groups, verdict: FairnessResult | None) -> tuple[int, ...] | None:
    """The codes of the verdict's reference, if these groups have it and no other name."""
    if verdict is None or verdict.reference is None:
        return None
    then = [] if verdict.estimated else verdict.groups.index.names[len(verdict.controls) :]
    now, then = own_names(attribute_names(groups)), own_names(then)
    kinds, wanted = _kinds(groups), typed(verdict.reference)
    if (now and then and now != then) or wanted not in kinds:
        return None
    return tuple(groups.codes[kinds.index(wanted), groups.n_controls :].tolist())
