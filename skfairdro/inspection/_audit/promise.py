"""What a verdict promises about its own groups, and under which assumptions."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from skfairdro._data.groups.membership import own_names
from skfairdro._models.stack import NestedModel
from skfairdro._models.verdict import FairnessResult
from skfairdro._utils.limits import FEWEST_PEOPLE
from skfairdro._utils.text import percent, some, spoken
from skfairdro.inspection._audit.comparisons import label_parts, label_text
from skfairdro.inspection._audit.phrases import listed
from skfairdro.inspection._audit.recognition import learns
from skfairdro.metrics._criteria import Criterion, DisparateImpact, LevelCriterion, RateCriterion

_KNOWN = "among the people whose group is known"
_MEASURED_ON = {
    "fit": "the rows of the model's last fit",
    "enforce_bound": "the rows of the model's last call of enforce_bound",
    None: "the rows of the model's last call of fit, partial_fit or enforce_bound",
}


@dataclass(frozen=True)
class Promise:
    """The ``verdict`` on one comparison, which is the model's whole ``result`` or a part of it."""

    result: FairnessResult
    verdict: FairnessResult
    fair: NestedModel
    bounds: dict[Criterion, float]

    @property
    def attribute(self) -> str | None:
        """The name of the part, if the verdict is one."""
        parts = self.result.parts or {}
        return next((name for name, part in parts.items() if part is self.verdict), None)

    @property
    def on_x_val(self) -> bool:
        return self.result.validation is not None

    @property
    def tested(self) -> FairnessResult:
        """The verdict on the rows whose population, or which themselves, the claim is about."""
        if (held := self.result.validation) is None:
            return self.verdict
        return held.parts[self.attribute] if held.parts and self.attribute else held

    @property
    def scope(self) -> str:
        return "training rows" if self._confidence is None else "population"

    @property
    def groups(self) -> str:
        """The attribute in words, or its labels if it has no name."""
        index, n_controls = self.verdict.groups.index, len(self.verdict.controls)
        if names := own_names(index.names[n_controls:]):
            return f"of {listed(names)}"
        labels = dict.fromkeys(label_parts(label)[n_controls:] for label in index)
        return f"({some(map(label_text, labels), '; ')})"

    @property
    def comparison(self) -> str:
        """The attribute, the strata, the reference and the direction, in words."""
        text, controls = self._between, self.verdict.controls
        if controls:
            text += f" within each stratum of {listed(own_names(controls)) or 'control_features'}"
        if self.verdict.reference is not None:
            ways = " or ".join(dict.fromkeys(map(self._worse_off, self.bounds)))
            text += f", counting only where a group {ways} than the reference {self._reference}"
        return text + f", {_KNOWN}" * self._ignores_unknown

    @property
    def terms(self) -> str:
        """What is bounded, between whom, in one clause."""
        by, controls = self._between, self.verdict.controls
        if one_sided := self.verdict.reference is not None:
            by = f"against {self._reference} for the other groups {self.groups}"
        if controls:
            by += f" within each stratum of {listed(own_names(controls)) or 'control_features'}"
        by += f", {_KNOWN}," * self._ignores_unknown
        return " and ".join(
            f"the impact ratio {by} is at least {1 - bound:.10g}"
            if isinstance(criterion, DisparateImpact)
            else f"the {'one-sided ' * one_sided}{spoken(criterion.name)} gap {by} is at most "
            f"{bound:.10g}"
            for criterion, bound in self.bounds.items()
        )

    @property
    def where(self) -> str:
        """On which rows, and how surely, the ``terms`` hold."""
        if self._confidence is None:
            return f"On {_MEASURED_ON[self.result.call]} (with their weights, if any)"
        return (
            f"With {percent(self._confidence)} confidence, in the population that {self._rows} "
            "were drawn from"
        )

    @property
    def limits(self) -> list[str]:
        """What a reader could take the ``terms`` to cover, and they do not."""
        found = ["if the population changes" if self._confidence else "for new people"]
        if self._confidence is None and self.result.call != "fit":
            found.append("for rows that the model was given in other calls")
        if self._depth is not None:
            found.append(f"for combinations of {self._depth + 1} or more attributes")
        return found + ["for people whose group is unknown"] * self._ignores_unknown

    def obstacle(self) -> str | None:
        """Why nothing is promised even about the right groups."""
        asked, confidence, fair = self._asked, self._confidence, self.fair
        if not self.result.feasible:  # an attribute that passed alone would be picked for passing
            return f"the model was asked that {asked}, but {self._failure}.{self._out_of_fold}"
        if confidence is None:
            return None
        level = f"{percent(confidence)} confidence"
        passed = f"the model passed its test that {asked}, but"
        if self.result.pretrained:
            return (
                f"{passed} its module was trained before, and may have seen the tested rows, which "
                f"would void the {level}."
            )
        if self.on_x_val and fair.steps:
            return (
                f"{passed} its validation rows may not have gone through the Pipeline's earlier "
                f"steps as other rows do, which would void the {level}."
            )
        if fair.searched or any(map(learns, fair.steps)):
            cause = "a search" if fair.searched else "an earlier step of the Pipeline"
            return f"{passed} {cause} had seen the tested rows, which voids the {level}."
        return None

    def claim(self) -> str:
        """The guarantee, if there is no ``obstacle``."""
        if (confidence := self._confidence) is None:
            return (
                f"Guaranteed on {_MEASURED_ON[self.result.call]} only: {self.comparison}, "
                f"{self._asked} (it was {self._figures(self.verdict.gap)}, with the weights of "
                f"those rows, if any).{self._out_of_fold}"
            )
        upper = " and ".join(
            f"{math.ceil(round(limit * 1e4, 6)) / 1e4:.10g}"
            for limit in np.atleast_1d(self.verdict.gap_upper_bound)
        )
        return (
            f"Guaranteed with {percent(confidence)} confidence for the population that "
            f"{self._rows} were drawn from: {self.comparison}, {self._asked}. In the fit's "
            f"test, the upper confidence limit of the gap was {upper}.{self._out_of_fold}"
        )

    def caveats(self) -> list[str]:
        """What the claim does not cover, and what it assumes."""
        sentences = [
            "That is no guarantee for new people, for other measures of fairness, or for "
            "predictions that are changed afterwards, as by another cut-off."
            if self._confidence is None
            else "That assumes independent rows, and a model not picked from several for passing. "
            "It is no guarantee if the population changes, for other measures of fairness, or at "
            "another cut-off."
        ]
        if others := self.limits[1:]:
            sentences.append(f"Nor is it a guarantee {', or '.join(others)}.")
        if len(self.result.parts or ()) > 1:
            sentences.append("Each attribute is bounded alone, and their combinations are not.")
        if self.verdict.controls:
            sentences.append("The gap over all the strata together is not bounded.")
        if self.verdict.reference is not None:
            sentences.append(
                f"A group may be better off than {self._reference} by any amount, and other "
                "groups are not compared with each other."
            )
        return sentences + self._assumptions()

    @property
    def _confidence(self) -> float | None:
        return self.result.request.confidence

    @property
    def _ignores_unknown(self) -> bool:
        return self.result.request.missing_groups == "ignore"

    @property
    def _depth(self) -> int | None:
        """The ``subgroup_depth``, if it leaves some combinations of the columns out."""
        depth = self.result.request.subgroup_depth
        return depth if depth is not None and depth < self.verdict.groups.index.nlevels else None

    @property
    def _between(self) -> str:
        if (depth := self._depth) is None:
            return f"between the groups {self.groups}"
        many = "one attribute" if depth == 1 else f"up to {depth} attributes"
        return f"between the groups {self.groups}, taken {many} at a time (subgroup_depth={depth})"

    @property
    def _reference(self) -> str:
        return f"“{label_text(self.verdict.reference)}”"

    @property
    def _asked(self) -> str:
        return " and ".join(
            f"the {spoken(criterion.name)} gap is at most {bound:.10g}"
            for criterion, bound in self.bounds.items()
        )

    @property
    def _rows(self) -> str:
        return "the fit's validation rows" if self.on_x_val else "the training rows"

    @property
    def _failure(self) -> str:
        """What went wrong, in a model that is not feasible."""
        if (confidence := self._confidence) is not None:
            others = " together with its other bounds" * self.verdict.feasible
            return f"that could not be confirmed{others} with {percent(confidence)} confidence"
        if self.verdict.feasible:
            return "it missed its bound on another attribute"
        return f"its gap was {self._figures(self.verdict.gap)} on {_MEASURED_ON[self.result.call]}"

    @property
    def _out_of_fold(self) -> str:
        """A sentence on the gap of a cross-fitted estimator, after a space; else nothing."""
        if (gaps := self.verdict.cross_fitted_gap) is None:
            return ""
        return (
            " With each training row scored by a copy of the model's estimator that had not seen "
            f"it, the gap was {self._figures(gaps)} (cross_fitted_gap_). That is closer to what "
            "new rows get, and it must meet the bound too."
        )

    def _worse_off(self, criterion: Criterion) -> str:
        if isinstance(criterion, LevelCriterion):
            return f"is predicted {'lower' if criterion.higher_is_better else 'higher'}"
        if not isinstance(criterion, RateCriterion):
            return "has more loss"
        if all(rate.counts_errors for rate in criterion.rates):
            return "has more errors"
        return "gets the favourable outcome less often"

    def _assumptions(self) -> list[str]:
        """What a claim takes on trust about the parts that this package did not make."""
        fair, rows = self.fair, self._rows
        parts = ["the Pipeline transforms rows as it did in training"] * bool(fair.steps)
        if self.result.incumbent is not None:
            parts.append("the model's estimator_ was not changed after the fit")
        if self._confidence is not None:
            if fair.steps:
                parts.append(f"no step of the Pipeline was fitted or tuned on {rows}")
            if fair.info.net and not fair.info.net.architecture.built_in:
                parts.append(f"the module that was passed in had never seen {rows}")
            if self.result.incumbent == "frozen":
                parts.append(f"the frozen estimator never saw {rows}, in its fit or its tuning")
            if self.on_x_val:
                parts.append(f"{rows} played no part in choosing the model's settings")
        return [f"It assumes that {', and that '.join(parts)}."] * bool(parts)

    def _figures(self, gaps: Any) -> str:
        """A gap that a group of a few people may have set would give their rate away."""
        table = self.verdict.groups
        least = max(self.result.request.min_group_size, 1)
        if table["count"].between(least, FEWEST_PEOPLE - 1).any():
            return "a figure that is withheld for the sake of a small group"
        return " and ".join(f"{gap:.4f}" for gap in np.atleast_1d(gaps))
