"""A fit whose bound is certified for the population, by a test on rows that training never sees.

The guarantee rests on two things. The split ignores the data, and the candidates and their order
are made from the training part alone. Everything else here only makes the test likelier to pass.
"""

import copy
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.special import ndtri
from sklearn.exceptions import ConvergenceWarning

from skfairdro._data.batch import EncodedTable
from skfairdro._data.containers import take_rows
from skfairdro._training.extras import Host
from skfairdro._utils.types import Floats, Indices
from skfairdro.fairness import _population
from skfairdro.fairness._enforce import enforce, measure
from skfairdro.fairness._task import FairnessTask
from skfairdro.metrics._criteria import is_binomial

HELD_SHARE = 0.5  # the likeliest to pass: sampling error in either part can fail the test
_CANDIDATES = 7
_MOST_NAMED = 5


def check_certifiable(model: Any, task: FairnessTask, sample_weight: Any) -> None:
    """Refuse whatever would void the guarantee, or could never be certified."""
    if sample_weight is not None:
        refuse("sample_weight", "the test counts independent rows of equal weight")
    if model.warm_start:
        refuse("warm_start=True", "an earlier fit may have seen the rows that are held out")
    if not task.bounds:
        refuse("constraint=None", "there is no bound to certify")
    for criterion, bound in task.bounds:
        if not is_binomial(criterion):
            refuse(f"constraint {criterion.name!r}", "the test covers only shares of rows")
        if bound == 0:
            refuse("bound=0", "no sample can show that two rates are exactly equal")


def refuse(option: str, reason: str) -> None:
    """Raise the error for an option that cannot go with ``confidence``."""
    raise ValueError(
        f"confidence cannot be combined with {option}: {reason}. Set confidence=None, or do "
        "without the other."
    )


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


def fit_with_confidence(model: Any, X: Any, task: FairnessTask, host: Host) -> dict[str, Any]:
    """Train ``model`` on part of the rows and test it on the rest; return the host's verdict."""
    assert task.groups is not None
    alpha = 1 - model.confidence
    model.seed_ = model._draw_seed()
    train_rows, held_rows = split_rows(len(task.y), model.seed_)
    train = _part(task, train_rows)
    _check_classes(train)
    tested = replace(task, groups=_population.with_every_value(task.groups))
    held = _part(tested, held_rows)
    table = model._start(take_rows(X, train_rows), model._withheld)
    everything = model._encode(X)
    model._warn_of_inputs(table, train)
    model._train_under(_training_bounds(train, alpha), table, host.methods(model))
    n_candidates, load = _candidates(model, table, train, host, alpha)
    held_table = everything[held_rows]

    def test(index: int) -> Floats:
        load(index)
        predicted = model._decide(measure(model, held_table, host.scores))
        upper = [_population.gap_upper_bound(c, predicted, alpha) for c, _ in held.constraints]
        return np.array(upper)

    bounds = np.array([bound for _, bound in task.bounds])
    chosen, upper = fixed_sequence(test, n_candidates, bounds)
    load(chosen)
    logits = measure(model, everything, host.scores)
    verdict = task.verdict(logits, model._cut) | {"gap_upper_bound_": task.one_each(upper)}
    if (upper > bounds).any():
        verdict["feasible_"] = False
        _warn_of_failure(tested, model._decide(logits), upper, alpha)
    elif not verdict["feasible_"]:
        task.warn_of_cells()
    task.warn_of_result(logits, model._cut, "Loosen bound, or add rows.")
    own = verdict
    if host.scores is not None:  # the net's own predictions were not tested
        own = task.verdict(model._logits(everything), model._cut) | {"feasible_": False}
    vars(model).update(own)
    return verdict


def _part(task: FairnessTask, rows: Indices) -> FairnessTask:
    assert task.groups is not None
    groups = task.groups.take(rows)
    return replace(task, groups=groups, y=task.y[rows], weight=task.weight[rows])


def _check_classes(train: FairnessTask) -> None:
    """A class known only from held-out rows would let those rows shape the net."""
    absent = np.delete(train.classes, np.unique(train.y)).tolist()
    if absent:
        raise ValueError(
            f"confidence holds out {HELD_SHARE:.0%} of the rows, which leaves no training row of "
            f"class {absent[0]!r}. Add rows, merge rare classes or set confidence=None."
        )


def _width(training_error: float, alpha: float) -> float:
    """How far above the held-out gap its upper bound is expected to lie."""
    return max(-ndtri(alpha), 0) * training_error * np.sqrt((1 - HELD_SHARE) / HELD_SHARE)


def _training_bounds(train: FairnessTask, alpha: float) -> FairnessTask:
    """The bounds to train under: inside by the test's width, if that leaves any room."""
    targets = []
    for cells, bound in train.constraints:
        room = bound - _width(_population.standard_error(cells), alpha)
        targets.append((cells.criterion, max(room, bound / 4) if room > 0 else bound))
    return replace(train, bounds=targets)


def _candidates(
    model: Any, table: EncodedTable, train: FairnessTask, host: Host, alpha: float
) -> tuple[int, Callable[[int], None]]:
    """Models from the fairest to the most accurate: their number, and a way to load each.

    The last is the trained net, the first is that net with its last layer repaired well inside
    the bounds, and the others lie evenly between the two.
    """
    predicted = model._decide(
        enforce(model, table, _training_bounds(train, alpha), model.repair, host.scores)
    )
    tighter = []
    for cells, bound in train.constraints:
        error = _population.standard_error(cells, predicted)
        room = bound - _width(error, alpha)
        if room <= 0 or not model.repair:  # no fairer model would be any likelier to pass
            return 1, lambda _: None
        # Four errors of the held-out gap, but no closer to zero than the training rows can tell.
        tighter.append((cells.criterion, max(room - 4 * error / np.sqrt(HELD_SHARE), error / 4)))
    accurate = copy.deepcopy(list(model.module_.parameters()))
    enforce(model, table, replace(train, bounds=tighter), True, host.scores)
    fair = copy.deepcopy(list(model.module_.parameters()))

    def load(index: int) -> None:
        with torch.no_grad():
            for own, start, end in zip(model.module_.parameters(), fair, accurate, strict=True):
                own.copy_(torch.lerp(start, end, index / (_CANDIDATES - 1)))
        if train.cutoff.floating:
            model._cut = train.cutoff.cut(measure(model, table, host.scores), train.weight)

    return _CANDIDATES, load


def _warn_of_failure(task: FairnessTask, predicted: Indices, upper: Floats, alpha: float) -> None:
    for (cells, bound), limit in zip(task.constraints, upper, strict=True):
        if limit <= bound:
            continue
        rows = cells.groups.totals(cells.weight)
        needed = _population.rows_needed(cells, predicted, bound, alpha, HELD_SHARE)
        short = [at for at in np.argsort(rows / needed) if rows[at] < needed[at]]
        advice = (
            "The groups look large enough, so this is chance or overfitting. Refitting on the "
            "same rows until the test passes voids the guarantee."
        )
        if short:
            named = "; ".join(
                f"group {cells.groups.titles[at]} has {rows[at]:,.0f} rows and needs about "
                f"{_round_up(needed[at]):,}"
                for at in short[:_MOST_NAMED]
            )
            more = f"; and {len(short) - _MOST_NAMED:,} more" if short[_MOST_NAMED:] else ""
            advice = f"Too few rows: {named}{more}. Add rows, merge groups or loosen bound."
        warnings.warn(
            f"The bound {bound:g} on {cells.criterion.name} is not certified at confidence="
            f"{1 - alpha:.12g}: the held-out rows allow a gap of up to {limit:.3g}. {advice}",
            ConvergenceWarning,
            stacklevel=5,
        )


def _round_up(count: float) -> int:
    unit = 10 ** max(int(np.log10(count)) - 1, 0)
    return int(np.ceil(count / unit)) * unit
