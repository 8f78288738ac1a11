"""What the first fit decides about a curves net: its points, its parts and their priors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from skfairdro._data.encoder import EncodedTable
from skfairdro._utils.types import Floats, Indices
from skfairdro.networks._architecture import FirstFit
from skfairdro.networks._curves import evidence as ev
from skfairdro.networks._curves.knots import (
    MOST_CURVED,
    N_KNOTS,
    N_SPIKES,
    ColumnKnots,
    among_knots,
    among_spikes,
    largest,
    place_knots,
)
from skfairdro.networks._curves.layers import clipped

_MOST_ROWS, _MOST_CELLS = 50_000, 2**21
_MOST_SPIKED = 6
_MOST_CLASSES = 3  # that are weighed, each against the rest
_SPIKE_GAIN = 2.0
# Where the evidence is partial: later chunks or other classes may need a column after all.
_OPEN_MIND = 0.03


def lay_out(fit: FirstFit, spikes_allowed: bool) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The entries that a curves net adds to its spec, and the values of its stem's buffers."""
    encoder = fit.table.encoder
    n_columns, wide = len(encoder.numeric), encoder.compact
    rows = sample_rows(fit.table, np.flatnonzero(fit.weight))
    table, weight = fit.table[rows], fit.weight[rows] / fit.weight[rows].mean()
    if fit.memberships:
        targets, binary = [shares[rows] for shares in fit.memberships], True
    else:
        targets, binary = _targets(fit.y[rows], weight, fit.n_classes), fit.n_classes > 0
    points = [] if wide else knots_by_column(table)
    # Two values need no more than a line. A stream's column may have none yet.
    n_knots = np.array([len(np.unique(own.knots)) for own in points])
    curved = np.flatnonzero((n_knots > 2) | (fit.stream & (n_knots == 1)))
    spiked = np.flatnonzero(
        [spikes_allowed and len(own.spikes) and not fit.signs[j] for j, own in enumerate(points)]
    )
    lines, terms = _terms(table, points, curved, spiked)
    found = [ev.weigh_terms(lines, terms, y, weight, binary) for y in targets]
    variance, gain = np.mean(found, axis=0).reshape(-1, 2).T
    if fit.cautious:
        beyond_chance = gain > np.log(len(gain) + 1)
        variance, gain = variance * beyond_chance, gain * beyond_chance
    if fit.stream or fit.n_classes > _MOST_CLASSES:
        variance = np.maximum(variance, _OPEN_MIND)
    edges = np.cumsum([len(encoder.categorical), len(curved)])
    (of_levels, of_curves, of_spikes), gains = np.split(variance, edges), np.split(gain, edges)
    curves = largest(gains[1], MOST_CURVED)
    spikes = largest(gains[2], _MOST_SPIKED, _SPIKE_GAIN)
    spec = {
        "n_columns": n_columns,
        "wide": wide,
        "curved": curved[curves].tolist(),
        "spiked": spiked[spikes].tolist(),
        "monotone": [[j, int(fit.signs[j])] for j in np.flatnonzero(fit.signs).tolist()],
        "n_rows": int(np.count_nonzero(fit.weight)),
        "base_score": ev.base_score(targets[0], weight, True) if fit.n_classes == 2 else 0.0,
        "variances": {
            "levels": of_levels.tolist(),
            "increments": of_curves[curves].tolist(),
            "heights": of_spikes[spikes].tolist(),
            "lines": _line_variance(table, targets, weight, binary) if wide else 0.0,
        },
    }
    owners = {"passed": spec["curved"], "spikes": spec["spiked"], "half_widths": spec["spiked"]}
    parts = {name: _stack(points, name, owners.get(name)) for name in ColumnKnots._fields}
    return spec, {f"stem.{name}": part for name, part in parts.items() if len(part)}


def knots_by_column(table: EncodedTable) -> list[ColumnKnots]:
    """The points of each numeric column, in encoded units."""
    batch = table.batch()
    values = batch.numeric[:, : len(table.encoder.numeric)].numpy()
    present = np.ones(values.shape, bool) if batch.missing is None else ~batch.missing.numpy()
    columns, crowded = zip(values.T, present.T, strict=True), values.shape[1] > MOST_CURVED
    return [place_knots(column[known], crowded) for column, known in columns]


def sample_rows(table: EncodedTable, rows: Indices) -> Indices:
    """As many of ``rows`` as it takes to place the points, from all over the table."""
    encoder = table.encoder
    width = len(encoder.categorical) + (1 if encoder.compact else encoder.n_numeric_inputs)
    most = min(_MOST_ROWS, max(_MOST_CELLS // width, 4096))
    if len(rows) <= most:
        return rows
    return np.sort(np.random.default_rng(0).choice(rows, most, replace=False))


def _targets(y: Floats, weight: Floats, n_classes: int) -> list[Floats]:
    if not n_classes:
        centred = y - np.average(y, weights=weight)
        return [centred / (np.sqrt(np.average(centred**2, weights=weight)) or 1.0)]
    commonest = np.argsort(-np.bincount(y, weight, n_classes), kind="stable")[:_MOST_CLASSES]
    return [(y == label).astype(np.float64) for label in ([1] if n_classes == 2 else commonest)]


def _stack(points: list[ColumnKnots], name: str, columns: Any = None) -> Tensor:
    chosen = points if columns is None else [points[j] for j in columns]
    return torch.tensor(np.array([getattr(own, name) for own in chosen]), dtype=torch.float32)


def _terms(
    table: EncodedTable, points: list[ColumnKnots], curved: Indices, spiked: Indices
) -> tuple[Floats, list[ev.Term]]:
    """The normal scores and indicators; and terms for the levels, the curves and the spikes."""
    terms = [ev.level_term(codes - codes.min()) for codes in table.codes.T.astype(np.intp)]
    if not points:
        return np.empty((len(table), 0)), terms
    numeric = table.batch(dtype=torch.float32).numeric
    below, share = map(_by_column, among_knots(numeric[:, : len(points)], _stack(points, "knots")))
    scores = _stack(points, "scores").numpy().ravel()
    lines = np.vstack(
        [scores[below] + share * np.diff(scores)[below], numeric[:, len(points) :].T.numpy()]
    )
    terms += [ev.curve_term(below[j] % N_KNOTS, share[j].astype(np.float64)) for j in curved]
    if len(spiked):
        hats = _stack(points, "spikes", spiked), _stack(points, "half_widths", spiked)
        nearest, height = map(_by_column, among_spikes(numeric[:, spiked], *hats))
        terms += map(ev.level_term, nearest % N_SPIKES, height.round())
    return lines.T, terms


def _by_column(values: Tensor) -> Any:
    return values.T.contiguous().numpy()


def _line_variance(
    table: EncodedTable, targets: list[Floats], weight: Floats, binary: bool
) -> float:
    """One variance for the slopes of a wide table, each taken as if it were alone."""
    starts = (np.full(len(y), ev.base_score(y, weight, binary)) for y in targets)
    pairs = [ev.residuals(s, y, weight, binary) for s, y in zip(starts, targets, strict=True)]
    residual, curvature = torch.tensor(np.array(pairs)).permute(1, 2, 0)
    sums = torch.zeros(2, table.encoder.n_numeric_inputs, len(targets), dtype=torch.float64)
    for chunk in table.chunks(keep_sparse=True):
        scores = clipped(table.batch(chunk, keep_sparse=True).numeric).t()
        sums[0] += scores @ residual[chunk]
        sums[1] += (scores * scores) @ curvature[chunk]
    used = sums[1].ravel() > 0
    return ev.weigh(*sums.flatten(1)[:, used].numpy())[1].variance
