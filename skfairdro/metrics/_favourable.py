"""Which class is the favourable one, and the criteria that must be told."""

import reprlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from skfairdro._utils.refusals import refuse
from skfairdro.metrics._criteria import (
    Criterion,
    LevelCriterion,
    RateCriterion,
    RateSet,
    counts_errors,
)


def find_positive(labels: list, pos_label: Any, criteria: Iterable[Criterion]) -> int | None:
    """The index of the favourable class among ``labels``; None for more than two classes.

    It defaults to the last class, unless that would be a guess that changes a criterion's gap.
    Among 0 and 1, a true positive is a 1 by convention. That 1 is the good outcome is not.
    """
    if len(labels) > 2:
        _check_multiclass(labels, pos_label, criteria)
        return None
    if pos_label is not None:
        if np.ndim(pos_label) or pos_label not in labels:
            raise ValueError(f"pos_label={pos_label!r} is not one of the labels {labels}.")
        return labels.index(pos_label)
    for criterion in criteria:
        if needs_favourable(criterion) or (criterion.needs_pos_label and not are_flags(labels)):
            raise unknown_favourable(criterion.name, labels)
    return len(labels) - 1


def are_flags(labels: list) -> bool:
    """Whether the labels are 0/1, -1/1 or boolean, so that one of them is the positive one."""
    return set(labels) <= {0, 1} or set(labels) <= {-1, 1}


def needs_favourable(criterion: Criterion) -> bool:
    """Whether the criterion is a ratio of rates that depend on which class is the good one."""
    return isinstance(criterion, RateCriterion) and criterion.ratio and not counts_errors(criterion)


def unknown_favourable(subject: str, labels: list) -> ValueError:
    """The refusal of ``subject`` for want of a ``pos_label``."""
    return ValueError(
        f"{subject} depends on which class is the favourable one, and the labels are {labels}. "
        "Say which with pos_label: the outcome that people want, such as 0 if 1 means a default."
    )


def check_one_sided(criteria: Iterable[Criterion], labels: list | None, pos_label: Any) -> None:
    """Refuse a reference group where it is not known what it means to be worse off."""
    for criterion in criteria:
        if isinstance(criterion, LevelCriterion) and criterion.higher_is_better is None:
            raise ValueError(
                f"reference_group cannot apply to {criterion.name} until it is known which "
                f"direction is the worse one. Pass constraint={type(criterion).__name__}("
                "higher_is_better=...), from skfairdro.metrics."
            )
        if not all(criterion.directions):
            refuse("reference_group", "this constraint", criterion.name)
        if labels is not None and not counts_errors(criterion):
            one_sided = RateSet(f"{criterion.name} against a reference_group")
            one_sided.multiclass = False
            find_positive(labels, pos_label, [one_sided])
            if pos_label is None:
                raise unknown_favourable(one_sided.name, labels)


def _check_multiclass(labels: list, pos_label: Any, criteria: Iterable[Criterion]) -> None:
    found = f"there are {len(labels)} classes: {reprlib.repr(labels)}"
    for criterion in criteria:
        if not criterion.multiclass:
            raise ValueError(
                f"{criterion.name} is defined for two classes only, and {found}. Use a criterion "
                "such as error_parity, or make the labels binary."
            )
    if pos_label is not None:
        raise ValueError(
            f"pos_label={pos_label!r} applies to two classes only, and {found}. Leave it out to "
            "compare each class against the rest, or make the labels binary."
        )
