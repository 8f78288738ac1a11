"""Whether an audit looks at the model and the groups that a fairness verdict was about.

Each function gives the reason why not, or None once it has recognised them.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import chi2_contingency
from sklearn.base import TransformerMixin
from sklearn.decomposition import PCA
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import TargetEncoder
from sklearn.utils import get_tags

from skfairdro._data.containers import as_table
from skfairdro._data.groups.encode import encode_groups
from skfairdro._models.stack import NestedModel
from skfairdro._models.verdict import FairnessResult, group_checksums
from skfairdro._utils.types import Indices
from skfairdro.inspection._inputs import AuditInputs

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
    if decider.info.net is None or decider.info.net.fingerprint() != result.fingerprint:
        return "the network's weights were changed after its gap was measured."
    if fair.samplers:
        return (
            f"{type(fair.samplers[0]).__name__} changed the training rows, so the bound was kept "
            "on other rows than the real ones."
        )
    for step in _all_steps(fair):
        if isinstance(step, TargetEncoder) or not _transforms_as_in_training(step):
            return (
                f"{type(step).__name__} "
                f"{'gave' if isinstance(step, TargetEncoder) else 'may have given'} the network "
                "other values in training than it gives now, which voids the bound."
            )
    return None


def _all_steps(nested: NestedModel) -> list[Any]:
    """Every transformer before the model, however deeply nested, except inside a frozen one."""
    parts = [*nested.steps, *make_pipeline(*nested.steps).get_params().values()]
    return [part for part in parts if hasattr(part, "transform") and not isinstance(part, type)]


def _transforms_as_in_training(step: object) -> bool:
    owner = next((kind for kind in type(step).__mro__ if "fit_transform" in vars(kind)), None)
    if owner in (None, TransformerMixin, PCA):
        return True
    library, package, *_ = [*owner.__module__.split("."), ""]
    return library == "sklearn" and package in _CONSISTENT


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

    @cached_property
    def places(self) -> Indices:
        known = {_typed(label): i for i, label in enumerate(self.result.groups.index)}
        labels = self.audited.decisions.groups.index()
        return np.array([known.get(_typed(label), -1) for label in labels], dtype=np.intp)

    @property
    def named(self) -> bool:
        """Whether both have column names, by which to tell that they are the same attribute."""
        return bool(
            own_names(self.audited.decisions.groups.names)
            and own_names(self.result.groups.index.names)
        )

    def mismatch(self, excess: Callable[[], float]) -> str | None:
        """Why these are not the groups that were bounded.

        ``excess`` gives how far the audited gaps are above their bounds, beyond all chance.
        """
        groups, trained, shared = (
            self.audited.decisions.groups,
            self.result.groups,
            self.places >= 0,
        )
        renamed = self.named and list(groups.names) != list(trained.index.names)
        if renamed or shared.sum() < 2 or not (self.named or shared.all()):
            return "and says nothing about the groups audited here"
        if self._differ_on_known_rows():
            return "and the groups audited here divide the same people in another way"
        counts = np.array(
            [
                groups.totals(np.ones(len(groups.atoms)))[shared],
                trained["count"].iloc[self.places[shared]],
            ]
        )
        shares = counts / counts.sum(axis=1, keepdims=True).clip(1)
        other_mix = (
            np.abs(shares[0] - shares[1]).sum() > 0.1
            and chi2_contingency(counts + 0.5).pvalue < _BY_CHANCE
        )
        # A name can be inherited, as by race == 1, so with one it takes both signs.
        if not self.named or not shared.all():
            doubtful = other_mix or excess() > _FAR_ABOVE
        else:
            doubtful = other_mix and excess() > 0
        if doubtful:
            return (
                "and the groups audited here share their labels but not their sizes or rates, so "
                "they cannot be recognised as the same attribute in the same population"
            )
        return None

    def _differ_on_known_rows(self) -> bool:
        """Compare with the model's own sensitive columns or training rows, if X has them."""
        audited, groups, shared = self.audited, self.audited.decisions.groups, self.places >= 0
        fair, net = audited.stack.fair, audited.stack.decider.info.net
        assert fair is not None and net is not None
        rows = as_table(fair.inputs(audited.X))
        if net.encoder.withheld and rows.shape[1] == len(net.encoder.names):
            with warnings.catch_warnings(action="ignore"):
                own = encode_groups(
                    audited.stack.sensitive_features(audited.X),
                    missing_groups="ignore",
                    subgroup_depth=1,
                )
            labels = [list(map(_typed, each.by_atom().index())) for each in (groups, own)]
            pairs = np.unique([groups.atoms, own.atoms], axis=1).T.tolist()
            known = set(map(_typed, self.result.groups.index))
            return any(
                min(i, j) >= 0 and labels[0][i] != labels[1][j] and labels[0][i] in known
                for i, j in pairs
            )
        if (then := self.result.checksums) is None:
            return False
        now = group_checksums(groups, net.encoder.transform(rows))
        same_rows = np.isclose(now[0], then[0], rtol=0, atol=1e-6)
        counts = groups.totals(np.ones(len(groups.atoms)))[shared]
        # Rows may have been taken out of a group, but one of the same size must be the same rows.
        whole = (
            shared.all() or (counts == self.result.groups["count"].iloc[self.places[shared]]).any()
        )
        return bool(
            same_rows
            and whole
            and not np.allclose(now[1:][shared], then[1:][self.places[shared]], rtol=0, atol=1e-6)
        )


def own_names(names: Any) -> list[str]:
    """The names that the user gave to sensitive columns."""
    return [name for name in names if not name.startswith("sensitive_feature_")]


def label_parts(label: Any) -> tuple[Any, ...]:
    """A group's value in each sensitive column, with None in a free one."""
    parts = label if isinstance(label, tuple) else (label,)
    return tuple(None if pd.isna(part) is True else part for part in parts)


def _typed(label: Any) -> tuple[Any, ...]:
    """A key under which True is not 1."""
    return tuple((isinstance(part, bool | np.bool_), part) for part in label_parts(label))
