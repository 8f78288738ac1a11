"""What a section of a report is, and what it is given."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from skfairdro._utils.limits import FEWEST_PEOPLE
from skfairdro._utils.types import Indices
from skfairdro.inspection._audit.baseline import Baseline
from skfairdro.inspection._audit.checks import ALL_ROWS, Where
from skfairdro.inspection._audit.claim.claim import Claim
from skfairdro.inspection._audit.data import ReportData
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.inspection._audit.layout import Block
from skfairdro.inspection._audit.requirements import Requirement


@dataclass(frozen=True)
class Audit:
    """One call of ``audit``, read. ``claims`` and ``requirements`` go with ``inputs.parts``.

    ``seen`` says that the model was fitted on these rows, and ``dependence`` how its answer for a
    row depends on more than that row. ``periods`` has the rows of each, in the order of time.
    """

    inputs: AuditInputs
    claims: tuple[Claim, ...]
    requirements: tuple[list[Requirement], ...]
    seen: bool
    dependence: str | None
    baseline: Baseline | None
    reference: Any
    periods: dict[str, Indices]
    max_certified_rows: int
    max_explained_rows: int | None
    feature_groups: Any = None

    @property
    def can_try_rows(self) -> bool:
        """Whether there is a model whose answers for other rows say something about these."""
        return self.inputs.model is not None and self.dependence is None

    def over_time(self) -> Iterator[tuple[Where, Any]]:
        """All the rows and then each period, where they have people enough for a figure."""
        if not self.inputs.too_few:
            yield Where(ALL_ROWS, "", self.inputs.n_rows), slice(None)
        for title, rows in self.periods.items():
            if self.inputs.n_people(rows) >= FEWEST_PEOPLE:
                yield Where("period", title, len(rows)), rows

    def judged(self) -> Iterator[tuple[AuditInputs, Requirement]]:
        """Every requirement, after the rows in the comparison that it is about."""
        for part, asked in zip(self.inputs.parts, self.requirements, strict=True):
            yield from ((part, each) for each in asked)


@dataclass(frozen=True)
class Section:
    """One topic of a report. Only ``applies`` and ``compute`` see the rows and the model.

    ``compute`` returns fields of the report by name, and any other name goes to its ``details``.
    Under ``"checks"`` it may return any ``Check``; those of all the sections are run together.
    Once all are computed, the sections that applied word their ``alerts`` and ``findings``, which
    the report keeps. ``show`` is called whenever any report is printed, and gives no block if
    that report lacks its table. Sentences that are themselves a field, such as the notes on a
    verdict or a certificate, are made by ``compute``.
    """

    compute: Callable[[Audit], Mapping[str, Any]]
    applies: Callable[[Audit], bool] = lambda audit: True
    alerts: Callable[[ReportData], Iterable[str]] = lambda report: ()
    findings: Callable[[ReportData], Iterable[str]] = lambda report: ()
    show: Callable[[ReportData], Iterable[Block]] = lambda report: ()
