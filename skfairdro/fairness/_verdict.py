"""The verdict on a fitted net, and the warning if it falls short."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning

from skfairdro._data.encoder import EncodedTable
from skfairdro._models.net import FittedNet
from skfairdro._models.predictions import Predictions
from skfairdro._models.verdict import FairnessResult, storable_checksums
from skfairdro._training.extras import Vote
from skfairdro._utils.limits import FEWEST_PEOPLE
from skfairdro._utils.text import advised, coverage_note, some, warn
from skfairdro._utils.types import Floats
from skfairdro.fairness._enforce import measure_unseen
from skfairdro.fairness._margin import rows_to_suffice
from skfairdro.fairness._task import FairnessTask
from skfairdro.metrics._cells import Cells, RateCells
from skfairdro.metrics._criteria import DemographicParity
from skfairdro.metrics._gaps import group_means, stack_tables
from skfairdro.metrics._intervals.noise import Noise
from skfairdro.metrics._intervals.single import effective_size

_TAIL = 0.02  # a little under half of 5%, as one member is not quite the whole net
_BEYOND_DOUBT = 0.005
_FREEZE = "Fit the estimator on other rows, and pass it as a FrozenEstimator."


def full_verdict(
    task: FairnessTask,
    net: FittedNet,
    table: EncodedTable,
    measured: Predictions,
    vote: Vote | None = None,
    upper: Floats | None = None,
) -> FairnessResult:
    """Whether the predictions ``measured`` for these rows meet the bounds, also as unseen rows.

    ``upper`` has a limit on the population's gap for each bound, which must then meet it too.
    """
    unseen = measure_unseen(net, table, task, vote)
    if not task.parts:
        return _verdict(task, net, table, measured, unseen, upper)
    limits = [None] * len(task.parts) if upper is None else np.split(upper, len(task.parts))
    parts = {
        name: _verdict(part, net, table, measured, unseen, limit)
        for (name, part), limit in zip(task.parts.items(), limits, strict=True)
    }

    def joined(values: Any) -> Any:
        return task.one_each(np.ravel(values))

    def each(name: str) -> list[Any]:
        return [getattr(part, name) for part in parts.values()]

    figures = {name: joined(each(name)) for name in ("gap", "coverage", "gap_upper_bound")}
    figures |= {name: all(each(name)) for name in ("feasible", "holds")}
    if unseen is not None:
        figures["cross_fitted_gap"] = joined(each("cross_fitted_gap"))
        ends = zip(*each("cross_fitted_interval"), strict=True)
        figures["cross_fitted_interval"] = tuple(map(joined, ends))
    return replace(
        next(iter(parts.values())),
        request=task.request,
        groups=stack_tables({name: part.groups for name, part in parts.items()}),
        checksums=None,
        reference=None,
        parts=parts,
        **figures,
    )


def _verdict(
    task: FairnessTask,
    net: FittedNet,
    table: EncodedTable,
    measured: Predictions,
    unseen: Predictions | None,
    upper: Floats | None,
) -> FairnessResult:
    """The verdict on one comparison."""
    gaps, crossed, low, high = np.full((4, max(len(task.bounds), 1)), np.nan)
    coverage = np.zeros(len(gaps))
    for index, (cells, _) in enumerate(task.constraints):
        gaps[index], coverage[index] = cells.gap(measured.predicted, measured.proba), cells.coverage
        if unseen is not None:
            crossed[index], low[index], high[index] = _estimate(cells, unseen)
    bounds = [bound for _, bound in task.bounds] or [np.nan]
    holds = bool(np.all((gaps if upper is None else np.maximum(gaps, upper)) <= bounds))
    for_new_rows = unseen is None or bool(np.all(crossed <= bounds))
    groups, (comparison,) = task.groups, task.comparisons
    return FairnessResult(
        request=task.request,
        gap=task.one_each(gaps),
        holds=holds,
        feasible=holds and for_new_rows and not _small_groups_outside(task, measured),
        coverage=task.one_each(coverage),
        gap_upper_bound=task.one_each(np.full_like(gaps, np.nan) if upper is None else upper),
        cross_fitted_gap=task.one_each(crossed) if unseen else None,
        cross_fitted_interval=(task.one_each(low), task.one_each(high)) if unseen else None,
        groups=_group_table(task, measured),
        pos_label=task.pos_label,
        threshold=None if task.positive is None else task.cutoff.as_threshold(measured.cut),
        fingerprint=net.fingerprint(),
        checksums=storable_checksums(groups, table),
        left_out=tuple(groups.dropped.texts),
        reference=comparison.reference,
        controls=comparison.controls,
        estimated=comparison.estimated,
        incumbent=("frozen" if net.incumbent.frozen else "fitted") if net.incumbent else None,
        call="fit",
        effective_sizes=(effective_size(task.weight), effective_size(task.weight, task.people)),
    )


def _estimate(cells: Cells, unseen: Predictions) -> tuple[float, float, float]:
    """The gap on unseen rows, and the ends of an interval for the population's."""
    if np.isnan(gap := cells.gap(unseen.predicted, unseen.proba)):
        return gap, gap, gap
    noise, most = Noise(cells, unseen.predicted, unseen.proba), np.inf
    if cells.criterion.on_decisions and not cells.groups.estimated:
        most = 1.0
    return gap, min(noise.floor(_TAIL), gap), float(np.clip(noise.ceiling(_TAIL), gap, most))


def _small_groups_outside(task: FairnessTask, measured: Predictions) -> list[str]:
    """A sentence for each bound that groups under ``min_group_size`` miss beyond doubt."""
    found = []
    for cells, bound in task.comparable if task.margin is not None else ():
        if not (small := ~cells.large & (cells.headcounts >= FEWEST_PEOPLE)).any():
            continue
        every = cells.counting(cells.large | small)
        noise = Noise(every, measured.predicted, measured.proba)
        least = noise.floor(_BEYOND_DOUBT)
        if least > max(bound, cells.partial_gap(measured.predicted, measured.proba)):
            clearest = small * (noise.distances - bound) / (noise.errors + 1e-300)
            found.append(
                f"Group {cells.groups.titles[clearest.max(axis=(0, 1)).argmax()]} is under "
                f"min_group_size={task.min_group_size}, so gap_ leaves it out, but with it the gap "
                f"in {task.name(cells)} is beyond doubt over {least:.3g}, which misses "
                f"bound={bound:g}. Lower {advised('min_group_size')} to bound it too."
            )
    return found


def _group_table(task: FairnessTask, measured: Predictions) -> pd.DataFrame:
    if not task.groups.names:
        return pd.DataFrame({"count": [], "counted": []})
    counts = np.rint(task.groups.totals(task.weight > 0)).astype(np.int64)
    columns: dict[str, Any] = {"count": counts, "counted": counts >= max(task.min_group_size, 1)}
    shown = [cells for cells, _ in task.constraints]
    for cells in shown:
        columns["counted"] &= cells.counted.all(axis=(0, 1))
    if task.regression:
        columns |= group_means(task, measured.predicted)
    for cells in [] if task.regression else [task.cells(DemographicParity()), *shown]:
        if isinstance(cells, RateCells):
            values = cells.values(measured.predicted)
            for label, rates in zip(task.classes or (), values, strict=False):
                of = f"[{label}]" if len(values) > 1 else ""
                names = (rate.name + of for rate in cells.criterion.rates)
                columns.update(zip(names, rates, strict=True))
    table = pd.DataFrame(columns, index=task.groups.index())
    if task.people is not None:
        counts = task.groups.headcounts(task.people, task.weight > 0)
    table.iloc[counts < FEWEST_PEOPLE, 2:] = np.nan
    return table


def warn_of_misses(
    task: FairnessTask, result: FairnessResult, measured: Predictions, advice: str
) -> None:
    """Say, in one warning, which bounds were missed, and which the rows cannot support."""
    new = _misses(task, result.cross_fitted_gap, "on rows scored as unseen (cross_fitted_gap_)")
    own = _misses(task, result.gap, "on the training rows")
    if scarce := _scarce_rows(task, measured):
        scarce.append(f"Loosen {advised('bound')}, merge groups or add rows.")
    if apart := bool(own and not new and result.cross_fitted_gap is not None):
        advice = (
            "The bound is met on rows scored as unseen (cross_fitted_gap_), which are closer to "
            "what new rows get: the model scores its own training rows differently. "
        ) + (
            _FREEZE
            if result.incumbent == "fitted"
            else f"To bound those, set {advised('margin')}=None."
        )
    sentences = [*new, *own, *[advice] * (apart or bool(new + own and not scarce)), *scarce]
    if sentences := sentences + _small_groups_outside(task, measured):
        warn(" ".join(sentences), UserWarning if result.feasible else ConvergenceWarning)


def _misses(task: FairnessTask, gaps: Any, where: str) -> list[str]:
    pairs = zip(task.constraints, () if gaps is None else np.ravel(gaps), strict=False)
    undefined = "undefined, as a group's rate is,"
    return [
        f"The gap in {task.name(cells)} is {f'{gap:.4g}' if gap > bound else undefined} {where}"
        f"{coverage_note(cells.coverage)}, which misses bound={bound:g}."
        for (cells, bound), gap in pairs
        if cells.defined and not gap <= bound
    ]


def _scarce_rows(task: FairnessTask, measured: Predictions) -> list[str]:
    """A sentence for each bound that sampling error alone would often break."""
    found = []
    for cells, bound in task.comparable if task.margin is not None else ():
        start = f"The rows cannot support bound={bound:g} on {task.name(cells)} for new people"
        noise = Noise(cells, measured.predicted, measured.proba)
        if not bound and noise.errors.any():
            found.append(f"{start}: any sample has some error.")
        elif bound and ((factors := rows_to_suffice(noise, bound)) > 1).any():
            found.append(f"{start}: {short_of_rows(cells, factors)}.")
    return found


def group_sizes(cells: Cells) -> Floats:
    """The rows of each group, or its people if they are known."""
    groups, people, present = cells.groups, cells.rows.people, cells.weight > 0
    sizes = groups.totals(present) if people is None else groups.headcounts(people, present)
    return sizes.astype(np.float64)


def short_of_rows(cells: Cells, factors: Floats) -> str:
    """Name the groups whose ``group_sizes`` must grow, each by its factor, and to about what."""
    sizes, unit = group_sizes(cells), "rows" if cells.rows.people is None else "people"
    short = [
        f"group {cells.groups.titles[at]} has {sizes[at]:,.0f} {unit} and needs about "
        f"{_round_up(max(sizes[at], 1) * factors[at]):,}"
        for at in np.argsort(-factors)
        if factors[at] > 1
    ]
    return some(short, "; ")


def _round_up(count: float) -> int:
    unit = 10 ** max(int(np.log10(count)) - 1, 0)
    return int(np.ceil(count / unit)) * unit
