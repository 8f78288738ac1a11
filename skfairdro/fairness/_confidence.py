"""A fit whose bound is certified for the population, by a test on rows that training never sees.

The guarantee rests on two things. The held-out rows are drawn at random, and the candidates and
their order are made from the other rows alone. Everything else only makes a pass likelier.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from skfairdro._data.containers import take_rows
from skfairdro._data.encoder import EncodedTable
from skfairdro._estimator.correction.checks import check_unseen
from skfairdro._models.incumbent import ScoredTable
from skfairdro._models.net import FittedNet
from skfairdro._models.predictions import Predictions
from skfairdro._models.verdict import FairnessResult
from skfairdro._training.extras import Vote
from skfairdro._utils.refusals import refuse
from skfairdro._utils.text import advised, warn
from skfairdro._utils.types import Floats, Indices
from skfairdro.fairness._candidates import (
    SURE,
    Search,
    as_difference,
    errors_across,
    has_one_gap,
    normal_errors,
    on_rates,
    rows_for_one_error,
    standard_error,
)
from skfairdro.fairness._enforce import enforce, measure
from skfairdro.fairness._heads import LastLayerHead, find_head
from skfairdro.fairness._task import FairnessTask
from skfairdro.fairness._validation_rows import check_not_repeated, check_prepared_alike
from skfairdro.fairness._verdict import full_verdict, group_sizes, short_of_rows, warn_of_misses
from skfairdro.metrics._cells import RateCells
from skfairdro.metrics._criteria import Criterion, is_binomial

_PILOT = 1 / 3  # of the people, who train in any case and so may settle the share that is held out
_SHARES = 0.4, 0.5, 2 / 3  # for one gap; they are few, so that fits can share an estimator's folds
_USUAL_SHARE = 0.5  # for more gaps the likeliest to pass, as an error in either part can fail it
_AMPLE_WINDOW, _SAFE_WINDOW = 0.45, 0.8  # in held-out errors: to pass usually, and nearly always
_INSTEAD = "The model is the one that confidence=None gives."
_POWER = 0.95  # the chance of passing for which rows are counted; overfitting takes some away


def check_certifiable(task: FairnessTask, sample_weight: Any, warm_start: bool) -> None:
    """Refuse whatever would void the guarantee, or could never be certified."""
    if sample_weight is not None:
        refuse("confidence", "sample_weight")
    if warm_start:
        refuse("confidence", "warm_start=True")
    if task.groups.estimated:
        refuse("confidence", "sensitive_proba")
    if not task.bounds:
        refuse("confidence", "constraint=None")
    for criterion, bound in task.bounds:
        if not is_binomial(criterion):
            refuse("confidence", "this constraint", criterion.name)
        if bound == 0:
            refuse("confidence", "bound=0")


def shuffled_people(n_rows: int, people: Indices | None, seed: int) -> tuple[Indices, Indices]:
    """Each row's place in a random order of people, and one random row of each in that order.

    Without ``people`` each row is a person. Stratifying would bias cells that span strata.
    """
    rng = np.random.default_rng([seed, n_rows])
    order = rng.permutation(n_rows)
    if people is None:
        return order.argsort(), order
    # A person with many rows comes early in ``order``, so the people need an order of their own.
    codes = np.unique(people, return_inverse=True)[1]
    places = rng.permutation(codes.max() + 1)[codes]
    return places, order[np.unique(places[order], return_index=True)[1]]


def _held_share(pilot: FairnessTask, n_people: int, alpha: float) -> float:
    """The least of ``_SHARES`` that tests one gap, by some rows that are not held out."""
    lacks_class = len(np.unique(pilot.y)) <= 2 < len(pilot.classes or ())
    lacks_group = np.count_nonzero(pilot.groups.totals(pilot.weight)) <= 2 < pilot.groups.n_groups
    if lacks_class or lacks_group:
        return _SHARES[-1]  # so that no held-out row can have shown that there is a third one
    if not has_one_gap(pilot):
        return _USUAL_SHARE
    ((cells, bound),) = on_rates(pilot)
    error = standard_error(cells) if cells.comparable else np.inf
    errors = errors_across(alpha, _AMPLE_WINDOW) * error / as_difference(cells, bound)
    return next((s for s in _SHARES if s * n_people >= len(pilot.y) * errors**2), _SHARES[-1])


@dataclass(frozen=True)
class HeldOutTest:
    """A task, the rows of it to train on, and the ``held`` rows on which the bounds are tested.

    Those are its ``held_rows``, or else the rows of ``X_val``, which shape nothing but the test.
    """

    task: FairnessTask
    train_rows: Indices
    held: FairnessTask
    alpha: float
    held_rows: Indices | None = None
    X_val: Any = None

    @classmethod
    def split(cls, task: FairnessTask, confidence: float, seed: int, free: bool) -> "HeldOutTest":
        """``free`` says that the trained net may be moved."""
        places, one_each = shuffled_people(len(task.y), task.people, seed)
        n_people, alpha = len(one_each), 1 - confidence
        pilot = task.take(one_each[n_people - max(int(_PILOT * n_people), 1) :])
        share = _held_share(pilot, n_people, alpha) if free else _USUAL_SHARE
        n_held = max(int(share * n_people), 1)
        train_rows, held_rows = np.flatnonzero(places >= n_held), np.sort(one_each[:n_held])
        test = cls(task, train_rows, task.take(held_rows), alpha, held_rows)
        _check_classes(test.train)
        return test

    @cached_property
    def train(self) -> FairnessTask:
        """The training rows, without the subgroups that only held-out rows make large enough."""
        train = self.task.take(self.train_rows)
        if not (groups := train.groups).overlap:
            return train
        large = groups.totals(train.weight) >= max(train.min_group_size, 1)
        kept = np.flatnonzero(large | ((groups.codes >= 0).sum(axis=1) == 1))
        groups = replace(groups, codes=groups.codes[kept], membership=groups.membership[kept])
        comparisons = tuple(replace(each, groups=groups) for each in train.comparisons)
        return replace(train, groups=groups, comparisons=comparisons)

    def _with_uncovered(self, result: FairnessResult) -> FairnessResult:
        """The verdict on the tested rows, naming the subgroups that those rows put on the list."""
        if not (groups := self.held.groups).overlap:
            return result
        fixed = set(self.train.groups.labels)
        titled = zip(groups.titles, groups.labels, strict=True)
        added = [title for title, label in titled if label not in fixed]
        return replace(result, left_out=(*result.left_out, *added))

    def training_part(self, X: Any) -> Any:
        return X if self.held_rows is None else take_rows(X, self.train_rows)

    def tables(
        self, net: FittedNet, X: Any, trained: EncodedTable, encode: Callable[..., EncodedTable]
    ) -> tuple[EncodedTable, EncodedTable]:
        """All the rows of ``X``, some of which are the table ``trained``; and those to test."""
        if self.held_rows is not None:
            table = net.encode(X)
            if isinstance(table, ScoredTable) and isinstance(trained, ScoredTable):
                table = table.around(trained, self.train_rows)
            return table, table[self.held_rows]
        held = net.scored(encode(self.X_val, net.encoder), self.X_val)
        check_not_repeated(trained.checksums(), held.checksums())
        check_prepared_alike(trained, held)
        check_unseen(held, self.held.y)
        return trained, held

    def aim(self, net: FittedNet, table: EncodedTable, may_repair: bool) -> FairnessTask:
        """The task to train ``net`` for.

        A line moves the gap as cheaply as training does if its head reads the inputs themselves,
        and then training need leave no room for the test.
        """
        cheap = not isinstance(find_head(net, table), LastLayerHead)
        return self.train if cheap and self._has_line(net, table, may_repair) else self._tightened

    def _has_line(self, net: FittedNet, table: EncodedTable, may_repair: bool) -> bool:
        one_gap = has_one_gap(self.train) and has_one_gap(self.held)
        return may_repair and one_gap and find_head(net, table) is not None

    @property
    def _noisier(self) -> float:
        """The held-out gap's standard error over the training gap's; taken as 1 for ``X_val``."""
        return 1.0 if self.held_rows is None else np.sqrt(len(self.train.y) / len(self.held_rows))

    def _room(self, bound: float, training_error: float) -> float:
        """About the largest held-out gap that passes."""
        return bound - normal_errors(self.alpha) * training_error * self._noisier

    @cached_property
    def _tightened(self) -> FairnessTask:
        """The bounds, less the test's width if that leaves any room."""
        targets: list[tuple[Criterion, float]] = []
        for cells, bound in on_rates(self.train):
            room = self._room(bound, standard_error(cells))
            targets.append((cells.criterion, max(room, bound / 4) if room > 0 else bound))
        return replace(self.train, bounds=targets)

    def certify(
        self,
        net: FittedNet,
        table: EncodedTable,
        held_table: EncodedTable,
        may_repair: bool,
        vote: Vote | None,
    ) -> tuple[FittedNet, Predictions, FairnessResult] | None:
        """From a net trained for its ``aim``: one that passes, its predictions and verdict."""
        search = Search(self.train, table[self.train_rows], self.held, held_table, self.alpha, vote)
        task, line = self.task, self._has_line(net, search.table, may_repair)
        net, upper = self._choose(net, search, may_repair, line)
        if self.held_rows is not None:
            # A group that is known only from held-out rows would let those rows shape the net.
            known = [group_sizes(cells).all() for cells, _ in self.train.constraints]
            upper = np.where(known, upper, 1.0)
        bounds = [bound for _, bound in task.bounds]
        if (upper > bounds).any():
            self._warn_of_failure(measure(net, held_table, vote).predicted, upper, line)
            return None
        measured = measure(net, table, vote)
        result = full_verdict(task, net, table, measured, vote, upper)
        result = replace(result, by_person=task.people is not None)
        if self.held_rows is None:
            answers = measure(net, held_table, vote)
            validation = full_verdict(self.held, net, held_table, answers, vote, upper)
            result = replace(result, validation=self._with_uncovered(validation))
        elif net.incumbent is None and (np.ravel(result.gap) > bounds).any():
            # The other rows say that it passed by luck. An estimator may just score them otherwise.
            warn_of_misses(task, result, measured, f"So it is not certified. {_INSTEAD}")
            return None
        else:
            result = self._with_uncovered(result)
        if not result.feasible or task.groups.dropped.texts:
            task.warn_of_cells()
        warn_of_misses(task, result, measured, f"Loosen {advised('bound')}, or add rows.")
        return net, measured, result

    def _choose(
        self, net: FittedNet, search: Search, may_repair: bool, line: bool
    ) -> tuple[FittedNet, Floats]:
        """Run the one test that the training rows say is likeliest to pass."""
        table, vote = search.table, search.vote
        if line and self.train.comparable:
            net, _ = enforce(net, table, self.train, True, vote)
            if (chosen := search.across(net)) is not None:
                return chosen
        accurate, measured = enforce(net, table, self._tightened, may_repair, vote)
        targets = []
        for cells, bound in on_rates(self.train):
            error = standard_error(cells, measured.predicted)
            room = self._room(bound, error)
            if (room <= 0 and self.held_rows is not None) or not may_repair:
                return search.among(lambda _: accurate, 1)  # no fairer one is likelier to pass
            # Well inside what passes, but no nearer zero than the training rows can tell.
            target = max(room - SURE * error * np.hypot(1, self._noisier), error / 4)
            # X_val may be small, or from another population.
            targets.append(min(error, bound) / 4 if self.held_rows is None else target)
        return search.up_to(accurate, targets)

    def _warn_of_failure(self, predicted: Indices, upper: Floats, line: bool) -> None:
        """Name each bound whose limit is ``upper`` at these held-out decisions, and the remedy."""
        split = self.held_rows is not None
        given = self.task if split else self.held
        found = zip(on_rates(self.held), given.constraints, upper, strict=True)
        for (cells, bound), (whole, _), limit in found:
            if limit <= bound:
                continue
            for_one = rows_for_one_error(cells, predicted, bound) / group_sizes(whole).clip(1)
            factors = for_one * _times_as_many(cells, self.alpha, split, line)
            if factors.max() <= 1:  # then the gap could not be moved along a line
                factors = for_one * _times_as_many(cells, self.alpha, split, False)
            advice = (
                f"The groups look large enough, so this is {'a shift, ' * (not split)}chance or "
                "overfitting. Refitting on the same rows until the test passes voids the guarantee."
            )
            if short := short_of_rows(whole, factors):
                advice = (
                    f"Too few rows: {short}. Add rows, merge groups or loosen {advised('bound')}."
                )
            warn(
                f"The bound {bound:g} on {given.name(cells)} is not certified at confidence="
                f"{1 - self.alpha:.12g}: the held-out rows allow a gap of up to {limit:.3g}. "
                f"{advice} {_INSTEAD}",
                ConvergenceWarning,
            )


def unconfirmed(result: FairnessResult) -> FairnessResult:
    """The verdict on a model that no test has passed: its population's gap may be anything."""
    parts = result.parts and {name: unconfirmed(part) for name, part in result.parts.items()}
    ones = result.gap_upper_bound**0  # in its own shape and container, also where it is NaN
    return replace(result.failed(), gap_upper_bound=ones, parts=parts)


def _check_classes(train: FairnessTask) -> None:
    """A class known only from held-out rows would let those rows shape the net."""
    absent = [label for k, label in enumerate(train.classes or ()) if k not in train.y]
    if absent:
        raise ValueError(
            "confidence holds out some of the rows, which leaves no training row of "
            f"class {absent[0]!r}. Add rows, merge rare classes or set confidence=None."
        )


def _times_as_many(cells: RateCells, alpha: float, split: bool, line: bool) -> float:
    """How many times ``rows_for_one_error`` a pass needs: of X if it is ``split``, or of X_val."""
    if line:
        return errors_across(alpha, _SAFE_WINDOW, 0.1) ** 2 / (_SHARES[0] if split else 1)
    ordered_pairs = cells.sizes.size * max(cells.groups.strata.shape[1] - 1, 1)
    # The test's own width, plus the chance gap between the held-out rows and the training rows.
    errors = normal_errors(alpha) + normal_errors((1 - _POWER) / ordered_pairs) * np.sqrt(2)
    return errors**2 / (_USUAL_SHARE if split else 1)


def knows_the_labels(net: FittedNet, table: EncodedTable, y: Indices) -> bool:
    """Whether the user's module, before this fit, predicts better than chance can explain."""
    if net.architecture.built_in:
        return False
    shares = np.bincount(y, minlength=net.n_classes) / len(y)
    proba = net.predictions(table).proba[np.arange(len(y)), y]
    gains = np.log(proba.clip(1e-12)) - np.log(shares[y])
    pretrained = gains.mean() > 0.02 + 4 * gains.std() / np.sqrt(len(y))
    if pretrained:
        warn(
            "module was trained before this fit. The test behind confidence holds only if it never "
            "saw these rows, which cannot be checked, so audit will claim no guarantee. Pass an "
            "untrained module."
        )
    return bool(pretrained)
