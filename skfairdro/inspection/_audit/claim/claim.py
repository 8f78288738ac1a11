"""A claim as plain data, and all the words in which a report makes or withdraws one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import numpy as np

from skfairdro._utils.text import percent, some, spoken
from skfairdro.inspection._audit.phrases import by, outwards
from skfairdro.metrics._comparison import Comparison, listed
from skfairdro.metrics._criteria import Criterion, DisparateImpact
from skfairdro.metrics._intervals.single import Estimate

IN_FULL = "The guarantee in full"
NO_GUARANTEE = "No fairness guarantee applies"
_CALLS = {
    "fit": "fit",
    "enforce_bound": "call of enforce_bound",
    None: "call of fit, partial_fit or enforce_bound",
}
_HOLDS = "the model's bound holds {c.compared}, and "
_CONCERNS = "the model's bound concerns the groups {c.comparison.whose}, and "
_ASKED = "the model was asked that {c.terms}, but "
_PASSED = "the model passed its test that {c.terms}, but "


class Reason(Enum):
    """Every reason to claim nothing. In each text, ``c`` is the claim."""

    NO_GROUPS = "the audit was given no groups."
    NO_BOUND = "none is known for {c.subject}."
    ESTIMATED_HERE = "the groups are known only as probabilities, and an estimate proves no bound."
    ESTIMATED_IN_FIT = (
        "the model's bound was kept on estimates from the groups' probabilities, and those do not "
        "bound the true gap."
    )
    STREAMED = (
        "the model was last trained by partial_fit, which sees only a chunk of the rows. Call "
        "enforce_bound."
    )
    UNMEASURED = "the gap could not be measured in training, as with only one group."

    # The decisions are not known to be those that were measured.
    WRAPPED = (
        "the network inside was trained under a bound, but {c.subject} changes its decisions, "
        "which voids that bound."
    )
    UNKNOWN_CODE = "{c.subject}"
    OTHER_WEIGHTS = (
        "the network's weights, or its estimator, were changed after its gap was measured."
    )
    OTHER_SETTINGS = "the model's {c.subject} was changed after it was fitted."
    RESAMPLED = (
        "{c.subject} changed the training rows, so the bound was kept on other rows than the real "
        "ones."
    )
    OTHER_INPUTS = (
        "{c.subject} the network other values in training than it gives now, which voids the bound."
    )
    REFITTED_STEP = (
        "the audited groups are exactly as large as in training and their gap is above the bound, "
        "so the Pipeline may no longer transform the training rows as it did then."
    )
    NOT_ROW_WISE = "the model {c.subject}."

    # The bound is about something else.
    GUESSED_OUTCOME = (
        "the model's bound took {c.subject!r} as the favourable outcome without being told so. "
        "Pass pos_label."
    )
    OTHER_OUTCOME = (
        "the model's bound is about the outcome {c.subject[0]!r}, and this audit is about "
        "{c.subject[1]!r}."
    )
    OTHER_ATTRIBUTE = (
        "the model bounds {c.subject}, each alone, and says nothing about the groups audited here."
    )
    NO_STRATA = _HOLDS + "this audit was given no control_features."
    NEW_STRATA = _HOLDS + "not within strata."
    OTHER_STRATA = _HOLDS + "this audit has other strata."
    OTHER_COMPARISON = _HOLDS + "this audit has another comparison."
    UNWEIGHTED = "the model's bound counts every row once, and this audit weights them."
    REWEIGHTED = (
        "the audited groups are exactly as large as in training and their weighted gap is above "
        "the bound, so these may not be the weights that it was kept under."
    )
    OTHER_LABELS = _CONCERNS + "says nothing about the groups audited here."
    OTHER_MEMBERS = _CONCERNS + "the groups audited here divide the same people in another way."
    OTHER_POPULATION = _CONCERNS + (
        "the groups audited here share their labels but not their sizes or rates, so they cannot "
        "be recognised as the same attribute in the same population."
    )

    # The groups are the right ones, and nothing is promised even about them.
    MISSED = _ASKED + "its {c.measured} on {c.given_rows}."
    MISSED_ELSEWHERE = _ASKED + "it missed its bound on another attribute."
    UNCONFIRMED = _ASKED + "that could not be confirmed{c.subject} with {c.level}."
    PRETRAINED = _PASSED + (
        "its module was trained before, and may have seen the tested rows, which would void the "
        "{c.level}."
    )
    BYPASSED_STEPS = _PASSED + (
        "its validation rows may not have gone through the Pipeline's earlier steps as other rows "
        "do, which would void the {c.level}."
    )
    REPEATED_PEOPLE = _PASSED + (
        "it took the rows to be independent, and the audited people have several rows each, which "
        "would void the {c.level}. Pass groups to fit too."
    )
    SEEN_TEST = _PASSED + "{c.subject} had seen the tested rows, which voids the {c.level}."


class Assumption(Enum):
    """What a claim takes on trust about the parts that this package did not make."""

    SAME_STEPS = "the Pipeline transforms rows as it did in training"
    SAME_ESTIMATOR = "the model's estimator_ was not changed after the fit"
    BLIND_STEPS = "no step of the Pipeline was fitted or tuned on {c.tested_rows}"
    BLIND_MODULE = "the module that was passed in had never seen {c.tested_rows}"
    BLIND_ESTIMATOR = "the frozen estimator never saw {c.tested_rows}, in its fit or its tuning"
    BLIND_TUNING = "{c.tested_rows} played no part in choosing the model's settings"


class Caveat(Enum):
    """What a claim leaves out, or could not check about the audited groups."""

    NOT_FEASIBLE = (
        "The model's feasible_ is False all the same: the fit's estimate for new people, or a "
        "group that was too small to count, is outside a bound."
    )
    BY_PERSON = (
        "Each person counts once in the bound, however many rows they have. The gap over all rows, "
        "which this report measures, is not bounded."
    )
    ALONE = "Each attribute is bounded alone, and their combinations are not."
    WITHIN_STRATA = "The gap over all the strata together is not bounded."
    ONE_SIDED = (
        "A group may be better off than {c.comparison.reference_text} by any amount, and other "
        "groups are not compared with each other."
    )
    OWN_WEIGHTS = "It does not hold for other weights than those that it was kept under."
    UNNAMED = (
        "The audited groups have the same labels as those of the fit; without column names, that "
        "they are the same attribute was not checked."
    )
    UNPROVED = (
        "It assumes that the audited groups and those of the fit are the same attribute. Their "
        "column names and labels match, but the audit cannot check that they were defined in the "
        "same way."
    )
    NAMED_STRATA = (
        "It assumes that the audited strata are defined as in the fit: only their names and labels "
        "were checked."
    )
    UNNAMED_STRATA = (
        "It assumes that the audited strata are defined as in the fit: only their labels were "
        "checked."
    )


@dataclass(frozen=True)
class Claim:
    """What a model's verdict promises about one comparison of an audit, unless there is a reason.

    ``subject`` is what the ``reason`` is about. The ``bounds`` are on the verdict's ``comparison``,
    which is one ``attribute`` of several if that is not None. ``recognised`` says that the audited
    groups are those, even if nothing is promised. ``gap`` was measured on the rows of the last
    ``call``; it is not told if ``withheld``. ``uncovered`` names groups that had too few rows.
    ``estimates`` are the cross-fitted gaps with their intervals, and are no part of the promise.
    ``name`` is that of the audit's comparison, if it has several. ``by_person`` says that the test
    of ``confidence`` took one random row of each person.
    """

    reason: Reason | None = None
    subject: Any = None
    name: str | None = None
    recognised: bool = False
    comparison: Any = None
    attribute: str | None = None
    bounds: dict[Criterion, float] = field(default_factory=dict)
    confidence: float | None = None
    call: str | None = None
    on_x_val: bool = False
    by_person: bool = False
    gap: Any = None
    estimates: dict[Criterion, Estimate] = field(default_factory=dict)
    upper_limit: Any = None
    withheld: bool = False
    uncovered: Sequence[str] = ()
    assumptions: Sequence[Assumption] = ()
    caveats: Sequence[Caveat] = ()

    @property
    def scope(self) -> str:
        """Where the bounds are known to hold."""
        if self.reason is not None:
            return "none"
        return "training rows" if self.confidence is None else "population"

    @property
    def level(self) -> str:
        return f"{percent(self.confidence or 0)} confidence"

    @property
    def given_rows(self) -> str:
        return f"the rows of the model's last {_CALLS[self.call]}"

    @property
    def tested_rows(self) -> str:
        return "the fit's validation rows" if self.on_x_val else "the training rows"

    @property
    def compared(self) -> str:
        return self.comparison.describe(self.bounds)

    @property
    def where(self) -> str:
        """On which rows, and how surely, the ``terms`` hold."""
        if self.confidence is None:
            return f"on {self.given_rows} (with their weights, if any)"
        population = f"in the population that {self.tested_rows} were drawn from"
        whose = "for a random row of a random person " * self.by_person
        return f"with {self.level}, {whose}{population}"

    @property
    def terms(self) -> str:
        """What is bounded, and between whom."""
        return " and ".join(_term(self.comparison, *each) for each in self.bounds.items())

    @property
    def limits(self) -> list[str]:
        """What a reader could take the ``terms`` to cover, and they do not."""
        found = ["if the population changes" if self.confidence else "for new people"]
        if self.confidence is None and self.call != "fit":
            found.append("for rows that the model was given in other calls")
        if (depth := self.comparison.partial_depth) is not None:
            found.append(f"for combinations of {depth + 1} or more attributes")
        if self.comparison.request.missing_groups == "ignore":
            found.append("for people whose group is unknown")
        return found

    @property
    def measured(self) -> str:
        figures = " and ".join(f"{gap:.4f}" for gap in np.atleast_1d(self.gap))
        hidden = "a figure that is withheld for the sake of a small group"
        return f"{self._gap} was {hidden if self.withheld else figures}"

    def statement(self) -> str:
        """The guarantee with what was measured, or why there is none."""
        if self.reason is not None:
            return f"{NO_GUARANTEE}: {self.reason.value.format(c=self)}"
        if self.confidence is None:
            found = f"only {self.where}: {self.terms}. There the {self.measured}"
        else:
            limits = outwards(np.atleast_1d(self.upper_limit), np.ceil, 4)
            found = (
                f"{self.where}: {self.terms}. In the fit's test, the upper confidence limit of the "
                f"{self._gap} was {' and '.join(f'{limit:.10g}' for limit in limits)}"
            )
        return f"Guaranteed {found}."

    def fine_print(self) -> Iterator[str]:
        """What a guarantee does not cover, and what it assumes."""
        units = "people" if self.by_person else "rows"
        yield (
            "That is no guarantee for new people, for other measures of fairness, or for "
            "predictions that are changed afterwards, as by another cut-off."
            if self.confidence is None
            else f"That assumes independent {units}, and a model not picked from several for "
            "passing. It is no guarantee if the population changes, for other measures of "
            "fairness, or at another cut-off."
        )
        if others := self.limits[1:]:
            yield f"Nor is it a guarantee {', or '.join(others)}."
        if self.uncovered:
            yield (
                f"The bound{f' on “{self.attribute}”' if self.attribute else ''} does not fully "
                f"cover {some(self.uncovered, '; ')}: too few or no "
                f"{'training or validation rows' if self.on_x_val else 'rows when it was set'}."
            )
        if assumed := [each.value.format(c=self) for each in self.assumptions]:
            yield f"It assumes that {', and that '.join(assumed)}."
        yield from (each.value.format(c=self) for each in self.caveats)

    @property
    def _gap(self) -> str:
        return "gap (1 minus the ratio)" if DisparateImpact() in self.bounds else "gap"


def _term(comparison: Comparison, criterion: Criterion, bound: float) -> str:
    between = comparison.describe([criterion])
    between += "," * (", " in between)
    if isinstance(criterion, DisparateImpact):
        return f"the impact ratio {between} is at least {1 - bound:.10g}"
    return f"the {spoken(criterion.name)} gap {between} is at most {bound:.10g}"


def in_full(claims: Sequence[Claim]) -> list[str]:
    """All that is claimed or withdrawn, for each comparison."""
    kept = [claim for claim in claims if claim.reason is None]
    lost = [claim for claim in claims if claim.reason]
    if not kept and len({claim.statement() for claim in lost}) == 1:
        return [lost[0].statement()]
    whole = "So the report as a whole, which covers every attribute, has no guarantee."
    return [
        *(claim.statement() for claim in kept),
        *dict.fromkeys(sentence for claim in kept for sentence in claim.fine_print()),
        *(by(claim.name, claim.statement()) for claim in lost),
        *[whole] * bool(kept and lost),
    ]


def in_brief(claims: Sequence[Claim]) -> list[str]:
    """What ``in_full`` says, in a few sentences that claim no more."""
    if not (kept := [claim for claim in claims if claim.reason is None]):
        if len(reasons := in_full(claims)) > 1:
            return [f"{NO_GUARANTEE}.", f"The reasons are under “{IN_FULL}”."]
        return [*reasons, "The figures in this report are measurements on the audited rows."]
    where, limits = kept[0].where, kept[0].limits
    if any(claim.uncovered for claim in kept):
        limits.append("for groups that had too few rows")
    lost = listed(claim.name for claim in claims if claim.reason)
    others = f", and nothing is guaranteed for {lost}" if lost else ""
    return [
        f"{where[0].upper()}{where[1:]}, {', and '.join(claim.terms for claim in kept)}.",
        f"That is not guaranteed {', or '.join(limits)}{others}.",
        *[Caveat.NOT_FEASIBLE.value] * (Caveat.NOT_FEASIBLE in kept[0].caveats),
        f"The assumptions are listed under “{IN_FULL}”.",
    ]
