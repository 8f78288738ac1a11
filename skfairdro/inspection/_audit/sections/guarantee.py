"""Where the model's fairness bound is known to hold: in brief on the first page, and in full."""

from collections.abc import Iterator
from typing import Any

from skfairdro.inspection._audit.claim.claim import IN_FULL, NO_GUARANTEE, in_brief, in_full
from skfairdro.inspection._audit.data import ReportData
from skfairdro.inspection._audit.layout import Block
from skfairdro.inspection._audit.section import Audit, Section


def _compute(audit: Audit) -> dict[str, Any]:
    scopes = {claim.scope for claim in audit.claims}
    return {
        "guarantee": scopes.pop() if len(scopes) == 1 else "none",
        "guarantee_summary": in_brief(audit.claims),
        "guarantee_notes": in_full(audit.claims),
    }


def _show(report: ReportData) -> Iterator[Block]:
    if brief := report.guarantee_summary:
        beside = [] if brief[0].startswith(NO_GUARANTEE) else _beside_verdicts(report)
        yield Block(
            "What is guaranteed", [" ".join([*brief, *beside])], first_page=True, boxed=True
        )
    if not set(report.guarantee_notes) <= set(brief):
        yield Block(IN_FULL, report.guarantee_notes)


def _beside_verdicts(report: ReportData) -> Iterator[str]:
    """Why a guarantee can stand beside a verdict that is not a pass."""
    found = set() if report.verdicts is None else set(report.verdicts["verdict"])
    if found & {"inconclusive", "fail"}:
        yield (
            "The guarantee comes from the rows that the model was given, whereas a verdict is "
            "evidence from the audited rows alone."
        )
    if "inconclusive" in found:
        yield (
            "An inconclusive verdict means that these rows do not settle the question by "
            "themselves. It does not contradict the guarantee."
        )


SECTION = Section(_compute, show=_show)
