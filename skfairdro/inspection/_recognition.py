"""Whether an audit looks at the model and the groups that a fairness verdict was about.

Each function gives the reason why not, or None once it has recognised them.
"""

import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import chi2_contingency
from sklearn.base import TransformerMixin
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import TargetEncoder
from sklearn.utils import get_tags

from skfairdro._data.containers import as_table
from skfairdro._data.groups.encode import encode_groups
from skfairdro._data.names import sensitive_table
from skfairdro._models.stack import NestedModel
from skfairdro._models.verdict import FairnessResult, group_checksums
from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro.inspection._inputs import AuditInputs
from skfairdro.metrics._cells import Cells, RateCells
from skfairdro.metrics._criteria import Criterion, is_binomial
from skfairdro.metrics._gap_intervals import gap_interval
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
# The labels that pandas, polars and NumPy give to columns that have no name.
_DEFAULT_LABEL = re.compile(r"(?:column_|Unnamed: |f)?(\d+)")


def unrecognised_model(
    decider: NestedModel, fair: NestedModel, result: FairnessResult
) -> str | None:
    """Whether the decisions come from the net that was measured, on rows as it saw them."""
    if doubt := decider.doubt or fair.doubt:
        return doubt
    if decider.info.net is None or decider.info.net.fingerprint() != result.fingerprint:
        return "the network's weights were changed after its gap was measured."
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
        known = {_typed(label): i for i, label in enumerate(self.result.groups.index)}
        labels = self.audited.decisions.groups.index()
        return np.array([known.get(_typed(label), -1) for label in labels], dtype=np.intp)

    @property
    def named(self) -> bool:
        """Whether both have column names. A name is no proof: ``race == 1`` inherits one."""
        return all(map(own_names, self._names))

    @property
    def proved(self) -> bool:
        """Whether the model's own sensitive columns or training rows show the same groups."""
        return bool(self._agree_with_columns or self._agree_with_rows)

    def mismatch(self) -> str | None:
        """Why these are not the groups that were bounded."""
        shared = self._shared
        if self._renamed() or shared.sum() < 2 or not (self.named or shared.all()):
            return "and says nothing about the groups audited here"
        if self._agree_with_columns is False or self._agree_with_rows is False:
            return "and the groups audited here divide the same people in another way"
        if not self.proved and (self._other_mix() or self._other_rates() or self._above_bound()):
            return (
                "and the groups audited here share their labels but not their sizes or rates, so "
                "they cannot be recognised as the same attribute in the same population"
            )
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
        return list(self.audited.decisions.groups.names), list(self.result.groups.index.names)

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
        """How many rows of those groups the fit selected; None if it had weights or no rate."""
        if not self._is_binary:
            return None
        rates = self.result.groups["selection_rate"].to_numpy()[self.places[self._shared]]
        hits = np.nan_to_num(rates) * self._counts[1]
        return hits.round() if np.allclose(hits, hits.round(), rtol=0, atol=1e-6) else None

    def _renamed(self) -> bool:
        now, then = self._names
        if self.named:
            return now != then
        # Default labels name no attribute, but column 0 of a table is not its column 1.
        now, then = (
            [found[1] for name in names if (found := _DEFAULT_LABEL.fullmatch(name))]
            for names in (now, then)
        )
        return bool(now and then) and now != then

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
        decisions, among = self.audited.decisions, self._shared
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
        low, high = clopper_pearson([hits, self._fitted_hits], self._counts, _BY_CHANCE**0.5)
        return bool((low[0] - high[1]).max() - (high[0] - low[1]).min() > _FAR_ABOVE)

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
        with warnings.catch_warnings(action="ignore"):
            own = encode_groups(
                sensitive_table(self._rows, columns, fitted=True),
                missing_groups="ignore",
                subgroup_depth=1,
            )
        groups, known = self.audited.decisions.groups, set(map(_typed, self.result.groups.index))
        # The last label is that of a row in no group.
        now, then = ([*map(_typed, each.by_atom().index()), None] for each in (groups, own))
        pairs = np.unique([groups.atoms, own.atoms], axis=1).T.tolist()
        others = [(now[i], then[j]) for i, j in pairs if now[i] != then[j]]
        if any(given in known and read is not None for given, read in others):
            return False
        return None if others else True

    @cached_property
    def _agree_with_rows(self) -> bool | None:
        """Whether these are the training rows in the fit's groups; None if that is not known."""
        net, shared = self.audited.stack.decider.info.net, self._shared
        assert net is not None
        if (then := self.result.checksums) is None:
            return None
        now = group_checksums(self.audited.decisions.groups, net.encoder.transform(self._rows))
        if not np.isclose(now[0], then[0], rtol=0, atol=1e-6):
            return None
        if np.allclose(now[1:][shared], then[1:][self.places[shared]], rtol=0, atol=1e-6):
            return True
        # Rows may have been taken out of a group, but one of the same size must be the same rows.
        return False if shared.all() or (self._counts[0] == self._counts[1]).any() else None


def own_names(names: Any) -> list[str]:
    """The names that the user gave to sensitive columns."""
    return [
        name
        for name in names
        if not (name.startswith("sensitive_feature_") or _DEFAULT_LABEL.fullmatch(name))
    ]


def label_parts(label: Any) -> tuple[Any, ...]:
    """A group's value in each sensitive column, with None in a free one."""
    parts = label if isinstance(label, tuple) else (label,)
    return tuple(None if pd.isna(part) is True else part for part in parts)


def _typed(label: Any) -> tuple[Any, ...]:
    """A key under which True is not 1."""
    return tuple((isinstance(part, bool | np.bool_), part) for part in label_parts(label))
