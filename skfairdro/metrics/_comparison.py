"""Which groups a gap compares with which, how to say so, and whether a verdict compared them."""

import reprlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from skfairdro._data.groups.membership import DEFAULT_LABEL, Groups, no_groups, own_names
from skfairdro._models.verdict import FairnessRequest, FairnessResult
from skfairdro._utils.text import level_text, some
from skfairdro._utils.types import Indices
from skfairdro.metrics._criteria import Criterion, LevelCriterion, RateCriterion, counts_errors


@dataclass(frozen=True, eq=False)
class Comparison:
    """The groups of one gap, with their strata and their reference.

    Attributes
    ----------
    attributes, controls : tuple of str
        The sensitive columns, and those that define the strata. There are none if ``estimated``.
    reference : label or None
        The group with which alone the others are compared. Only being worse off then counts.
    estimated : bool
        Whether the groups are known only as probabilities.
    request : FairnessRequest
        Has the ``missing_groups``, ``min_group_size`` and ``subgroup_depth`` that apply.
    groups : Groups
        The rows of each group. A verdict keeps only ``fitted_labels``, and then there are none.
    name : str or None
        The attribute, if attributes are compared one at a time.
    verdict : FairnessResult or None
        The model's verdict or, if that has parts, the one that seems to be on this attribute.
    """

    attributes: tuple[str, ...]
    controls: tuple[str, ...]
    reference: Any
    estimated: bool
    request: FairnessRequest
    groups: Groups = field(default_factory=lambda: no_groups(0))
    name: str | None = None
    verdict: FairnessResult | None = None
    fitted_labels: pd.Index | None = None

    @classmethod
    def of(cls, groups: Groups, request: FairnessRequest, name: str | None = None) -> Self:
        """Every one of ``groups`` against every other in its stratum."""
        names = () if groups.estimated else groups.names
        controls, attributes = names[: groups.n_controls], names[groups.n_controls :]
        return cls(attributes, controls, None, groups.estimated, request, groups, name)

    @classmethod
    def of_verdict(cls, verdict: FairnessResult) -> Self:
        """What a verdict without parts compared."""
        labels, controls = verdict.groups.index, tuple(verdict.controls)
        names = [] if verdict.estimated else labels.names[len(controls) :]
        attributes = tuple(name for name in names if name is not None)
        how = verdict.reference, verdict.estimated, verdict.request
        return cls(attributes, controls, *how, fitted_labels=labels)

    def against(self, label: Any, may_be_absent: bool = False) -> Self:
        """The same groups, with the one called ``label`` as the reference, if that is not None."""
        if label is None:
            return self
        groups, n_controls = self.groups, self.groups.n_controls
        levels, in_first = groups.levels[n_controls:], groups.labels[: groups.strata.shape[1]]
        kinds = [(each,) if len(groups.levels) == 1 else each[n_controls:] for each in in_first]
        wanted = tuple(label) if isinstance(label, list | tuple) else (label,)
        labels = kinds if len(levels) > 1 else [only for (only,) in kinds]
        if all(np.ndim(part) == 0 for part in wanted) and wanted in kinds:
            place = kinds.index(wanted)
            label, reference = labels[place], tuple(groups.codes[place, n_controls:].tolist())
        elif may_be_absent:
            label = tuple(label) if isinstance(label, list) else label
            reference = (-1,) * len(levels)
        else:
            several = " For several columns, pass a dict by attribute." * (len(levels) > 1)
            raise ValueError(
                f"reference_group {label!r} is not one of the groups {reprlib.repr(labels)}."
                f"{several}"
            )
        return replace(self, reference=label, groups=replace(groups, reference=reference))

    def two_sided(self) -> Self:
        """The same groups, without a reference."""
        return replace(self, reference=None, groups=self.groups.two_sided())

    def take(self, rows: Any) -> Self:
        """The same comparison, on some of the rows."""
        return replace(self, groups=self.groups.take(rows))

    @cached_property
    def labels(self) -> pd.Index:
        """Each group's values, with those of its stratum first."""
        return self.groups.index() if self.fitted_labels is None else self.fitted_labels

    @property
    def kinds(self) -> list[tuple[Any, ...]]:
        """Each group's values, without those of its stratum or estimate."""
        start = len(self.controls) + self.estimated
        return [label_parts(label)[start:] for label in self.labels]

    @property
    def partial_depth(self) -> int | None:
        """The ``subgroup_depth``, if it leaves some combinations of the attributes out."""
        depth = self.request.subgroup_depth
        return depth if depth is not None and depth < len(self.attributes) else None

    def describe(self, criteria: Iterable[Criterion]) -> str:
        """The groups, strata, reference and direction, as words that can follow "the gap is"."""
        text = f"between the groups {self.whose}"
        if (depth := self.partial_depth) is not None:
            many = "one attribute" if depth == 1 else f"up to {depth} attributes"
            text += f", taken {many} at a time (subgroup_depth={depth})"
        if self.controls:
            strata = listed(own_names(self.controls)) or "control_features"
            text += f" within each stratum of {strata}"
        if self.reference is not None:
            ways = " or ".join(dict.fromkeys(map(_worse_off, criteria))) or "is worse off"
            text += f", counting only where a group {ways} than the reference {self.reference_text}"
        if self.request.missing_groups == "ignore":
            text += ", among the people whose group is known"
        return text

    @property
    def whose(self) -> str:
        """Words that can follow "the groups": the attributes, or without names the labels."""
        if self.estimated:
            return "estimated from sensitive_proba"
        if names := own_names(self.attributes):
            return f"of {listed(names)}"
        return f"({some(map(label_text, dict.fromkeys(self.kinds)), '; ')})"

    @property
    def reference_text(self) -> str:
        """The reference, in quotes."""
        return f"“{label_text(self.reference)}”"

    def places_in(self, fitted: "Comparison") -> Indices:
        """Each group's position among those of a ``fitted`` comparison; -1 if it is not there."""
        known = {typed(label): place for place, label in enumerate(fitted.labels)}
        return np.array([known.get(typed(label), -1) for label in self.labels], dtype=np.intp)

    def other_attributes(self, fitted: "Comparison") -> bool:
        """Whether the columns' names show other attributes. That they do not is no proof."""
        return _other_names(self.attributes, fitted.attributes)

    def other_strata(self, fitted: "Comparison") -> bool:
        """Whether only one of the two has strata, or these are not among the ``fitted`` ones."""
        count = len(fitted.controls)
        if len(self.controls) != count or _other_names(self.controls, fitted.controls):
            return True
        now, then = ({typed(label)[:count] for label in each.labels} for each in (self, fitted))
        return bool(count) and not now <= then

    def other_reference(self, fitted: "Comparison") -> bool:
        """Whether a ``fitted`` bound is against another group. A two-sided one holds for any."""
        if fitted.reference is None:
            return False
        same = self.reference is not None and typed(self.reference) == typed(fitted.reference)
        return not same or self.other_attributes(fitted)


def label_parts(label: Any) -> tuple[Any, ...]:
    """A group's value in each column, with None in a free one."""
    parts = label if isinstance(label, tuple) else (label,)
    return tuple(None if pd.isna(part) is True else part for part in parts)


def label_text(label: Any) -> str:
    """A group's values, for a sentence."""
    return ", ".join(level_text(part) for part in label_parts(label) if part is not None)


def typed(label: Any) -> tuple[Any, ...]:
    """A key for a label, under which True is not 1."""
    return tuple((isinstance(part, bool | np.bool_), part) for part in label_parts(label))


def listed(names: Iterable[Any]) -> str:
    """Some of the user's names, each in quotes."""
    return " and ".join(f"“{name}”" for name in names)


def _other_names(now: tuple[str, ...], then: tuple[str, ...]) -> bool:
    """Whether the names of two sets of columns show that they are not the same."""
    if own_names(now) and own_names(then):
        return now != then
    # Default labels name no attribute, but column 0 of a table is not its column 1.
    numbers = [
        [found[1] for name in names if (found := DEFAULT_LABEL.fullmatch(name))]
        for names in (now, then)
    ]
    return all(numbers) and numbers[0] != numbers[1]


def _worse_off(criterion: Criterion) -> str:
    if isinstance(criterion, LevelCriterion):
        return f"is predicted {'lower' if criterion.higher_is_better else 'higher'}"
    if not isinstance(criterion, RateCriterion):
        return "has more loss"
    if counts_errors(criterion):
        return "has more errors"
    return "gets the favourable outcome less often"
