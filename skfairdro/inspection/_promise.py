"""What a verdict promises about its own groups, and under which assumptions."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from skfairdro._data.groups.membership import own_names
from skfairdro._models.stack import NestedModel
from skfairdro._models.verdict import FairnessResult
from skfairdro._utils.text import percent, some, spoken
from skfairdro._utils.types import Floats
from skfairdro.inspection._comparisons import label_parts, label_text
from skfairdro.inspection._phrases import listed
from skfairdro.inspection._recognition import learns
from skfairdro.metrics._criteria import Criterion, RateCriterion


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
        text, controls = f"between the groups {self.groups}", self.verdict.controls
        if controls:
            text += f" within each stratum of {listed(own_names(controls)) or 'control_features'}"
        if self.verdict.reference is not None:
            ways = " or ".join(dict.fromkeys(map(self._worse_off, self.bounds)))
            text += f", counting only where a group {ways} than the reference {self._reference}"
        return text

    def obstacle(self) -> str | None:
        """Why nothing is promised even about the right groups."""
        asked, confidence, fair = self._asked, self._confidence, self.fair
        if confidence is None:
            if self.verdict.feasible and not (self._cross_fitted > self._limits).any():
                return None
            return f"the model was asked that {asked}, but it reached {self._reached}."
        level = f"{percent(confidence)} confidence"
        if not self.result.feasible:  # an attribute that passed alone would be picked for passing
            others = " together with its other bounds" * (self.verdict.feasible is True)
            return (
                f"the model was asked that {asked}, but that could not be confirmed{others} with "
                f"{level}."
            )
        passed = f"the model passed its test that {asked}, but"
        if self.result.pretrained:
            return (
                f"{passed} its module was trained before, and may have seen the tested rows, which "
                f"would void the {level}."
            )
        if fair.searched or any(map(learns, fair.steps)):
            cause = "a search" if fair.searched else "an earlier step of the Pipeline"
            seen = "may have seen" if self.on_x_val else "had seen"
            return f"{passed} {cause} {seen} the tested rows, which voids the {level}."
        return None

    def claim(self) -> str:
        """The guarantee, if there is no ``obstacle``."""
        if (confidence := self._confidence) is None:
            crossed = self._cross_fitted
            return (
                f"Guaranteed on the rows of the model's last fit only: {self.comparison}, "
                f"{self._asked} (it was {_figures(self.verdict.gap)}, with that fit's weights, if "
                "any)."
            ) + bool(len(crossed)) * (
                " The estimator inside was fitted on those rows. With each row scored by a copy "
                f"that had not seen it, the gap was {_figures(crossed)}, which is closer to what "
                "new rows get."
            )
        upper = " and ".join(
            f"{math.ceil(round(limit * 1e4, 6)) / 1e4:g}"
            for limit in np.atleast_1d(self.verdict.gap_upper_bound)
        )
        rows = "the rows of X_val" if self.on_x_val else "the training rows"
        return (
            f"Guaranteed with {percent(confidence)} confidence for the population that {rows} "
            f"were drawn from: {self.comparison}, {self._asked} (certified: {upper})."
        )

    def caveats(self) -> list[str]:
        """What the claim does not cover, and what it assumes."""
        sentences = [
            "That is no guarantee for new people, for other measures of fairness, or at another "
            "cut-off."
            if self._confidence is None
            else "That assumes independent rows, and a model not picked from several for passing. "
            "It is no guarantee if the population changes, for other measures of fairness, or at "
            "another cut-off."
        ]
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
    def _reference(self) -> str:
        return f"“{label_text(self.verdict.reference)}”"

    @property
    def _asked(self) -> str:
        return " and ".join(
            f"the {spoken(criterion.name)} gap is at most {bound:g}"
            for criterion, bound in self.bounds.items()
        )

    @property
    def _limits(self) -> Floats:
        """The bounds beside ``_cross_fitted``."""
        return np.resize(self.verdict.request.bound, len(self._cross_fitted))

    @property
    def _cross_fitted(self) -> Floats:
        """The gaps on out-of-fold scores; none if no estimator was cross-fitted."""
        gaps: Any = self.result.cross_fitted_gap
        if gaps is None:
            return np.zeros(0)
        return np.ravel(gaps if self.attribute is None else gaps.loc[self.attribute])

    @property
    def _reached(self) -> str:
        reached = f"{_figures(self.verdict.gap)} on its training rows"
        if len(self._cross_fitted):
            reached += (
                f", and {_figures(self._cross_fitted)} with each row scored by a copy of its "
                "estimator that had not seen it. The second is closer to what new rows get, and "
                "both must meet the bound"
            )
        return reached

    def _worse_off(self, criterion: Criterion) -> str:
        if not isinstance(criterion, RateCriterion):
            return "has more loss"
        if all(rate.counts_errors for rate in criterion.rates):
            return "has more errors"
        return f"receives “{self.result.pos_label}” less often"

    def _assumptions(self) -> list[str]:
        """What a claim takes on trust about the parts that this package did not make."""
        fair, rows = self.fair, "the rows of X_val" if self.on_x_val else "the training rows"
        parts = ["the Pipeline transforms rows as it did in training"] * bool(fair.steps)
        if self._confidence is not None:
            if fair.steps:
                parts.append(f"no step of the Pipeline was fitted or tuned on {rows}")
            if fair.info.net and not fair.info.net.architecture.built_in:
                parts.append(f"the module that was passed in had never seen {rows}")
            if self.result.incumbent == "frozen":
                parts.append(f"the frozen estimator never saw {rows}, in its fit or its tuning")
            elif self.on_x_val:
                parts.append("the rows of X_val played no part in choosing the model's settings")
        return [f"It assumes that {', and that '.join(parts)}."] * bool(parts)


def _figures(gaps: Any) -> str:
    return " and ".join(f"{gap:.4f}" for gap in np.atleast_1d(gaps))
