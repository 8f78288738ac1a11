"""Whether an audit looks at the groups that a fairness verdict was about.

Names and labels do not prove that two attributes are the same. Only the model's own
``sensitive_columns``, or an audit of the training rows, does. Otherwise it is assumed, unless one
of these holds beyond chance: the groups' shares differ from the fit's by 5 points or twofold; their
selection rates have moved apart by 5 points, or their mean predictions by 0.05 standard deviations;
or their gap is above the bound, which on the training rows is allowed 0.05 more.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtri
from scipy.stats import chi2_contingency

from skfairdro._data.containers import as_table, sensitive_table
from skfairdro._data.groups.columns import read_columns
from skfairdro._data.groups.encode import groups_of
from skfairdro._data.groups.membership import own_names
from skfairdro._models.verdict import FairnessResult, group_checksums
from skfairdro._utils.text import quietly
from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro.fairness._task import pair_bounds
from skfairdro.inspection._audit.claim.claim import Reason
from skfairdro.inspection._audit.inputs import AuditInputs
from skfairdro.metrics._cells import Cells, RateCells
from skfairdro.metrics._comparison import Comparison, typed
from skfairdro.metrics._criteria import Criterion, is_binomial
from skfairdro.metrics._gaps import group_means
from skfairdro.metrics._intervals.gaps import gap_interval
from skfairdro.metrics._intervals.single import clopper_pearson

_BY_CHANCE = 1e-6
_FAR_ABOVE = 0.05


@dataclass(frozen=True)
class GroupMatch:
    """The audited groups beside those of a verdict without parts.

    The tests of chance suppose that the fit had as many rows a person as the audit has.
    """

    audited: AuditInputs
    result: FairnessResult

    @cached_property
    def fitted(self) -> Comparison:
        return Comparison.of_verdict(self.result)

    @cached_property
    def bounds(self) -> list[tuple[Criterion, float]]:
        return pair_bounds(self.result.request.constraint, self.result.request.bound)

    @cached_property
    def places(self) -> Indices:
        """Each audited group's row in the verdict's table; -1 if it has none."""
        return self.audited.comparison.places_in(self.fitted)

    @property
    def named(self) -> bool:
        """Whether both have column names. A name is no proof: ``race == 1`` inherits one."""
        return all(own_names(each.attributes) for each in (self.audited.comparison, self.fitted))

    @property
    def same_labels(self) -> bool:
        """Whether the names and labels are the verdict's, which alone does not recognise them."""
        shared = self._shared
        most = max(shared[stratum].sum() for stratum in self.audited.decisions.groups.strata)
        renamed = self.audited.comparison.other_attributes(self.fitted)
        return not renamed and most >= 2 and bool(self.named or shared.all())

    @property
    def proved(self) -> bool:
        """Whether the model's own sensitive columns or training rows show the same groups."""
        return bool(self._agree_with_columns or self._agree_with_rows)

    @property
    def same_rows(self) -> bool:
        """Whether these are the verdict's own rows, in its groups and strata."""
        return bool(self._agree_with_rows)

    @property
    def contradicted(self) -> bool:
        """Whether the model's own sensitive columns or the verdict's rows show other groups."""
        return self._agree_with_columns is False or self._agree_with_rows is False

    def other_comparison(self) -> Reason | None:
        """Why the strata, the reference or the subgroups are not those of the bound."""
        now, then = self.audited.comparison, self.fitted
        if not now.other_strata(then):
            # With one attribute a depth means nothing, and without one the labels tell.
            other_depth = len(now.attributes) > 1 and now.request.subgroup_depth is not None
            other_depth &= now.request.subgroup_depth != then.request.subgroup_depth
            return Reason.OTHER_COMPARISON if other_depth or now.other_reference(then) else None
        if now.controls and then.controls:
            return Reason.OTHER_STRATA
        return Reason.NO_STRATA if then.controls else Reason.NEW_STRATA

    def mismatch(self, shifted: bool) -> Reason | None:
        """Why these are not the people, in the groups and with the weights, that were bounded.

        A verdict on a population that may be ``shifted`` from the training rows' must fit the
        audited rows too, whatever proves their attribute.
        """
        if reason := self.other_comparison():
            return reason
        if self.audited.weighted:
            if self.result.request.confidence is not None or self._fitted_hits is not None:
                return Reason.UNWEIGHTED
            if self._same_sizes and self._breaks_a_bound():
                return Reason.REWEIGHTED
        if self._broken_on_training_rows():
            return Reason.REFITTED_STEP
        if not self.same_labels:
            return Reason.OTHER_LABELS
        if self.contradicted:
            return Reason.OTHER_MEMBERS
        certain = self.same_rows if shifted or self.result.controls else self.proved
        checks = self._other_mix, self._other_rates, self._other_means, self._above_bound
        return None if certain or not any(check() for check in checks) else Reason.OTHER_POPULATION

    def _broken_on_training_rows(self) -> bool:
        """Whether these may be the training rows, reaching the net changed, and break a bound."""
        fair = self.audited.stack.fair
        claimed = self.result.holds and self.result.request.confidence is None
        if not (claimed and self._same_sizes and fair and fair.steps):
            return False
        if self._agree_with_rows is not None:
            return False
        binary = "selection_rate" in self.result.groups
        if self.result.checksums is None and self._fitted_hits is None and binary:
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
    def _shared(self) -> Mask:
        return self.places >= 0

    @property
    def _same_sizes(self) -> bool:
        complete = self._shared.all() and len(self.places) == len(self.result.groups)
        renamed = self.audited.comparison.other_attributes(self.fitted)
        return bool(complete) and not renamed and np.array_equal(*self._counts)

    @cached_property
    def _counts(self) -> Floats:
        """The sizes of the groups that both have: here, and then at the fit."""
        now = self.audited.sizes[self._shared]
        return np.array([now, self._fitted_column("count")], dtype=np.float64)

    def _fitted_column(self, name: str) -> Floats:
        return self.result.groups[name].to_numpy()[self.places[self._shared]]

    @cached_property
    def _fitted_hits(self) -> Floats | None:
        """How many rows of those groups the fit selected; NaN if that is withheld.

        It is None if the fit had weights or no such rate.
        """
        if "selection_rate" not in self.result.groups:
            return None
        hits = self._fitted_column("selection_rate") * self._counts[1]
        return None if (np.abs(hits - hits.round()) > 1e-6).any() else hits.round()

    def _other_mix(self) -> bool:
        """Whether the groups' shares clearly differ from the fit's: by 5 points, or twofold."""
        counts, groups = self._counts, self.audited.decisions.groups
        shares = counts / counts.sum(axis=1, keepdims=True).clip(1)
        doubled = np.abs(shares[0] - shares[1]) > shares.min(axis=0)
        overlap = groups.membership[self._shared].sum(axis=0).max()  # the most groups of one row
        tables = [counts] * bool(np.abs(shares[0] - shares[1]).sum() > 0.1)
        tables += [np.column_stack([one, counts.sum(axis=1) - one]) for one in counts.T[doubled]]
        level = _BY_CHANCE / counts.shape[1]
        overlap *= self.audited.rows_a_person
        return any(chi2_contingency(table / overlap + 0.5).pvalue < level for table in tables)

    def _constraints(self) -> list[tuple[Cells, float]]:
        """The cells of the groups that both have, for each bound that the labels let us measure."""
        among, decisions = self._shared, self.audited.compared(self.result.reference is not None)
        groups = decisions.groups.only(among)
        size = self.result.request.min_group_size  # a smaller cell was never bounded
        decisions = replace(decisions, groups=groups, min_group_size=size, fewest_people=0)
        return [
            (decisions.cells(criterion), bound)
            for criterion, bound in self.bounds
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
        both = np.array([[hits, self._fitted_hits], self._counts])[..., known]
        both /= self.audited.rows_a_person
        low, high = clopper_pearson(both[0], both[1], _BY_CHANCE**0.5)
        apart = (low[0] - high[1]).max(initial=-1) - (high[0] - low[1]).min(initial=1)
        return bool(apart > _FAR_ABOVE)

    def _other_means(self) -> bool:
        """The same for a regressor's mean predictions, in units of their standard deviation."""
        if "mean_prediction" not in self.result.groups:
            return False
        decisions, shared = self.audited.decisions, self._shared
        now = group_means(decisions, decisions.predicted)["mean_prediction"][shared]
        moved = now - self._fitted_column("mean_prediction")
        spread, known = decisions.predicted.std(), ~np.isnan(moved)
        errors = spread * np.sqrt((self.audited.rows_a_person / self._counts.clip(1)).sum(axis=0))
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
        if (attribute := self.audited.fitted_attribute) is not None:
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
