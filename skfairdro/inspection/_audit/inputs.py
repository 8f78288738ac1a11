"""What an audit looks at: the rows, their groups and the decisions made about them."""

import inspect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from skfairdro._data.containers import take_rows
from skfairdro._data.groups.arguments import GroupData
from skfairdro._data.labels import class_indices, read_numbers
from skfairdro._data.screening import unscreened
from skfairdro._models.probe import check_class_scores, row_dependence, telling_rows
from skfairdro._models.stack import ModelStack, gives_only_votes, is_smoothed
from skfairdro._utils.limits import FEWEST_PEOPLE
from skfairdro._utils.types import Classifier, Floats, Indices, Mask, Model
from skfairdro.inspection._audit.checks import ALL_ROWS
from skfairdro.inspection._audit.layout import MOST_GROUPS_SHOWN
from skfairdro.inspection._audit.phrases import DECISIONS, PREDICTIONS, Outputs
from skfairdro.metrics._comparison import Comparison
from skfairdro.metrics._criteria import (
    CRITERIA,
    REGRESSION_CRITERIA,
    Criterion,
    LevelCriterion,
    counts_errors,
    resolve_criteria,
)
from skfairdro.metrics._decisions import Decisions
from skfairdro.metrics._favourable import are_flags, needs_favourable
from skfairdro.metrics._gaps import stack_tables
from skfairdro.metrics._intervals.single import (
    Estimate,
    auc_interval,
    effective_size,
    mean_and_margin,
    rate_interval,
)

_FIRST_LOOK = 256  # rows, for their dependence on others
_ALL = slice(None)


@dataclass(frozen=True, kw_only=True)
class AuditInputs:
    """The arguments of an audit, checked, with the model's answers.

    For logged decisions, the one entry of ``stack`` has no model. ``scores`` rank the rows for
    each class: probabilities, or else the decision function. ``favourable`` says whether the user
    named the positive class as the outcome that people want. The groups of ``decisions`` have no
    reference. They pool all the ``comparisons``, and in each of ``parts`` they are those of its
    one. Their ``min_group_size`` is at least ``FEWEST_PEOPLE``, so that no gap gives a few away.
    They have ``people`` only if somebody has several rows. An audit without groups has one
    comparison of none, and no ``parts``.
    """

    model: Classifier | None
    stack: ModelStack
    X: Any
    y: Any
    data: GroupData
    comparisons: tuple[Comparison, ...]
    decisions: Decisions
    scores: Floats | None
    favourable: bool
    label_names: dict[Any, str] | None
    outcome_names: dict[Any, str] | None
    alpha: float

    @property
    def n_rows(self) -> int:
        return len(self.decisions.weight)

    def people(self, rows: Any = _ALL) -> Indices | None:
        """The person of each of some ``rows``; None if every row is another person's."""
        return None if self.decisions.people is None else self.decisions.people[rows]

    def n_people(self, rows: Any = _ALL) -> int:
        people = self.people(rows)
        return len(self.decisions.weight[rows] if people is None else pd.unique(people))

    @cached_property
    def rows_a_person(self) -> float:
        """How many rows say no more than one, if each person's rows all agree."""
        return self.n_rows / effective_size(np.ones(self.n_rows), self.people())

    @property
    def too_few(self) -> bool:
        """Whether even a figure over all the rows would give a few people away."""
        return self.n_people() < FEWEST_PEOPLE

    @cached_property
    def weighted(self) -> bool:
        """Whether the rows have unequal weights. None is zero."""
        return bool((self.decisions.weight != 1).any())

    @property
    def estimated(self) -> bool:
        """Whether the groups are known only as probabilities."""
        return self.comparisons[0].estimated

    @property
    def predicted(self) -> Any:
        """Class indices, or a regressor's numbers."""
        return self.decisions.predicted

    @property
    def regression(self) -> bool:
        return self.decisions.regression

    @property
    def outputs(self) -> Outputs:
        return PREDICTIONS if self.regression else DECISIONS

    @property
    def has_loss(self) -> bool:
        """Whether the loss is defined. A baseline may predict less than a deviance allows."""
        return not (self.decisions.link.power and (self.predicted <= 0).any())

    @property
    def votes(self) -> bool:
        """Whether the decisions are votes under noise."""
        return is_smoothed(self.stack.outer.model)

    @property
    def probabilities(self) -> Floats | None:
        """The scores, if they are meant as chances or are a regressor's predictions."""
        return None if gives_only_votes(self.stack.outer.info) else self.decisions.proba

    @property
    def score(self) -> Floats | None:
        """One number a row: the positive class's score, or a regressor's prediction."""
        if self.regression:
            return self.predicted
        if self.scores is None or self.decisions.positive is None or self.votes:
            return None
        return self.scores[:, self.decisions.positive]

    def ask_score(self, X: Any) -> Floats:
        """The model's ``score`` for other rows."""
        methods = ["predict"] if self.regression else ["predict_proba", "decision_function"]
        method = next(name for name in methods if hasattr(self.model, name))
        scores = np.asarray(getattr(self.model, method)(X), dtype=np.float64)
        last = scores.reshape(len(scores), -1)[:, -1]
        return last if self.direction > 0 else (method == "predict_proba") - last

    @property
    def direction(self) -> int:
        """1 if the model's own score rises with the favourable class or is a prediction; or -1."""
        if self.decisions.positive is None:
            return 1
        last = np.asarray(getattr(self.model, "classes_", self.decisions.classes))[-1]
        return 1 if last == self.decisions.pos_label else -1

    @property
    def fitted_criteria(self) -> list[Criterion]:
        constraint = self.stack.request.constraint
        return [] if constraint is None else resolve_criteria(constraint)

    def mean(self, values: Any, rows: Any = _ALL) -> float:
        """The weighted mean of a number or a flag for each row, over some ``rows``."""
        return float(np.average(values[rows], weights=self.decisions.weight[rows]))

    def mean_interval(self, values: Floats, rows: Any = _ALL, least: float = -np.inf) -> Estimate:
        """The same with Student's interval, for values that are never under ``least``."""
        weight = self.decisions.weight[rows]
        mean, margin = mean_and_margin(values[rows], weight, self.alpha, self.people(rows))
        return mean, max(mean - margin, least), mean + margin

    def rate_interval(self, hits: Mask, rows: Any = _ALL) -> Estimate:
        """The same for a flag, with a binomial interval."""
        return rate_interval(hits[rows], self.decisions.weight[rows], self.alpha, self.people(rows))

    def auc_interval(self, label: int, rows: Any = _ALL) -> Estimate:
        """How well the scores of a class rank its rows above the rest."""
        assert self.scores is not None
        own, weight = self.decisions.y[rows] == label, self.decisions.weight[rows]
        return auc_interval(self.scores[rows, label], own, self.alpha, weight, self.people(rows))

    def overall(self) -> dict[str, float]:
        """The error and the mean answer over all rows, as far as there are any."""
        y, positive, predicted = self.decisions.y, self.decisions.positive, self.predicted
        if self.regression:
            errors = {} if y is None else {"rmse": self.mean((predicted - y) ** 2) ** 0.5}
            return errors | {"mean_prediction": self.mean(predicted)}
        wanted = {"accuracy": y, "selection_rate": positive}
        return {name: self.mean(predicted == v) for name, v in wanted.items() if v is not None}

    def indices(self, labels: Any, name: str) -> Any:
        """Labels as indices into the classes; a regressor's predictions as numbers."""
        if self.regression:
            return read_numbers(labels, name)
        return class_indices(labels, self.decisions.classes, name)

    def decide(self, X: Any, rows: Indices) -> Any:
        """What the model predicts for ``X``, which stands for some of the audited ``rows``."""
        assert self.model is not None
        with unscreened():
            labels = predict(self.model, X, take_rows(self.data.sensitive_features, rows))
            return self.indices(labels, "predict")

    def dependence(self) -> str | None:
        """How the model's answer for a row depends on more than that row, if it is seen to."""
        if (model := self.model) is None:
            return None

        def answer(rows: Indices) -> Any:
            decided = self.decide(take_rows(self.X, rows), rows)
            if self.decisions.proba is None or self.regression:
                return decided
            return np.column_stack([decided, model.predict_proba(take_rows(self.X, rows))])

        return row_dependence(answer, self.n_rows, _FIRST_LOOK, telling_rows(self.X))

    @cached_property
    def parts(self) -> tuple[Self, ...]:
        """The same rows for each comparison alone."""
        return tuple(
            replace(self, decisions=self.decisions.within(each.two_sided()), comparisons=(each,))
            for each in self.comparisons
            if self.data.has_groups
        )

    def take(self, rows: Indices) -> Self:
        """The groups and answers of some rows, which is all that a gap needs of them."""
        answers = {n: take_rows(getattr(self.decisions, n), rows) for n in ("predicted", "proba")}
        return replace(
            self,
            comparisons=tuple(each.take(rows) for each in self.comparisons),
            decisions=replace(self.decisions.take(rows), **answers),
            scores=take_rows(self.scores, rows),
        )

    def stacked(self, tables: Sequence[pd.DataFrame], of_groups: bool = False) -> pd.DataFrame:
        """The one part's table, or those of several under the level ``attribute``."""
        if len(tables) == 1:
            return tables[0]
        named = {str(each.name): t for each, t in zip(self.comparisons, tables, strict=True)}
        return stack_tables(named) if of_groups else pd.concat(named, names=["attribute"])

    @cached_property
    def largest_groups(self) -> dict[tuple[str, str], Indices]:
        """The rows of each attribute's largest groups, by attribute and title; or else all."""
        if not self.parts:
            return {("", ALL_ROWS): np.arange(self.n_rows)}
        found = {}
        for part in self.parts:
            groups, largest = part.decisions.groups, np.argsort(-part.sizes, kind="stable")
            for g in np.sort(largest[~part.withheld[largest]][:MOST_GROUPS_SHOWN]):
                found[part.attribute, groups.titles[g]] = groups.rows_of(g).astype(np.intp)
        return found

    # What follows is for one of the parts.

    @property
    def comparison(self) -> Comparison:
        (comparison,) = self.comparisons
        return comparison

    @property
    def attribute(self) -> str:
        """What the comparison is called in a table."""
        return ", ".join(self.comparison.attributes) or "sensitive_proba"

    @property
    def fitted_attribute(self) -> str | None:
        """The one that these groups seem to be, among those that the model bounds one at a time."""
        result = self.stack.fair and self.stack.fair.info.result
        parts = (result and result.parts) or {}
        return next((name for name in parts if parts[name] is self.comparison.verdict), None)

    @cached_property
    def sizes(self) -> Indices:
        """The rows of each group; for estimated groups, the expected rows."""
        return np.rint(self.decisions.groups.totals(np.ones(self.n_rows))).astype(np.intp)

    @cached_property
    def headcounts(self) -> Indices:
        """The people of each group; for estimated groups, the expected rows."""
        if (people := self.people()) is None or self.estimated:
            return self.sizes
        return self.decisions.groups.headcounts(people, np.ones(self.n_rows, dtype=bool))

    @property
    def withheld(self) -> Mask:
        """The groups that get a size and no other figure."""
        return self.headcounts < FEWEST_PEOPLE

    @cached_property
    def members(self) -> list[Any]:
        """The positions of each group's rows."""
        return list(map(self.decisions.groups.rows_of, range(self.decisions.groups.n_groups)))

    @cached_property
    def n_ungrouped(self) -> int:
        return int((self.decisions.groups.atoms < 0).sum())

    @cached_property
    def ratio_bases(self) -> Indices | None:
        """The ``bases`` of the impact ratios, which need a favourable outcome."""
        return self.bases if self.favourable else None

    @cached_property
    def bases(self) -> Indices:
        """For each group, the one of its stratum that it is measured against.

        That is the reference, or else the most favoured that counts, or else the largest.
        """
        groups, cells = self.comparison.groups, self.decisions.cells(self.outputs.usual)
        levels = cells.values(self.predicted)[0, 0] if self.favourable else self.sizes
        keys = -np.array(
            [np.where(self.withheld, -1, levels), cells.large[0, 0], groups.is_reference]
        )
        bases = np.zeros(groups.n_groups, dtype=np.intp)
        for stratum in groups.strata:
            bases[stratum] = stratum[np.lexsort(keys[:, stratum])[0]]
        return bases

    def compared(self, one_sided: bool) -> Decisions:
        """The decisions, in groups that have their reference if ``one_sided``."""
        return self.decisions.within(self.comparison) if one_sided else self.decisions

    def is_one_sided(self, criterion: Criterion) -> bool:
        """Whether there is a reference, and it is known what it means to be worse off than it."""
        known = self.favourable or counts_errors(criterion)
        return self.comparison.reference is not None and all(criterion.directions) and known

    def can_estimate(self, criterion: Criterion) -> bool:
        """Whether probabilities give both estimates of the criterion's statistics."""
        try:
            self.decisions.cells(criterion)
        except ValueError:
            return False
        return True

    def measurable(self, more: Iterable[Criterion] = ()) -> list[Criterion]:
        """Those of the usual criteria and of ``more`` that the rows allow. A name counts once."""
        kinds = (REGRESSION_CRITERIA if self.regression else {}) | CRITERIA
        own = self.fitted_criteria if self.regression else []  # they may know their direction
        criteria = {each.name: each for each in [*(k() for k in kinds.values()), *own, *more]}
        return [each for each in criteria.values() if not self.why_not_measured(each)]

    def why_not_measured(self, criterion: Criterion, one_sided: bool = False) -> str | None:
        """What the audit lacks for a criterion, if anything."""
        decisions = self.decisions
        if self.regression and criterion.on_decisions:
            return "it compares a classifier's decisions, and these are a regressor's predictions"
        if not self.regression and isinstance(criterion, LevelCriterion):
            return "it compares a regressor's predictions, and these are classes"
        if self.y is None and criterion.needs_labels:
            return "it needs the true outcomes, y"
        if decisions.proba is None and not criterion.on_decisions:
            return "it needs probabilities"
        if not self.regression and decisions.positive is None and not criterion.multiclass:
            return "it needs two classes"
        if decisions.positive is not None and not self.favourable:
            unknown = criterion.needs_pos_label and not are_flags(decisions.classes)
            if unknown or needs_favourable(criterion):
                return "it needs the favourable outcome, pos_label"
        if self.estimated and not self.can_estimate(criterion):
            return "it cannot be estimated from sensitive_proba"
        if one_sided and self.comparison.reference is None:
            return "it needs the model's reference_group"
        if one_sided and not self.is_one_sided(criterion):
            return "it needs the favourable outcome, pos_label"
        return None


def predict(model: Model, X: Any, sensitive_features: Any) -> Any:
    """Post-processing methods need the groups in order to predict."""
    if "sensitive_features" in inspect.signature(model.predict).parameters:
        return model.predict(X, sensitive_features=sensitive_features)  # type: ignore[call-arg]
    return model.predict(X)


def ask_scores(model: Model, method: str, X: Any) -> Floats:
    """What a model's ``predict_proba`` or ``decision_function`` gives, if that is what it seems."""
    with unscreened():
        values = np.asarray(getattr(model, method)(X), dtype=np.float64)
    check_class_scores(model, method, values.reshape(len(values), -1))
    return values


def by_class(values: Any, n_classes: int) -> Floats | None:
    """A decision function with a column for each class; None if it compares pairs of classes."""
    values = np.asarray(values, dtype=np.float64)
    values = np.column_stack([-values, values]) if values.ndim == 1 else values
    return values if values.shape[1] == n_classes else None
