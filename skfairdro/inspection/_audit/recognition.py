"""Whether an audit looks at the model and the groups that a fairness verdict was about.

Each function gives the reason why not, or None once it has recognised them.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtri
from scipy.stats import chi2_contingency
from sklearn.base import TransformerMixin
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import TargetEncoder
from sklearn.utils import get_tags

from skfairdro._data.containers import as_table
from skfairdro._data.groups.columns import read_columns
from skfairdro._data.groups.encode import groups_of
from skfairdro._data.groups.membership import DEFAULT_LABEL, own_names
from skfairdro._data.names import sensitive_table
from skfairdro._models.stack import NestedModel
from skfairdro._models.verdict import FairnessResult, group_checksums
from skfairdro._utils.text import quietly
from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro.inspection._audit.comparisons import (
    attribute_names,
    control_names,
    reference_of,
    typed,
)
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.metrics._cells import Cells, RateCells
from skfairdro.metrics._criteria import Criterion, is_binomial
from skfairdro.metrics._gap_intervals import gap_interval
from skfairdro.metrics._gaps import group_means
from skfairdro.metrics._intervals import clopper_pearson

# Their fit_transform gives what transform gives afterwards, unless a step inside does not.
_CONSISTENT = (
    "compose",
    "feature_extraction",
    "feature_selection",
    "frozen",
    "impute",
    "pipeline",
    "preprocessing",
)
_BY_CHANCE = 1e-6
_FAR_ABOVE = 0.05


def unrecognised_model(
    decider: NestedModel, fair: NestedModel, result: FairnessResult
) -> str | None:
    """Whether the decisions come from the net that was measured, on rows as it saw them."""
    if doubt := decider.doubt or fair.doubt:
        return doubt
    if (net := decider.info.net) is None or net.fingerprint() != result.fingerprint:
        return "the network's weights, or its estimator, were changed after its gap was measured."
    if fair.samplers:
        return (
            f"{type(fair.samplers[0]).__name__} changed the training rows, so the bound was kept "
            "on other rows than the real ones."
        )
    for step in _all_steps(fair.steps):
        if isinstance(step, TargetEncoder) or not _transforms_as_in_training(step):
            return (
                f"{type(step).__name__} "
                f"{'gave' if isinstance(step, TargetEncoder) else 'may have given'} the network "
                "other values in training than it gives now, which voids the bound."
            )
    return None


def _all_steps(steps: Iterable[Any]) -> Iterator[Any]:
    """Every transformer, as fitted and however deeply nested, except inside a frozen one."""
    for step in steps:
        if isinstance(step, FrozenEstimator | type) or not hasattr(step, "transform"):
            continue
        yield step
        if isinstance(step, ColumnTransformer):
            parts = [part for _, part, _ in getattr(step, "transformers_", step.transformers)]
        elif isinstance(step, Pipeline | FeatureUnion):
            named = step.steps if isinstance(step, Pipeline) else step.transformer_list
            parts = [part for _, part in named]
        else:
            parts = list(step.get_params().values()) if hasattr(step, "get_params") else []
        yield from _all_steps(parts)


def _transforms_as_in_training(step: object) -> bool:
    owner = next((kind for kind in type(step).__mro__ if "fit_transform" in vars(kind)), None)
    if owner in (None, TransformerMixin):
        return True
    if owner is PCA:
        return _is_exact(step)
    library, package, *_ = [*owner.__module__.split("."), ""]
    return library == "sklearn" and package in _CONSISTENT


def _is_exact(pca: Any) -> bool:
    """Whether a PCA's factors, which ``fit_transform`` returns, are the projections of its rows.

    They are not if the solver approximates, or if whitening divides rounding errors by nothing.
    """
    solver = getattr(pca, "_fit_svd_solver", pca.svd_solver)
    variances = getattr(pca, "explained_variance_", np.zeros(1))
    floor = np.finfo(variances.dtype).eps * variances.max(initial=1)
    exact = solver in ("full", "covariance_eigh") or (solver == "arpack" and not pca.tol)
    return exact and not (pca.whiten and (variances <= floor).any())


def learns(step: object) -> bool:
    """Whether a step may remember rows. Even without labels, an encoder can."""
    if isinstance(step, FrozenEstimator):
        return False
    return not hasattr(step, "__sklearn_tags__") or get_tags(step).requires_fit


@dataclass(frozen=True)
class GroupMatch:
    """The audited groups beside those of a verdict. ``places`` is -1 for one that it lacks."""

    audited: AuditInputs
    result: FairnessResult
    bounds: dict[Criterion, float]

    @cached_property
    def places(self) -> Indices:
        known = {typed(label): i for i, label in enumerate(self.result.groups.index)}
        labels = self.audited.decisions.groups.index()
        return np.array([known.get(typed(label), -1) for label in labels], dtype=np.intp)

    @property
    def named(self) -> bool:
        """Whether both have column names. A name is no proof: ``race == 1`` inherits one."""
        return all(map(own_names, self._names))

    @property
    def same_labels(self) -> bool:
        """Whether the names and labels are the verdict's, which alone does not recognise them."""
        shared = self._shared
        most = max(shared[stratum].sum() for stratum in self.audited.decisions.groups.strata)
        return not self._renamed() and most >= 2 and bool(self.named or shared.all())

    @property
    def proved(self) -> bool:
        """Whether the model's own sensitive columns or training rows show the same groups."""
        return bool(self._agree_with_columns or self._agree_with_rows)

    @property
    def same_rows(self) -> bool:
        """Whether these are the verdict's own rows, in its groups and strata."""
        return bool(self._agree_with_rows)

    def other_strata(self) -> str | None:
        """Why these are not the strata within which the groups were bounded."""
        groups, then = self.audited.decisions.groups, self.result.controls
        if not (now := control_names(groups)):
            return "and this audit was given no control_features" if then else None
        if not then:
            return "and not within strata"
        strata = [
            {typed(label)[: len(then)] for label in index}
            for index in (groups.index(), self.result.groups.index)
        ]
        if len(now) != len(then) or _other_names(now, then) or not strata[0] <= strata[1]:
            return "and this audit has other strata"
        return None

    def other_reference(self) -> str | None:
        """Why a one-sided bound is not on this comparison. A two-sided one is on any reference."""
        now, then = reference_of(self.audited.comparison.groups), self.result.reference
        if then is None or (now is not None and typed(now) == typed(then) and not self._renamed()):
            return None
        return "and this audit has another comparison"

    def mismatch(self, shifted: bool = False) -> str | None:
        """Why these are not the groups that were bounded.

        A verdict on a population that may be ``shifted`` from the training rows' must fit the
        audited rows too, whatever proves their attribute.
        """
        if not self.same_labels:
            return "and says nothing about the groups audited here"
        if reason := self.contradiction():
            return reason
        certain = self.same_rows if shifted or self.result.controls else self.proved
        checks = self._other_mix, self._other_rates, self._other_means, self._above_bound
        if not certain and any(check() for check in checks):
            return (
                "and the groups audited here share their labels but not their sizes or rates, so "
                "they cannot be recognised as the same attribute in the same population"
            )
        return None

    def contradiction(self) -> str | None:
        """How the model's own sensitive columns or the verdict's rows show other groups."""
        if self._agree_with_columns is False or self._agree_with_rows is False:
            return "and the groups audited here divide the same people in another way"
        return None

    def other_weights(self) -> str | None:
        """Why a weighted audit describes another population than the verdict does."""
        if not self.audited.weighted:
            return None
        if self.result.request.confidence is not None or self._fitted_hits is not None:
            return "the model's bound counts every row once, and this audit weights them"
        if self._same_sizes and self._breaks_a_bound():
            return (
                "the audited groups are exactly as large as in training and their weighted gap is "
                "above the bound, so these may not be the weights that it was kept under"
            )
        return None

    def broken_on_training_rows(self) -> bool:
        """Whether these may be the training rows, reaching the net changed, and break a bound."""
        fair = self.audited.stack.fair
        claimed = self.result.feasible and self.result.request.confidence is None
        if not (claimed and self._same_sizes and fair and fair.steps):
            return False
        if self._agree_with_rows is not None:
            return False
        if self.result.checksums is None and self._fitted_hits is None and self._is_binary:
            return False  # the bound was on weighted rates, and nothing shows that rows changed
        return self._breaks_a_bound()

    def _breaks_a_bound(self) -> bool:
        predicted, proba = self.audited.predicted, self.audited.decisions.proba
        return any(
            cells.gap(predicted, proba) > bound + 1e-9
            for cells, bound in self._constraints()
            if cells.criterion.on_decisions or proba is not None
        )

    @property
    def _names(self) -> tuple[list[str], list[str]]:
        then = self.result.groups.index.names[len(self.result.controls) :]
        return attribute_names(self.audited.decisions.groups), list(then)

    @property
    def _shared(self) -> Mask:
        return self.places >= 0

    @property
    def _complete(self) -> bool:
        return bool(self._shared.all()) and len(self.places) == len(self.result.groups)

    @property
    def _same_sizes(self) -> bool:
        return self._complete and not self._renamed() and np.array_equal(*self._counts)

    @property
    def _is_binary(self) -> bool:
        return "selection_rate" in self.result.groups

    @cached_property
    def _counts(self) -> Floats:
        """The sizes of the groups that both have: here, and then at the fit."""
        groups = self.audited.decisions.groups
        now = groups.totals(np.ones(len(groups.atoms)))[self._shared]
        return np.array([now, self.result.groups["count"].iloc[self.places[self._shared]]])

    @cached_property
    def _fitted_hits(self) -> Floats | None:
        """How many rows of those groups the fit selected; NaN if that is withheld.

        It is None if the fit had weights or no such rate.
        """
        if not self._is_binary:
            return None
        rates = self.result.groups["selection_rate"].to_numpy()[self.places[self._shared]]
        hits = rates * self._counts[1]
        return None if (np.abs(hits - hits.round()) > 1e-6).any() else hits.round()

    def _renamed(self) -> bool:
        return _other_names(*self._names)

    def _other_mix(self) -> bool:
        """Whether the groups' shares clearly differ from the fit's: by 5 points, or twofold."""
        counts, groups = self._counts, self.audited.decisions.groups
        shares = counts / counts.sum(axis=1, keepdims=True).clip(1)
        doubled = np.abs(shares[0] - shares[1]) > shares.min(axis=0)
        overlap = groups.membership[self._shared].sum(axis=0).max()  # the most groups of one row
        tables = [counts] * bool(np.abs(shares[0] - shares[1]).sum() > 0.1)
        tables += [np.column_stack([one, counts.sum(axis=1) - one]) for one in counts.T[doubled]]
        level = _BY_CHANCE / counts.shape[1]
        return any(chi2_contingency(table / overlap + 0.5).pvalue < level for table in tables)

    def _constraints(self) -> list[tuple[Cells, float]]:
        """The cells of the groups that both have, for each bound that the labels let us measure."""
        audited, among = self.audited, self._shared
        one_sided = self.result.reference is not None
        decisions = audited.against_reference if one_sided else audited.decisions
        groups = decisions.groups
        groups = replace(groups, codes=groups.codes[among], membership=groups.membership[among])
        size = self.result.request.min_group_size  # a smaller cell was never bounded
        return [
            (replace(decisions, groups=groups, min_group_size=size).cells(criterion), bound)
            for criterion, bound in self.bounds.items()
            if self.audited.y is not None or not criterion.needs_labels
        ]

    def _above_bound(self) -> bool:
        """Whether a gap is above its bound beyond all chance; one on training rows has room."""
        room = _FAR_ABOVE if self.result.request.confidence is None else 0
        return any(
            gap_interval(cells, self.audited.predicted, _BY_CHANCE)[0] > bound + room
            for cells, bound in self._constraints()
            if isinstance(cells, RateCells) and is_binomial(cells.criterion)
        )

    def _other_rates(self) -> bool:
        """Whether the selection rates have clearly moved from the fit's, and not all together.

        This needs no labels, and no interval for the bounded gap.
        """
        if self._fitted_hits is None:
            return False
        decisions = self.audited.decisions
        chosen = np.array([label == self.result.pos_label for label in decisions.classes])
        hits = decisions.groups.totals(chosen[decisions.predicted])[self._shared]
        known = ~np.isnan(self._fitted_hits)
        both = np.array([hits, self._fitted_hits])[:, known]
        low, high = clopper_pearson(both, self._counts[:, known], _BY_CHANCE**0.5)
        apart = (low[0] - high[1]).max(initial=-1) - (high[0] - low[1]).min(initial=1)
        return bool(apart > _FAR_ABOVE)

    def _other_means(self) -> bool:
        """The same for a regressor's mean predictions, in units of their standard deviation."""
        if not self.audited.regression or "mean_prediction" not in self.result.groups:
            return False
        decisions, shared = self.audited.decisions, self._shared
        now = group_means(decisions, decisions.predicted)["mean_prediction"][shared]
        moved = now - self.result.groups["mean_prediction"].to_numpy()[self.places[shared]]
        spread, known = decisions.predicted.std(), ~np.isnan(moved)
        errors = spread * np.sqrt((1 / self._counts.clip(1)).sum(axis=0))
        margin = -ndtri(_BY_CHANCE**0.5 / 2) * errors
        low = (moved - margin).max(where=known, initial=-np.inf)
        return bool(low - (moved + margin).min(where=known, initial=np.inf) > _FAR_ABOVE * spread)

    @cached_property
    def _rows(self) -> Any:
        """The audited rows as they reach the fair model."""
        assert self.audited.stack.fair is not None
        return as_table(self.audited.stack.fair.inputs(self.audited.X))

    @cached_property
    def _agree_with_columns(self) -> bool | None:
        """Whether the model's own sensitive columns give these groups; None if they do not say."""
        net, columns = self.audited.stack.decider.info.net, self.result.request.sensitive_columns
        assert net is not None
        if columns is None or self._rows.shape[1] != len(net.encoder.names):
            return None
        with quietly():
            read = read_columns(sensitive_table(self._rows, columns, fitted=True))
        if (attribute := self.audited.comparison.attribute) is not None:
            read = [column for column in read if column.name == attribute]
        if not read:
            return None
        own, groups = groups_of(read, "ignore", 1), self.audited.decisions.groups
        known = {typed(label)[groups.n_controls :] for label in self.result.groups.index}
        # The last label is that of a row in no group.
        now, then = (
            [*(typed(label)[each.n_controls :] for label in each.by_atom().index()), None]
            for each in (groups, own)
        )
        pairs = np.unique([groups.atoms, own.atoms], axis=1).T.tolist()
        others = [(now[i], then[j]) for i, j in pairs if now[i] != then[j]]
        if any(given in known and found is not None for given, found in others):
            return False
        return None if others else True

    @cached_property
    def _agree_with_rows(self) -> bool | None:
        """Whether these are the training rows in the fit's groups; None if that is not known."""
        net, shared = self.audited.stack.decider.info.net, self._shared
        assert net is not None
        if (then := self.result.checksums) is None:
            return None
        now = group_checksums(self.audited.decisions.groups, net.encode(self._rows))
        if not np.isclose(now[0], then[0], rtol=0, atol=1e-6):
            return None
        differences = np.abs(now[1:][shared] - then[1:][self.places[shared]])
        if not (differences > 1e-6).any():  # a sum that was withheld is NaN, and proves nothing
            return None if np.isnan(differences).any() else True
        # Rows may have been taken out of a group, but one of the same size must be the same rows.
        return False if shared.all() or (self._counts[0] == self._counts[1]).any() else None


def _other_names(now: Sequence[str], then: Sequence[str]) -> bool:
    """Whether the names of two sets of columns show that they are not the same."""
    if own_names(now) and own_names(then):
        return list(now) != list(then)
    # Default labels name no attribute, but column 0 of a table is not its column 1.
    now, then = (
        [found[1] for name in names if (found := DEFAULT_LABEL.fullmatch(name))]
        for names in (now, then)
    )
    return bool(now and then) and now != then
