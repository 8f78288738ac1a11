"""Which groups are compared with which: by attribute, within strata, and against a reference."""

import reprlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from skfairdro._data.containers import check_aligned, take_rows
from skfairdro._data.groups.columns import SensitiveColumn, read_columns
from skfairdro._data.groups.conjunctions import with_every_value
from skfairdro._data.groups.encode import groups_of
from skfairdro._data.groups.membership import Groups
from skfairdro._data.groups.probabilities import estimated_groups

Comparisons = dict[str | None, Groups]
"""The groups of each attribute that is compared on its own; under None, those of all together."""


class GroupData(NamedTuple):
    """The arguments that place each row, as the user gave them."""

    sensitive_features: Any = None
    control_features: Any = None
    sensitive_proba: Any = None

    @property
    def has_groups(self) -> bool:
        return self.sensitive_features is not None or self.sensitive_proba is not None

    @property
    def given(self) -> dict[str, Any]:
        """Those that are not None, as keywords."""
        return {name: value for name, value in self._asdict().items() if value is not None}

    def take(self, rows: Any) -> "GroupData":
        return GroupData(*(take_rows(part, rows) for part in self))


def read_comparisons(
    data: GroupData,
    *,
    attributes: Collection[Any] | bool = False,
    reference_group: Any = None,
    inherited: bool = False,
    chunk: bool = False,
    **grouping: Any,
) -> Comparisons:
    """The groups that ``data`` defines. ``grouping`` is as in ``encode_groups``.

    ``attributes`` names the columns to compare one at a time, or is True for all. A dict of
    references for several columns implies that. Names that are ``inherited`` from a model may be
    absent, and a ``chunk`` of a stream may lack its reference group.
    """
    check_aligned(**data.given)
    by_name = isinstance(reference_group, Mapping)
    special = {
        "sensitive_proba": data.sensitive_proba is not None,
        "control_features": data.control_features is not None,
        "a bound for each attribute": attributes is not False,
        "reference_group": reference_group is not None,
    }
    if grouping.get("subgroup_depth") is not None and any(special.values()):
        _refuse("subgroup_depth", next(name for name, given in special.items() if given))
    if data.sensitive_proba is not None:
        if data.sensitive_features is not None or data.control_features is not None:
            _refuse("sensitive_proba", "sensitive_features, sensitive_columns or control_features")
        if not inherited and (by_name or attributes is not False):
            _refuse("sensitive_proba", "a dict by attribute, as its columns are the groups of one")
        groups = estimated_groups(data.sensitive_proba, grouping.get("missing_groups", "raise"))
        return {None: _with_reference(groups, None if by_name else reference_group, chunk)}
    columns = read_columns(data.sensitive_features)
    controls = [] if data.control_features is None else _read_controls(data.control_features)

    def compared(chosen: list[SensitiveColumn], reference: Any) -> Groups:
        groups = with_every_value(groups_of([*controls, *chosen], **grouping))
        return _with_reference(groups, reference, chunk)

    references = {}
    if by_name:
        found = _find(reference_group, columns, "reference_group", inherited)
        references = {name: reference_group[key] for name, key in found.items()}
    if attributes is False and (not by_name or len(columns) == 1):
        return {
            None: compared(columns, references.get(columns[0].name) if by_name else reference_group)
        }
    names = {} if isinstance(attributes, bool) else _find(attributes, columns, "bound", inherited)
    if not inherited and names and (idle := [name for name in references if name not in names]):
        raise ValueError(f"reference_group names {idle[0]!r}, which has no bound. Give it one.")
    separate = {c.name or f"sensitive_feature_{j}": c for j, c in enumerate(columns)}
    if len(separate) < len(columns):
        raise ValueError("sensitive_features has two columns of the same name. Rename one.")
    chosen = list(names or separate)
    if not by_name and reference_group is not None:
        if len(chosen) > 1:
            raise ValueError(
                f"reference_group={reference_group!r} does not say which of {chosen} it belongs "
                "to. Pass a dict by attribute."
            )
        references = {chosen[0]: reference_group}
    return {name: compared([separate[name]], references.get(name)) for name in chosen}


def _refuse(first: str, second: str) -> None:
    raise ValueError(f"{first} cannot be combined with {second}. Leave one of them out.")


def _find(
    keys: Collection[Any], columns: list[SensitiveColumn], argument: str, inherited: bool
) -> dict[Any, Any]:
    """Each of ``keys`` by the name of its column."""
    names = [column.name for column in columns if column.name is not None]
    if not inherited and (unknown := [key for key in keys if str(key) not in names]):
        known = f"are {names}" if names else "have no names: pass a DataFrame, or a dict of columns"
        raise ValueError(
            f"{argument} names {unknown[0]!r}, which is not a sensitive column. Those {known}."
        )
    return {str(key): key for key in keys if str(key) in names}


def _read_controls(control_features: Any) -> list[SensitiveColumn]:
    columns = read_columns(control_features, "control_features")
    return [replace(c, name=c.name or f"control_feature_{j}") for j, c in enumerate(columns)]


def _with_reference(groups: Groups, label: Any, chunk: bool) -> Groups:
    if label is None:
        return groups
    wanted = tuple(label) if isinstance(label, list | tuple) else (label,)
    codes = np.unique(groups.codes[:, groups.n_controls :], axis=0).tolist()
    levels = groups.levels[groups.n_controls :]
    labels = [tuple(values[c] for values, c in zip(levels, row, strict=True)) for row in codes]
    if all(np.ndim(part) == 0 for part in wanted) and wanted in labels:
        return replace(groups, reference=tuple(codes[labels.index(wanted)]))
    if chunk:
        return replace(groups, reference=(-1,) * len(levels))
    several = " For several columns, pass a dict by attribute." * (len(levels) > 1)
    shown = labels if several else [only for (only,) in labels]
    raise ValueError(
        f"reference_group {label!r} is not one of the groups {reprlib.repr(shown)}.{several}"
    )
