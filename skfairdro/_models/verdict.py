"""What a fair estimator is asked for, and what it found."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import pandas as pd

from skfairdro._data.encoder import EncodedTable
from skfairdro._data.groups.membership import Groups
from skfairdro._utils.limits import FEWEST_PEOPLE
from skfairdro._utils.types import Floats
from skfairdro._utils.validation import is_auto


def usual_request(regression: bool) -> dict[str, Any]:
    """The criterion and the bound of a fair estimator on which they are not set."""
    return {"constraint": "mean_parity" if regression else "demographic_parity", "bound": 0.05}


@dataclass(frozen=True, eq=False)
class FairnessRequest:
    """The parameters that define a gap and bound it, as the user gave them.

    The defaults are those of the metrics, for a model that has no such parameters.
    """

    constraint: Any = None
    bound: Any = None
    confidence: float | None = None
    pos_label: Any = None
    threshold: float = 0.5
    selection_rate: float | None = None
    sensitive_columns: Any = None
    missing_groups: str = "raise"
    min_group_size: int = 1
    subgroup_depth: int | None = None
    reference_group: Any = None
    margin: Any = None

    @classmethod
    def of(cls, parameters: Mapping[str, Any], regression: bool = False) -> "FairnessRequest":
        """The request among an estimator's ``parameters``, with what ``"auto"`` stands for."""
        given = {part.name: parameters.get(part.name, part.default) for part in fields(cls)}
        usual = usual_request(regression)
        return cls(**given | {name: usual[name] for name in usual if is_auto(given[name])})

    def overridden(self, **given: Any) -> "FairnessRequest":
        """This request, with those of the ``given`` values that are not None in place."""
        return replace(self, **{name: value for name, value in given.items() if value is not None})

    @property
    def has_cut_off(self) -> bool:
        """Whether the user has chosen one."""
        return self.selection_rate is not None or self.threshold != 0.5

    @property
    def grouping(self) -> dict[str, Any]:
        """The arguments of ``groups_of``."""
        names = ("missing_groups", "min_group_size", "subgroup_depth")
        return {name: getattr(self, name) for name in names}

    @property
    def group_options(self) -> dict[str, Any]:
        """The arguments of ``find_comparisons`` under which a fit finds its groups."""
        bounded = list(self.bound) if isinstance(self.bound, Mapping) else []
        return {"bounded": bounded, "reference_group": self.reference_group, **self.grouping}


@dataclass(frozen=True, eq=False)
class FairnessResult:
    """The verdict on one model's predictions, with the request that it answers.

    The next seven fields are the estimator's fitted attributes, without their last underscore.
    ``fingerprint`` is that of the net, and ``checksums`` are the sums of those of the rows: in
    all, then in each group. ``left_out`` names subgroups that were too small to be listed.
    ``pretrained`` says that the user's module knew the labels before this fit. ``by_person``
    says that ``confidence`` tested one random row of each held-out person.

    Where attributes are bounded one at a time, ``parts`` holds the verdict on each, with a request
    for that attribute alone. A verdict without parts says what was compared: ``reference`` is the
    label of the reference group, ``controls`` names the first levels of the index of ``groups``,
    which are strata, and ``estimated`` says that the groups were probabilities.

    ``validation`` is the verdict on ``X_val``, if ``confidence`` tested those rows. ``incumbent``
    is ``"fitted"`` or ``"frozen"`` if the net corrects an estimator.

    ``cross_fitted_gap`` is the gap when each row is scored by a model that had not learnt it, and
    ``cross_fitted_interval`` holds the two ends of its interval. ``holds`` says that the bound is
    met on the rows that were measured, and by any test. ``feasible`` needs more: that neither the
    cross-fitted gap nor a group too small to count is outside it.

    ``call`` is the method whose rows were measured: ``"fit"``, ``"partial_fit"`` or
    ``"enforce_bound"``. It is None in a model that was saved before this was recorded. So is
    ``effective_sizes``, which holds Kish's size of those rows, and that of their people.
    """

    request: FairnessRequest
    gap: Any
    feasible: bool
    coverage: Any
    gap_upper_bound: Any
    groups: pd.DataFrame
    pos_label: Any
    threshold: float | None
    fingerprint: str
    checksums: Floats | None = None
    left_out: tuple[str, ...] = ()
    pretrained: bool = False
    parts: "dict[str, FairnessResult] | None" = None
    reference: Any = None
    controls: tuple[str, ...] = ()
    estimated: bool = False
    validation: "FairnessResult | None" = None
    cross_fitted_gap: Any = None
    incumbent: str | None = None
    call: str | None = None
    by_person: bool = False
    cross_fitted_interval: tuple[Any, Any] | None = None
    holds: bool = False
    effective_sizes: tuple[float, float] | None = None

    def failed(self) -> "FairnessResult":
        """The same figures, with the claim withdrawn from every part."""
        parts = self.parts and {name: part.failed() for name, part in self.parts.items()}
        return replace(self, feasible=False, holds=False, parts=parts)

    def made_by(self, call: str) -> "FairnessResult":
        """The same verdict, with every part about the rows of another ``call``."""
        parts = self.parts and {name: part.made_by(call) for name, part in self.parts.items()}
        return replace(self, call=call, parts=parts)


def group_checksums(groups: Groups, table: EncodedTable) -> Floats:
    """The sum of the rows' checksums in all, and then in each group."""
    rows = table.checksums()
    return np.append(rows.sum(), groups.totals(rows))


def storable_checksums(groups: Groups, table: EncodedTable) -> Floats:
    """The same, with NaN for each sum that would give away the sum of a few rows.

    Those are the sums of small groups, and those of larger ones that could be taken from the total
    until only a few rows are left.
    """
    sums, sizes = group_checksums(groups, table), groups.totals(np.ones(len(table)))
    hidden = (sizes > 0) & (sizes < FEWEST_PEOPLE)
    if hidden.any() or 0 < np.count_nonzero(groups.atoms < 0) < FEWEST_PEOPLE:
        large = np.flatnonzero(sizes >= FEWEST_PEOPLE)
        hidden[large[np.argsort(sizes[large])[:1]]] = True
    return np.where(np.append(len(table) < FEWEST_PEOPLE, hidden), np.nan, sums)
