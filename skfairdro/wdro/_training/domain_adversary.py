"""Adversarial training on rows that can occur: other levels, and numbers within their ranges."""

import math
from dataclasses import replace

import numpy as np
import torch

from skfairdro._data.batch import Batch
from skfairdro._data.movement import Movement
from skfairdro._data.points import Points
from skfairdro._training.state import TrainingState
from skfairdro._utils.norms import length, unit
from skfairdro._utils.types import Floats, Indices
from skfairdro.wdro._ball import Ball
from skfairdro.wdro._losses import MarginLoss, as_columns, margins
from skfairdro.wdro._training.allowed import DomainRequest, TrainingDomain
from skfairdro.wdro._training.methods import Adversary
from skfairdro.wdro._training.spending import affordable_changes, ascend

# Each row tries every level of a column that has this few, and otherwise a shortlist of as many.
_LEVELS_TRIED = 6
_MOST_RANKED = 512  # levels of one column in one batch
_PILOT_ROWS = 2
_CELLS_AT_ONCE = 2**22


class DomainAdversary(Adversary):
    """An adversary whose rows stay in the domain, and whose search does too.

    At each of some distances a row has up to three options: numeric moves alone, and with either
    several changes of level or the best single one. Each is priced at its own length.
    """

    def __init__(
        self, ball: Ball, movement: Movement, loss: MarginLoss, asked: DomainRequest
    ) -> None:
        super().__init__(ball, movement, loss)
        self.asked = asked

    def start(self, training: TrainingState) -> None:
        self.allowed = TrainingDomain.of(training.table, training.weight, self.asked)
        self.ladder = np.union1d(self.rungs[1:], self._jumps())
        cost, sizes = self.allowed.domain.cost, map(len, self.allowed.domain.levels)
        self.changing = np.flatnonzero((cost <= self.ladder[-1]) & (np.array([*sizes]) > 1))

    def _jumps(self) -> Floats:
        """Lengths of moves that cannot be shortened, on which a small share of the rows can go."""
        domain = self.allowed.domain
        whole = 1 / domain.movement.scale[domain.whole[: domain.n_numeric]]
        steps, cost = np.append(whole, domain.cost), np.sort(domain.cost)
        if self.ball.order == math.inf or not len(steps):
            return np.zeros(0)
        several = [length(cost[:n], self.ball.norm) for n in (2, len(cost)) if len(cost)]
        return np.append(np.quantile(steps, [0, 0.5, 1], method="lower"), several)

    def _options(self, batch: Batch, training: TrainingState) -> tuple[Batch, Floats]:
        """The options of each row, and their distances: an option a row, a row a column."""
        assert batch.y is not None
        points, everyone = self.allowed.points(batch), np.arange(len(batch))
        moved, budgets = self._moves(batch, points, training)
        labels, prices = self._other_labels(batch, training)
        moved = np.vstack([points.own, moved, *[points.own] * len(labels)])
        rows, n_moves = np.tile(everyone, len(moved) // len(batch)), 1 + len(budgets) // len(batch)
        distances = points.distances(rows, moved, self.ball.norm).reshape(-1, len(batch))
        # Rounding must not put a move that is as long as the radius out of reach.
        distances[1:n_moves] = np.minimum(distances[1:n_moves], budgets.reshape(-1, len(batch)))
        distances[n_moves:] = prices[:, None]
        y = torch.cat([batch.y.repeat(n_moves), *labels])
        return replace(self.allowed.moved(batch, rows, moved), y=y), distances

    def _moves(
        self, batch: Batch, points: Points, training: TrainingState
    ) -> tuple[Floats, Floats]:
        """Points for all the rows, then for all again, and the distance that each could spend."""
        k, everyone = points.n_numeric, np.arange(len(batch))
        rows, budgets = np.tile(everyone, len(self.ladder)), self.ladder.repeat(len(batch))
        if not len(self.changing):
            gradients = self._gradients(batch, points, points.own, training)
            return self._ascend(points, rows, points.own[rows], gradients[rows], budgets), budgets
        changed, gains = self._worst_levels(batch, points, training)
        choices = affordable_changes(gains[rows], points.domain.cost, budgets, self.ball.norm)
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
        plain = slice(len(batch) * len(self.ladder))
        gradients = np.where(chosen.any(axis=1, keepdims=True), later[rows], before[rows])
        starts = np.vstack([points.own[rows[plain]], starts])
        gradients = np.vstack([before[rows[plain]], gradients])
        rows, budgets = np.append(rows[plain], rows), np.append(budgets[plain], budgets)
        return self._ascend(points, rows, starts, gradients, budgets), budgets

    def _ascend(
        self, points: Points, rows: Indices, starts: Floats, gradients: Floats, budgets: Floats
    ) -> Floats:
        if not points.n_numeric:
            return starts
        return ascend(points, rows, starts, gradients, budgets, self.ball.norm)

    def _gradients(
        self, batch: Batch, points: Points, at: Floats, training: TrainingState
    ) -> Floats:
        """The direction of each row's numeric moves: its gradients at ``at`` and a step further."""
        everyone, total = np.arange(len(batch)), np.zeros((len(batch), points.n_numeric))
        middle = np.full(len(batch), np.median(self.ladder))
        reach = length(
            np.c_[middle, points.distances(everyone, at, self.ball.norm)], self.ball.norm
        )
        for step in range(2 if points.n_numeric else 0):
            there = self._ascend(points, everyone, at, total, reach) if step else at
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
        with torch.no_grad():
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

    @torch.no_grad()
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
