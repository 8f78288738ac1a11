"""A fit whose bound is certified for the population, by a test on rows that training never sees.

The guarantee rests on two things. The split ignores the data, and the candidates and their order
are made from the training part alone. Everything else here only makes the test likelier to pass.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, cast

import numpy as np
from scipy.special import ndtri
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
from skfairdro._utils.text import warn
from skfairdro._utils.types import Floats, Indices
from skfairdro.fairness._enforce import enforce, full_verdict, measure, place_cut, warn_of_misses
from skfairdro.fairness._task import FairnessTask
from skfairdro.fairness._validation_rows import check_not_repeated, check_prepared_alike
from skfairdro.metrics._cells import RateCells
from skfairdro.metrics._criteria import Criterion, is_binomial
from skfairdro.metrics._intervals.gaps import gap_upper_bound

HELD_SHARE = 0.5  # the likeliest to pass: sampling error in either part can fail the test
_CANDIDATES = 7
_MOST_NAMED = 5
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


def split_rows(n_rows: int, seed: int) -> tuple[Indices, Indices]:
    """Training and held-out rows. Stratifying would bias the rates of cells that span strata."""
    order = np.random.default_rng([seed, n_rows]).permutation(n_rows)
    n_held = max(round(HELD_SHARE * n_rows), 1)
    return np.sort(order[n_held:]), np.sort(order[:n_held])


def fixed_sequence(
    test: Callable[[int], Floats], n_candidates: int, bounds: Floats
) -> tuple[int, Floats]:
    """The last candidate before the first that fails ``test(k) <= bounds``, and its upper bounds.

    Stopping at the first failure keeps the error rate of one test. But a candidate that was kept
    because the next one failed was chosen for its luck, so of it only ``bounds`` may be claimed.
    """
    for index in range(n_candidates):
        upper = test(index)
        if (upper > bounds).any():
            return (index - 1, bounds) if index else (0, np.maximum(upper, bounds))
    return n_candidates - 1, upper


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
    def split(cls, task: FairnessTask, confidence: float, seed: int) -> "HeldOutTest":
        train_rows, held_rows = split_rows(len(task.y), seed)
        test = cls(task, train_rows, task.take(held_rows), 1 - confidence, held_rows)
        _check_classes(test.train)
        return test

    @cached_property
    def train(self) -> FairnessTask:
        return self.task.take(self.train_rows)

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

    @cached_property
    def tightened(self) -> FairnessTask:
        """The bounds to train under: inside by the test's width, if that leaves any room."""
        targets: list[tuple[Criterion, float]] = []
        for cells, bound in _on_rates(self.train):
            room = bound - _width(standard_error(cells), self.alpha)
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
        """From a net trained on ``train``: one that passes, its predictions and verdict."""
        task, held = self.task, _on_rates(self.held)
        n_candidates, candidate = self._candidates(net, table[self.train_rows], may_repair, vote)

        def test(index: int) -> Floats:
            predicted = measure(candidate(index), held_table, vote).predicted
            return np.array([gap_upper_bound(cells, predicted, self.alpha) for cells, _ in held])

        bounds = np.array([bound for _, bound in task.bounds])
        chosen, upper = fixed_sequence(test, n_candidates, bounds)
        net = candidate(chosen)
        tested, rows, share = task, table, HELD_SHARE
        if self.held_rows is None:
            tested, rows, share = self.held, held_table, 1.0
        measured = measure(net, rows, vote)
        if (upper > bounds).any():
            _warn_of_failure(tested, measured.predicted, upper, self.alpha, share)
            return None
        result = full_verdict(tested, net, rows, measured, vote, upper)
        if self.held_rows is None:
            measured = measure(net, table, vote)
            result = replace(
                full_verdict(task, net, table, measured, vote, upper), validation=result
            )
        if not result.feasible or task.groups.dropped.texts:
            task.warn_of_cells()
        warn_of_misses(task, result, "Loosen bound, or add rows.")
        return net, measured, result

    def _candidates(
        self, net: FittedNet, table: EncodedTable, may_repair: bool, vote: Vote | None
    ) -> tuple[int, Callable[[int], FittedNet]]:
        """Nets from the fairest to the most accurate: their number, and a way to make each.

        The last is the trained net, the first is that net repaired well inside the bounds, and
        the others lie evenly between the two.
        """
        train, tighter = self.train, list[tuple[Criterion, float]]()
        accurate, measured = enforce(net, table, self.tightened, may_repair, vote)
        for cells, bound in _on_rates(train):
            error = standard_error(cells, measured.predicted)
            room = bound - _width(error, self.alpha)
            if (room <= 0 and self.held_rows is not None) or not may_repair:
                return 1, lambda _: accurate  # no fairer model would be any likelier to pass
            # Four errors of the held-out gap, but no nearer zero than the training rows can tell.
            target = max(room - 4 * error / np.sqrt(HELD_SHARE), error / 4)
            if self.held_rows is None:  # X_val may be small, or from another population
                target = min(error, bound) / 4
            tighter.append((cells.criterion, target))
        fair, _ = enforce(accurate, table, replace(train, bounds=tighter), True, vote)

        @cache
        def candidate(index: int) -> FittedNet:
            between = fair.towards(accurate, index / (_CANDIDATES - 1))
            return place_cut(between, table, train, vote)[0] if train.cutoff.floating else between

        return _CANDIDATES, candidate


def unconfirmed(result: FairnessResult) -> FairnessResult:
    """The verdict on a model that no test has passed: its population's gap may be anything."""
    parts = result.parts and {name: unconfirmed(part) for name, part in result.parts.items()}
    ones = result.gap_upper_bound**0  # in its own shape and container, also where it is NaN
    return replace(result, feasible=False, gap_upper_bound=ones, parts=parts)


def _on_rates(task: FairnessTask) -> list[tuple[RateCells, float]]:
    """The constraints, which ``check_certifiable`` has shown to be on rates."""
    return cast(list[tuple[RateCells, float]], task.constraints)


def _check_classes(train: FairnessTask) -> None:
    """A class known only from held-out rows would let those rows shape the net."""
    absent = [label for k, label in enumerate(train.classes or ()) if k not in train.y]
    if absent:
        raise ValueError(
            f"confidence holds out {HELD_SHARE:.0%} of the rows, which leaves no training row of "
            f"class {absent[0]!r}. Add rows, merge rare classes or set confidence=None."
        )


def _width(training_error: float, alpha: float) -> float:
    """How far above the held-out gap its upper bound is expected to lie."""
    return max(-ndtri(alpha), 0) * training_error * np.sqrt((1 - HELD_SHARE) / HELD_SHARE)


def _warn_of_failure(
    task: FairnessTask, predicted: Indices, upper: Floats, alpha: float, share: float
) -> None:
    """``share`` is that of the task's rows that were tested."""
    for (cells, bound), limit in zip(_on_rates(task), upper, strict=True):
        if limit <= bound:
            continue
        rows = cells.groups.totals(cells.weight)
        needed = rows_needed(cells, predicted, bound, alpha, share)
        short = [at for at in np.argsort(rows / needed) if rows[at] < needed[at]]
        advice = (
            f"The groups look large enough, so this is {'a shift, ' * (share == 1)}chance or "
            "overfitting. Refitting on the same rows until the test passes voids the guarantee."
        )
        if short:
            named = "; ".join(
                f"group {cells.groups.titles[at]} has {rows[at]:,.0f} rows and needs about "
                f"{_round_up(needed[at]):,}"
                for at in short[:_MOST_NAMED]
            )
            more = f"; and {len(short) - _MOST_NAMED:,} more" if short[_MOST_NAMED:] else ""
            advice = f"Too few rows: {named}{more}. Add rows, merge groups or loosen bound."
        warn(
            f"The bound {bound:g} on {task.name(cells)} is not certified at confidence="
            f"{1 - alpha:.12g}: the held-out rows allow a gap of up to {limit:.3g}. {advice} "
            "The model is the one that confidence=None gives.",
            ConvergenceWarning,
        )


def _round_up(count: float) -> int:
    unit = 10 ** max(int(np.log10(count)) - 1, 0)
    return int(np.ceil(count / unit)) * unit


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


def standard_error(cells: RateCells, predicted: Indices | None = None) -> float:
    """About the standard error of the gap between the two least certain counted cells."""
    hits, trials = _expected_fractions(cells, predicted)
    variances = cells.counted * _row_variance(cells, hits, trials) / np.maximum(trials, 1)
    return float(np.sqrt(np.sort(variances)[..., -2:].sum(axis=-1).max()))


def rows_needed(
    cells: RateCells, predicted: Indices, bound: float, alpha: float, held_share: float
) -> Floats:
    """About how many rows each group needs, both parts together, for a fair model to pass."""
    hits, trials = _expected_fractions(cells, predicted)
    ordered_pairs = hits.size * max(len(cells.groups.strata[0]) - 1, 1)
    # The test's own width, plus the chance gap between the held-out rows and the training rows.
    chance = 1 / np.sqrt(1 - held_share) if held_share < 1 else np.sqrt(2)
    errors = max(-ndtri(alpha), 0) - ndtri((1 - _POWER) / ordered_pairs) * chance
    held_trials = 2 * _row_variance(cells, hits, trials) * (errors / bound) ** 2
    rows = cells.groups.totals(cells.weight)
    usual = (trials.sum(axis=-1, keepdims=True) + 1) / (rows.sum() + 1)
    trials_a_row = (trials + 2 * usual) / (rows + 2)
    return (held_trials / held_share / trials_a_row).max(axis=(0, 1))


def _expected_fractions(cells: RateCells, predicted: Indices | None) -> Floats:
    """Hits and trials. For want of a useful model, those of one between perfect and blind."""
    if predicted is not None and predicted.min() < predicted.max():
        return np.array(cells.fractions(predicted))
    perfect = cells.confusion(cells.y)
    prior = perfect.sum(axis=(1, 2), keepdims=True) / perfect[0].sum()
    prior = np.full(2, 0.5) if cells.by_own_class else prior
    confusion = (perfect + perfect.sum(axis=-1, keepdims=True) * prior) / 2
    return np.stack([rate.fraction(confusion) for rate in cells.criterion.rates], axis=2)


def _row_variance(cells: RateCells, hits: Floats, trials: Floats) -> Floats:
    """The variance that one trial adds to the gap, if all groups had the pooled rate."""
    rate = (hits.sum(axis=-1, keepdims=True) + 1) / (trials.sum(axis=-1, keepdims=True) + 2)
    return (1 - rate) / rate if cells.ratio else rate * (1 - rate)
