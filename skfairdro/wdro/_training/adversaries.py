"""Training on attacked rows, which move freely or only to levels and numbers that can occur."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skfairdro._data.containers import densify
from skfairdro._data.domain import Domain, Observed, extent
from skfairdro._data.encoder import Batch, EncodedTable
from skfairdro._data.points import Points
from skfairdro._models.modules import evaluating
from skfairdro._training.state import TrainingState
from skfairdro._utils.norms import length, steepest, unit
from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro.wdro._ball import allocate
from skfairdro.wdro._losses import as_columns, margins, worst_labels
from skfairdro.wdro._training.penalties import RobustMethod

# Each row tries every level of a column that has this few, and otherwise a shortlist of as many.
_LEVELS_TRIED = 6
_MOST_RANKED = 512  # levels of one column in one batch
_PILOT_ROWS = 2
_CELLS_AT_ONCE = 2**22
_SLACK = 1 + 1e-12  # a step that is as long as the budget is affordable, however it is rounded
_TOP_UPS = 3


class Adversary(RobustMethod):
    """Train on moved rows: each takes the move with the largest loss less a price for its cost.

    The price, the multiplier of the Lagrangian, is solved in each batch to spend the budget.
    """

    def prepare(self, batch: Batch, training: TrainingState) -> Batch:
        assert batch.y is not None and batch.weight is not None
        # The search must not move a normalisation's statistics.
        with evaluating(training.module), torch.no_grad():
            options, distances = self._moves(batch, training)
            options, distances = self._with_other_labels(batch, options, distances, training)
            losses = training.losses(options, training.logits(options)).double().cpu().numpy()
        weight = batch.weight.double().cpu().numpy() / len(batch)
        values = np.nan_to_num(losses.reshape(len(distances), -1).T)
        plan = allocate(values, self.ball.cost(distances.T), weight)
        choice = np.where(training.rng.random(len(batch)) < plan.share, plan.dear, plan.cheap)
        return options[choice * len(batch) + np.arange(len(batch))]

    @property
    def lengths(self) -> Floats:
        """The lengths of the moves that a row is offered, from zero."""
        multiples = [1.0] if self.ball.order == math.inf else [0.5, 1, 2, 4, 8]
        if self.ball.order < 1.5:
            multiples = [1, 4, 16, 64, 256]  # a small share of the rows goes far
        return self.ball.radius * np.array([0, *multiples])

    def _moves(self, batch: Batch, training: TrainingState) -> tuple[Batch, Floats]:
        """The batch unmoved and then moved, and the distances: a copy a row, a row a column."""
        directions = self._directions(batch, float(np.median(self.lengths[1:])), training)
        moves = torch.cat([directions * distance for distance in self.lengths])
        return self.movement.apply(batch.repeat(len(self.lengths)), moves), self.lengths[:, None]

    def _with_other_labels(
        self, batch: Batch, options: Batch, distances: Floats, training: TrainingState
    ) -> tuple[Batch, Floats]:
        """``options`` and their ``distances``, then the unmoved rows with other labels."""
        assert batch.y is not None and options.y is not None
        if self.loss.regression and self.ball.labels_move:
            change = (batch.y - training.logits(batch)).sign() / self.ball.label_cost
            prices = self.lengths[1:]
            labels = [batch.y + change * price for price in prices]
        elif self.relabels:
            labels = [worst_labels(as_columns(training.logits(batch), False), batch.y)]
            prices = np.array([self.ball.label_cost])
        else:
            return options, distances
        rows = np.append(np.arange(len(options)), np.tile(np.arange(len(batch)), len(labels)))
        distances = np.vstack([distances, prices[:, None].repeat(distances.shape[1], axis=1)])
        return replace(options[rows], y=torch.cat([options.y, *labels])), distances

    def _directions(self, batch: Batch, distance: float, training: TrainingState) -> Tensor:
        """Two steps of ascent on the sphere of radius ``distance``."""
        directions = self.no_moves(batch)
        for _ in range(2):
            gradients = self.gradients(batch, distance * directions, training, keep=False)[1]
            directions = unit(directions + steepest(gradients, self.ball.norm), self.ball.norm)
        return directions


def affordable_changes(
    gains: Floats, cost: Floats, budgets: Floats, norm: float
) -> tuple[Mask, Mask]:
    """Which columns each row changes: greedily by gain per cost, and the best single one.

    ``gains`` has a row for each of ``budgets`` and a column for each ``cost``.
    """
    useful, rows = (gains > 0) & (cost <= budgets[:, None] * _SLACK), np.arange(len(gains))
    best = np.where(useful, gains, 0).argmax(axis=1)
    single = useful & (np.arange(len(cost)) == best[:, None])
    if norm == math.inf:
        return useful, single
    left, prices, greedy = (budgets * _SLACK) ** norm, cost**norm, np.zeros_like(useful)
    for column in np.argsort(-gains / prices, axis=1).T:
        greedy[rows, column] = bought = useful[rows, column] & (prices[column] <= left)
        left = left - bought * prices[column]
    return greedy, single


def ascend(
    points: Points, rows: Indices, start: Floats, gradients: Floats, budgets: Floats, norm: float
) -> Floats:
    """From ``start``, whose levels may have changed, move the numbers with the budget that is left.

    The steepest move is cut back to allowed values. What that saves goes to one column at a time.
    """
    k, own = points.n_numeric, points.own[rows]
    if not k:
        return start
    units = np.sign(gradients) * points.domain.movement.scale * _SLACK

    def allowed(sizes: Floats) -> Floats:
        """The allowed points that are at most ``sizes`` along the gradient in each column."""
        return points.towards(rows, np.hstack([own[:, :k] + sizes * units, start[:, k:]]))

    def spare(at: Floats) -> Floats:
        return np.maximum(budgets**norm - (points.steps(rows, at) ** norm).sum(axis=1), 0)[:, None]

    if norm == math.inf:
        return allowed(budgets[:, None])
    left = spare(start) ** (1 / norm)
    free = points.steps(rows, allowed(left))[:, :k] > 0
    found, each = allowed(left * np.abs(steepest(gradients * free, norm))), np.arange(len(rows))
    for _ in range(min(k - 1, _TOP_UPS)):
        sizes = points.steps(rows, found)[:, :k]
        further = allowed((spare(found) + sizes**norm) ** (1 / norm))
        gains = np.abs(gradients) * (points.steps(rows, further)[:, :k] - sizes)
        column = gains.argmax(axis=1)
        found[each, column] = further[each, column]
    return found


class TrainingDomain:
    """The ``domain`` of the rows that a net is trained on, and of no others.

    Its levels are those with a code of their own. A cell with the code for rare and unseen levels
    may be a missing one, and so it stays. ``columns`` are the places in a batch's codes of the
    categorical columns that move, and ``first_codes`` the codes of their first levels.
    """

    def __init__(self, table: EncodedTable, domain: Domain) -> None:
        self.table, self.domain, encoder = table, domain, table.encoder
        self.columns = np.searchsorted(encoder.categorical, domain.positions[domain.n_numeric :])
        self.first_codes = encoder.first_codes[self.columns] + 1  # past the code for rare levels

    def points(self, batch: Batch) -> Points:
        """The rows of an unmoved batch. They have no container to be written to."""
        domain = self.domain
        values = densify(self.table.values[batch.rows][:, domain.movement.columns])
        levels = self.table.codes[batch.rows][:, self.columns] - self.first_codes
        coded = (levels >= 0) & (levels <= domain.high[domain.n_numeric :])
        own = np.hstack([values, np.where(coded, levels, np.nan)])
        width = np.full(own.shape[1], 8)
        return Points(None, domain, [], own, domain.low, domain.high, width, domain.levels, [])

    def moved(self, batch: Batch, rows: Indices, points: Floats) -> Batch:
        """Some ``rows`` of ``batch``, at ``points``. A cell stays where a point is NaN."""
        batch, encoder, columns = batch[rows], self.table.encoder, self.domain.movement.columns
        values = (points[:, : len(columns)] - encoder.center[columns]) / encoder.scale[columns]
        codes = points[:, len(columns) :] + self.first_codes
        return replace(
            batch,
            numeric=_written(batch.numeric, columns, values),
            codes=_written(batch.codes, self.columns, codes),
        )


def _written(cells: torch.Tensor, columns: Indices, values: Floats) -> torch.Tensor:
    places = torch.tensor(columns, device=cells.device)
    stays = torch.from_numpy(np.isnan(values)).to(cells.device)
    new = torch.from_numpy(np.where(np.isnan(values), 0, values)).to(cells)
    return cells.index_copy(1, places, torch.where(stays, cells[:, places], new))


@dataclass(eq=False)
class DomainAdversary(Adversary):
    """An adversary whose rows stay in the domain, and whose search does too.

    At each of some distances a row has up to three options: numeric moves alone, and with either
    several changes of level or the best single one. Each is priced at its own length.
    """

    domain_parameters: tuple[Any, Any, Any]  # feature_scale, category_cost and feature_range
    integer: Mask  # which numeric columns have an integer dtype
    feature_direction: Any = None

    def start(self, training: TrainingState) -> None:
        table, weight, encoder = training.table, training.weight, training.table.encoder
        levels = [[level for level in each if level is not None] for each in encoder.levels]
        values = table.values if weight.all() else table.values[np.flatnonzero(weight)]
        observed = Observed(*extent(values), self.integer, encoder.categorical, levels)
        domain = Domain.resolve(encoder, *self.domain_parameters, observed, self.feature_direction)
        self.allowed = TrainingDomain(table, domain)
        self.budgets = np.union1d(self.lengths[1:], self._step_lengths())
        sizes = np.array([len(each) for each in domain.levels])
        self.changing = np.flatnonzero((domain.cost <= self.budgets[-1]) & (sizes > 1))

    def _step_lengths(self) -> Floats:
        """Lengths of moves that cannot be shortened, on which a small share of the rows can go."""
        domain = self.allowed.domain
        whole = 1 / domain.movement.scale[domain.whole[: domain.n_numeric]]
        steps, cost = np.append(whole, domain.cost), np.sort(domain.cost)
        if self.ball.order == math.inf or not len(steps):
            return np.zeros(0)
        several = [length(cost[:n], self.ball.norm) for n in (2, len(cost)) if len(cost)]
        return np.append(np.quantile(steps, [0, 0.5, 1], method="lower"), several)

    def _moves(self, batch: Batch, training: TrainingState) -> tuple[Batch, Floats]:
        points = self.allowed.points(batch)
        moved, budgets = self._search(batch, points, training)
        moved = np.vstack([points.own, moved])
        rows = np.arange(len(moved)) % len(batch)
        # Rounding must not put a move that is as long as the radius out of reach.
        budgets = np.append(np.zeros(len(batch)), budgets)
        distances = np.minimum(points.distances(rows, moved, self.ball.norm), budgets)
        return self.allowed.moved(batch, rows, moved), distances.reshape(-1, len(batch))

    def _search(
        self, batch: Batch, points: Points, training: TrainingState
    ) -> tuple[Floats, Floats]:
        """Points for all the rows, then for all again, and the distance that each could spend."""
        k, everyone, norm = points.n_numeric, np.arange(len(batch)), self.ball.norm
        rows, budgets = np.tile(everyone, len(self.budgets)), self.budgets.repeat(len(batch))
        if not len(self.changing):
            gradients = self._gradients(batch, points, points.own, training)
            return ascend(points, rows, points.own[rows], gradients[rows], budgets, norm), budgets
        changed, gains = self._worst_levels(batch, points, training)
        choices = affordable_changes(gains[rows], points.domain.cost, budgets, norm)
        masks = choices[: len(self.changing)]  # for one column the two are the same
        starts = np.tile(points.own[rows], (len(masks), 1))
        rows, budgets = np.tile(rows, len(masks)), np.tile(budgets, len(masks))
        chosen = np.vstack(masks)
        starts[:, k:] = np.where(chosen, changed[rows], starts[:, k:])
        if not k:
            return starts, budgets
        # After a change of level the numbers may do harm in another direction.
        best, after = gains.argmax(axis=1), points.own.copy()
        after[everyone, k + best] = changed[everyone, best]
        before, later = (self._gradients(batch, points, at, training) for at in (points.own, after))
        plain = slice(len(batch) * len(self.budgets))
        gradients = np.where(chosen.any(axis=1, keepdims=True), later[rows], before[rows])
        starts = np.vstack([points.own[rows[plain]], starts])
        gradients = np.vstack([before[rows[plain]], gradients])
        rows, budgets = np.append(rows[plain], rows), np.append(budgets[plain], budgets)
        return ascend(points, rows, starts, gradients, budgets, norm), budgets

    def _gradients(
        self, batch: Batch, points: Points, at: Floats, training: TrainingState
    ) -> Floats:
        """The direction of each row's numeric moves: its gradients at ``at`` and a step further."""
        everyone, total = np.arange(len(batch)), np.zeros((len(batch), points.n_numeric))
        middle = np.full(len(batch), np.median(self.budgets))
        reach = length(
            np.c_[middle, points.distances(everyone, at, self.ball.norm)], self.ball.norm
        )
        for step in range(2 if points.n_numeric else 0):
            there = ascend(points, everyone, at, total, reach, self.ball.norm) if step else at
            moved = self.allowed.moved(batch, everyone, there)
            gradients = self.gradients(moved, self.no_moves(moved), training, keep=False)[1]
            total += unit(np.nan_to_num(gradients.double().cpu().numpy(), posinf=0, neginf=0), 2)
        return total

    def _worst_levels(
        self, batch: Batch, points: Points, training: TrainingState
    ) -> tuple[Floats, Floats]:
        """For each row and categorical column, the level that does most harm, and how much.

        All of a row's changes pull the way of its worst one, so that they add up.
        """
        assert batch.y is not None
        everyone, own = np.arange(len(batch)), points.own[:, points.n_numeric :]
        outputs = self._outputs(batch, training)
        pull = self._scores(outputs, batch.y)[1]
        lists = [self._shortlist(batch, j, pull, training) for j in self.changing.tolist()]
        columns, levels = self.changing.repeat([len(each) for each in lists]), np.vstack(lists)
        tried = self._try(batch, everyone, columns[:, None], levels, training)
        tried = np.where(np.isnan(own.T[columns])[..., None], outputs, tried)
        scores = self._scores(tried.reshape(levels.size, -1), batch.y.repeat(len(levels)))[0]
        worst = scores.reshape(levels.shape).argmax(axis=0)
        rises = ((tried - outputs) * self._scores(tried[worst, everyone], batch.y)[1]).sum(axis=-1)
        changed, gains = own.copy(), np.zeros(own.shape)
        for j in self.changing:
            best = np.where((columns == j)[:, None], rises, -np.inf).argmax(axis=0)
            gains[:, j] = np.maximum(rises[best, everyone], 0)
            changed[:, j] = np.where(gains[:, j] > 0, levels[best, everyone], own[:, j])
        return changed, gains

    def _shortlist(self, batch: Batch, j: int, pull: Floats, training: TrainingState) -> Indices:
        """Levels of column j to try, with a column for each row of the batch.

        Many levels are ranked by their outputs in a few rows. A row tries the three that would
        harm it most, the one at the other end, and two at random.
        """
        n_levels, rng = len(self.allowed.domain.levels[j]), training.rng
        if n_levels <= _LEVELS_TRIED:
            return np.arange(n_levels)[:, None].repeat(len(batch), axis=1)
        ranked = rng.permutation(n_levels)[:_MOST_RANKED]
        pilots = rng.integers(len(batch), size=_PILOT_ROWS)
        effects = self._try(batch, pilots, np.array(j), ranked[:, None], training).mean(axis=1)
        order = np.argpartition(-pull @ effects.T, [2, len(ranked) - 1], axis=1)
        drawn = rng.integers(n_levels, size=(_LEVELS_TRIED - 4, len(batch)))
        return np.vstack([ranked[order[:, [0, 1, 2, -1]].T], drawn])

    def _try(
        self,
        batch: Batch,
        rows: Indices,
        columns: Indices,
        levels: Indices,
        training: TrainingState,
    ) -> Floats:
        """The outputs of ``rows`` with one of ``columns`` at ``levels``. The three broadcast."""
        parts, k = np.broadcast_arrays(rows, columns, levels), self.allowed.domain.n_numeric
        rows, columns, levels = (part.ravel() for part in parts)
        size, found = _CELLS_AT_ONCE // (batch.numeric.shape[1] + batch.n_levels) + 1, []
        for some in np.split(np.arange(len(rows)), range(size, len(rows), size)):
            changes = np.full((len(some), len(self.allowed.domain.names)), np.nan)
            changes[np.arange(len(some)), k + columns[some]] = levels[some]
            found.append(self._outputs(self.allowed.moved(batch, rows[some], changes), training))
        return np.vstack(found).reshape(*parts[0].shape, -1)

    def _outputs(self, batch: Batch, training: TrainingState) -> Floats:
        return as_columns(training.logits(batch), self.loss.regression).double().cpu().numpy()

    @torch.enable_grad()
    def _scores(self, outputs: Floats, y: torch.Tensor) -> tuple[Floats, Floats]:
        """Each row's score, and its gradient in the outputs."""
        tracked = torch.tensor(outputs, requires_grad=True)
        scores = self.loss.score(margins(tracked, y.cpu()))
        return scores.detach().numpy(), torch.autograd.grad(scores.sum(), tracked)[0].numpy()
