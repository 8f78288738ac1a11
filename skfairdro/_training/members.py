"""Priors that follow how a net's members do on rows that each of them leaves out."""

import math

import numpy as np
import torch
from torch import Tensor

from skfairdro._data.encoder import Batch
from skfairdro._training.losses import Loss
from skfairdro._training.state import TrainingMethod, TrainingState
from skfairdro._utils.types import Indices

_FOLDS = 8
_WATCHED_SHARE = 0.7  # of the epochs; after that the members learn those rows too, if they may
_STEPS_BETWEEN = 10
_FEWEST_ROWS, _MOST_ROWS = 200, 40_000
_UNWATCHED, _MILD, _MOST = 10.0, 3.0, 300.0
_OVERCONFIDENT = 0.95
# Shares of the gain over a constant: one check is noisy, so a slight loss must be seen in several.
_LOST_SHARE, _SLIGHT_SHARE, _CHECKS_IN_A_ROW = 0.15, 0.03, 4
_FACTORS = (0, 0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.9, 1, 1.1, 1.25)


def random_folds(n_rows: int, people: Indices | None, n_folds: int, seed: int) -> Indices:
    """A fold for each row, which is the same for all the rows of one person."""
    people = np.arange(n_rows) if people is None else np.unique(people, return_inverse=True)[1]
    return np.random.default_rng([seed, 1]).permutation(people.max() + 1)[people] % n_folds


class OutOfBag(TrainingMethod):
    """Sets the restraint of the priors, from one.

    It rises while the members are overconfident on their left-out rows, and falls while they are
    timid. Some tables reward a net that learns rows by heart, so it rises far only once the members
    have lost some of what they had gained there, even when their confidence is corrected.
    That leaves little but the additive model.

    A stream, a tiny table and a fit that continues another have no such rows, and keep a constant.
    """

    key = "OutOfBag"

    def start(self, training: TrainingState) -> None:
        n_rows, schedule = len(training.table), training.schedule
        can_watch = n_rows >= _FEWEST_ROWS and schedule.steps_before is None
        self.state.setdefault("watching", can_watch and bool(training.priors))
        self.state.setdefault("restraint", 1.0 if self.state["watching"] else _UNWATCHED)
        folds = training.left_out
        if folds is None:
            folds = random_folds(n_rows, training.people, _FOLDS, training.net.seed)
        self._folds = folds.astype(np.uint8)
        self._members = np.arange(training.architecture.n_members, dtype=np.uint8)[:, None]
        self._every = math.ceil(_STEPS_BETWEEN / schedule.steps_per_epoch)
        self._last = int(_WATCHED_SHARE * training.n_epochs)
        # Few checks must each move further.
        self._factor = 2 ** float(np.clip(16 * self._every / max(self._last, 1), 1, 3))
        self._seen: list[tuple[Tensor, Batch]] = []
        training.restrain(self.state["restraint"])

    def member_weights(
        self, batch: Batch, logits: Tensor, training: TrainingState
    ) -> Tensor | None:
        if not self.state["watching"] or training.epoch >= self._last:
            return None
        checked = (training.epoch + 1) % self._every == 0
        if checked and len(self._seen) * len(batch) < _MOST_ROWS:
            self._seen.append((logits, batch))
        return torch.from_numpy(self._folds[batch.rows] != self._members).to(logits)

    def end_epoch(self, training: TrainingState) -> None:
        seen, self._seen = self._seen, []
        if not seen:
            return
        each = torch.cat([logits for logits, _ in seen], dim=1)
        y, weight = (torch.cat([getattr(b, name) for _, b in seen]) for name in ("y", "weight"))
        folds = self._folds[np.concatenate([batch.rows for _, batch in seen])].astype(np.intp)
        rows = np.flatnonzero((folds < len(each)) & (weight > 0).cpu().numpy())
        if not len(rows):
            return
        left_out, learnt = (
            _rescaled_losses(training.loss, each[member % len(each), rows], y[rows], weight[rows])
            for member in (folds[rows], folds[rows] + 1)
        )
        self._adjust(left_out, learnt)
        training.restrain(self.state["restraint"])

    def _adjust(self, left_out: np.ndarray, learnt: np.ndarray) -> None:
        state, loss = self.state, float(left_out.min())
        best = state["best"] = min(state.get("best", math.inf), loss)
        gain = left_out[0] - best
        state["worse"] = state.get("worse", 0) + 1 if loss - best > _SLIGHT_SHARE * gain else 0
        lost = loss - best > _LOST_SHARE * gain or state["worse"] >= _CHECKS_IN_A_ROW
        state["overfits"] = bool(state.get("overfits") or lost or not left_out.argmin())
        factor = _FACTORS[left_out.argmin()]
        # A bound distorts the logits of the rows that a member has learnt just as much.
        if factor < _OVERCONFIDENT * min(_FACTORS[learnt.argmin()], 1):
            most = _MOST if state["overfits"] else _MILD
            state["restraint"] = min(state["restraint"] * self._factor, most)
        elif factor > 1:
            state["restraint"] = max(state["restraint"] / math.sqrt(self._factor), 1.0)

    def finish(self, training: TrainingState) -> None:
        self.state["watching"] = False


def _rescaled_losses(loss: Loss, logits: Tensor, y: Tensor, weight: Tensor) -> np.ndarray:
    """The mean loss when the logits' distance from the best constant is scaled by each factor."""
    constant = loss.best_constant(logits, y, weight)
    totals = [loss.rows(constant + f * (logits - constant), y).dot(weight) for f in _FACTORS]
    return (torch.stack(totals) / weight.sum()).cpu().numpy()
