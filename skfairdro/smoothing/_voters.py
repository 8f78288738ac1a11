"""Votes of any estimator or torch net: as it predicts, or faster where its layers are known."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skfairdro._data.containers import slices
from skfairdro._data.encoder import Batch, ColumnEncoder, EncodedTable
from skfairdro._data.labels import class_indices
from skfairdro._data.movement import MovableRows, Movement
from skfairdro._data.screening import unscreened
from skfairdro._estimator.correction.checks import own_cut
from skfairdro._models.incumbent import ScoredTable
from skfairdro._models.modules import predict_logits, tensor_options
from skfairdro._models.net import FittedNet
from skfairdro._models.probe import BlackBox
from skfairdro._models.stack import ModelStack
from skfairdro._utils.types import Array, Floats, Indices, Mask, Model
from skfairdro._verify import as_relu_layers
from skfairdro.networks._architecture import as_logits, is_altered
from skfairdro.networks._build import architecture_of
from skfairdro.networks._curves.architecture import Curves
from skfairdro.networks._curves.layers import CurveLayer, Members
from skfairdro.networks._tabular import ClippedLayer, InputLayer
from skfairdro.smoothing._noise import NoiseDraws, NoiseUse
from skfairdro.smoothing._scores import median_logit, shares_where_certain
from skfairdro.smoothing._voting import Counts, Voter

_CELLS_AT_ONCE = 2**20
_CELLS_IN_CACHE = 2**17
_FAINT_NOISE = 1e-3
_FAR_ROW = 1e4
_FEWEST_ROUNDINGS = 64
_NO_OPS = (nn.Flatten, nn.Dropout, nn.Identity)


def _noisy_copies(
    read: MovableRows, active: Indices, draws: Floats
) -> Iterator[tuple[Indices, Any]]:
    """For some of ``active`` at a time, each row's position once a draw, and the rows so moved."""
    size = max(1, _CELLS_AT_ONCE // (len(draws) * max(read.X.shape[1], 32)))
    for part in slices(len(active), size):
        copies = active[part].repeat(len(draws))
        yield copies, read.noisy(copies, np.tile(draws, (len(active[part]), 1)))


def _tally(votes: Array, n_classes: int) -> Counts:
    """Each row's votes by class, from the class index of each of its draws."""
    cells = votes + n_classes * np.arange(len(votes))[:, None]
    return np.bincount(cells.ravel(), minlength=len(votes) * n_classes).reshape(-1, n_classes)


class EstimatorVoter(Voter):
    """Counts the answers of ``estimator.predict``."""

    def __init__(self, estimator: Model, classes: Array) -> None:
        self.estimator, self.classes, self.n_classes = estimator, classes, len(classes)
        ours = ModelStack.of(estimator).deciding_net
        self.cut = ours.cut if ours else own_cut(estimator, classes.tolist())

    def count(self, read: MovableRows, active: Indices, draws: Floats) -> Counts:
        with unscreened():
            labels = (self.estimator.predict(X) for _, X in _noisy_copies(read, active, draws))
            votes = [class_indices(each, self.classes, "predict") for each in labels]
        return _tally(np.concatenate(votes).reshape(len(active), -1), self.n_classes)

    def poll(self, read: MovableRows, active: Indices, draws: Floats) -> tuple[Counts, Array]:
        counts = self.count(read, active, draws)
        box = BlackBox(self.estimator, self.estimator, False, "probability")
        own = class_indices(getattr(self.estimator, "classes_", self.classes), self.classes)
        logits = np.full((len(active) * len(draws), self.n_classes), -np.inf)
        copies = _noisy_copies(read, active, draws)
        logits[:, own] = np.concatenate([box.scores(X) for _, X in copies])
        return counts, as_logits(logits.reshape(len(active), len(draws), -1).transpose(0, 2, 1))

    def summary(self, logits: Array, counts: Counts) -> Floats:
        return shares_where_certain(super().summary(logits, counts), counts, self.cut)


class NetVoter(Voter):
    """Runs any module on the noisy copies of one row at a time.

    Products thus have shapes that do not depend on the other rows, and so has their rounding.
    """

    def __init__(self, module: nn.Module, movement: Movement, n_classes: int, cut: float) -> None:
        self.module, self.movement, self.n_classes, self.cut = module, movement, n_classes, cut

    def logits(self, read: Any, active: Indices, draws: Floats) -> Iterator[Array]:
        """The net's outputs as (rows, outputs, draws), for some of ``active`` at a time."""
        options = tensor_options(self.module)
        moves = self.movement.on_inputs(draws, read.encoder.n_numeric_inputs)
        shifts = torch.from_numpy(moves).to(options["device"])
        for row in active:
            batch = read.batch([row], device=options["device"])
            numeric = _noisy_inputs(batch, shifts, options["dtype"])
            codes = batch.codes.repeat(len(draws), 1)
            noisy = Batch(numeric, codes, batch.n_levels, np.full(len(draws), row))
            with torch.no_grad():
                logits = architecture_of(self.module).forward(noisy)
            yield logits.reshape(len(draws), -1).T[None].double().cpu().numpy()

    def count(self, read: Any, active: Indices, draws: Floats) -> Counts:
        return self._votes(self.logits(read, active, draws), read, active, draws)

    def poll(self, read: Any, active: Indices, draws: Floats) -> tuple[Counts, Array]:
        parts = [part.copy() for part in self.logits(read, active, draws)]  # buffers are reused
        logits = np.concatenate(parts)
        counts = self._votes(parts, read, active, draws)
        return counts, _binary_logit(logits) if self.n_classes == 2 else logits

    def _votes(self, parts: Iterable[Array], read: Any, active: Indices, draws: Floats) -> Counts:
        """The votes in the ``parts`` that ``logits`` gave for the other arguments."""
        return _tally(np.concatenate(list(map(self._winners, parts))), self.n_classes)

    def deciding_logit(self, rows: EncodedTable, noise_draws: NoiseDraws, n_draws: int) -> Floats:
        """For two classes, the logit that is above the cut if most draws' logits are."""
        read, every = self.read(rows), np.arange(len(rows))
        blocks = [
            np.concatenate([_binary_logit(part) for part in self.logits(read, every, draws)])
            for draws in noise_draws.blocks(NoiseUse.PREDICT, n_draws)
        ]
        return median_logit(np.hstack(blocks))

    def _winners(self, logits: Array) -> Array:
        if self.n_classes == 2:
            return _binary_logit(logits) > np.float64(self.cut)
        return logits.argmax(axis=1)


def _noisy_inputs(batch: Batch, moves: Tensor, dtype: torch.dtype) -> Tensor:
    """Each row's numeric inputs, once for each of ``moves``. A missing cell stays.

    The sum is taken in float64 and then rounded: the net must see a function of x + e alone.
    """
    present = torch.ones_like(batch.numeric)
    if batch.missing is not None:
        present[:, : batch.missing.shape[1]] = ~batch.missing
    return torch.addcmul(batch.numeric[:, None], present[:, None], moves).flatten(0, 1).to(dtype)


def _binary_logit(logits: Array) -> Array:
    """The logit of the second of two classes, in a new array. NaN is a vote for the first."""
    return np.fmax(as_logits(logits), -np.inf)


class CorrectionVoter(NetVoter):
    """For a net that corrects an incumbent, which has to score every noisy row anew."""

    def read(self, rows: ScoredTable) -> tuple[ScoredTable, MovableRows]:
        return rows, MovableRows.for_noise(rows.X, rows.encoder, self.movement)

    def logits(self, read: Any, active: Indices, draws: Floats) -> Iterator[Array]:
        table, movable = read
        for rows, noisy in _noisy_copies(movable, active, draws):
            with unscreened():
                logits = predict_logits(self.module, table.variants(noisy, rows))
            yield logits.reshape(len(rows) // len(draws), len(draws), -1).transpose(0, 2, 1)


@dataclass
class _CleanRows:
    """Rows without noise: what each layer adds, and the movable cells that are missing.

    ``room`` is the least and the greatest noise that leaves each cell within the net's limits, for
    the movable columns that it clips.
    """

    offsets: list[Array]  # each (rows, width, 1)
    missing: Mask
    room: Floats  # (rows, 2, columns)


@dataclass
class _CleanReluRows(_CleanRows):
    """With the rows themselves, and each one's rounding error in units of the precision."""

    rows: EncodedTable
    error: Floats


class LinearStartVoter(NetVoter):
    """For a net that starts with a linear layer, where W (x + e) = W x + W e.

    ``W x`` is computed once a row and ``W e`` once a draw, both in float64. Where the net clips
    x or x + e, a row has draws of its own: clip(x + e) - clip(x).
    """

    def __init__(self, first: nn.Module, rest: list[nn.Module], *args: Any) -> None:
        super().__init__(nn.Sequential(*rest), *args)
        self.options = tensor_options(first)
        self.first = copy.deepcopy(first).to("cpu", torch.float64)
        (linear,) = (part for part in self.first.modules() if isinstance(part, nn.Linear))
        self.projection = _array(linear.weight)[:, self.movement.columns] * self.movement.step
        limits = np.outer([-np.inf, np.inf], np.ones(len(self.movement.columns)))
        if isinstance(first, ClippedLayer):
            limits = _array(torch.stack([first.low, first.high]))[:, self.movement.columns]
        self.clipped = np.flatnonzero(np.isfinite(limits).any(axis=0))
        self.limits = limits[:, self.clipped]

    def read(self, rows: EncodedTable) -> _CleanRows:
        starts, missing, room = [], [], []
        for chunk in rows.chunks():
            batch = rows.batch(chunk)
            with torch.no_grad():
                if isinstance(self.first, InputLayer):
                    starts.append(self.first(batch.numeric, batch.codes).numpy())
                else:
                    starts.append(self.first(batch.dense()).numpy())
            absent = np.zeros(batch.numeric.shape, bool) if batch.missing is None else batch.missing
            missing.append(np.asarray(absent)[:, self.movement.columns])
            inputs = batch.numeric.numpy()[:, None, self.movement.columns[self.clipped]]
            room.append((self.limits - inputs) / self.movement.step[self.clipped])
        offsets = [offset[:, :, None] for offset in self._offsets(np.concatenate(starts))]
        return _CleanRows(offsets, np.concatenate(missing), np.concatenate(room))

    def _offsets(self, start: Floats) -> list[Floats]:
        return [start]

    def _shifts(
        self, read: _CleanRows, active: Indices, draws: Floats, size: int, dtype: Any
    ) -> Iterator[tuple[Indices, Array]]:
        """``size`` rows at a time, with ``W e`` for them. A missing cell gets no noise."""
        shared = (self.projection @ draws.T).astype(dtype)
        least, most = read.room[active].transpose(1, 0, 2)
        ends = (
            draws[:, self.clipped].min(axis=0, initial=0),
            draws[:, self.clipped].max(axis=0, initial=0),
        )
        cut_short = ((least > ends[0]) | (most < ends[1])).any(axis=1)
        differs = cut_short | read.missing[active].any(axis=1)
        for part in slices(len(active), size):
            rows, shifts = active[part], shared
            if differs[part].any():
                shifts = np.repeat(shared[None], len(rows), axis=0)
                for index in np.flatnonzero(differs[part]):
                    row = rows[index]
                    own = self._within(read.room[row], draws) if cut_short[part][index] else draws
                    shifts[index] = (self.projection * ~read.missing[row]) @ own.T
            yield rows, shifts

    def _within(self, room: Floats, draws: Floats) -> Floats:
        """What the clip leaves of the draws, for a row with so much ``room``."""
        own = draws.copy()
        own[:, self.clipped] = draws[:, self.clipped].clip(*room) - np.clip(0, *room)
        return own

    def logits(self, read: Any, active: Indices, draws: Floats) -> Iterator[Array]:
        for rows, shifts in self._shifts(read, active, draws, 1, np.float64):
            hidden = np.ascontiguousarray((read.offsets[0][rows] + shifts)[0].T)
            with torch.no_grad():
                logits = self.module(torch.from_numpy(hidden).to(**self.options))
            yield logits.reshape(len(draws), -1).T[None].double().cpu().numpy()


class ReluVoter(LinearStartVoter):
    """For linear layers with a ReLU between each two, on the CPU.

    As relu(a + b) = max(b, -a) + a, the part ``a`` that does not depend on the draw moves into
    the next layer's bias. A layer is then one maximum and one product, in buffers that stay in
    the cache. The two uses of ``a`` cancel only to rounding, so a row whose ``a`` dwarfs the noise
    votes in float64 whatever ``dtype`` is.

    That rounding depends on the row, and must not decide a vote: a net can be tied on a whole
    region, as where every ReLU is off. ``exact`` recounts the draws if they include a near tie.
    """

    def __init__(
        self, first: nn.Module, rest: list[nn.Module], dtype: Any, sigma: float, exact: NetVoter
    ) -> None:
        super().__init__(first, [], exact.movement, exact.n_classes, exact.cut)
        self.dtype, self.exact = dtype, exact
        self.spread = sigma * np.linalg.norm(self.projection, axis=1)
        self.far = _FAR_ROW * self.spread.max()
        self.layers = [
            (_array(layer.weight), 0.0 if layer.bias is None else _array(layer.bias))
            for layer in rest[1::2]
        ]

    def _offsets(self, start: Floats) -> list[Floats]:
        """``-a`` for each hidden layer, then ``a`` for the output."""
        offsets = []
        for weight, bias in self.layers:
            offsets.append(-start)
            start = start @ weight.T + bias
        return [*offsets, start]

    def read(self, rows: EncodedTable) -> _CleanReluRows:
        read = super().read(rows)
        # An estimate, not a bound: the size of a logit's terms, added in quadrature, times the
        # widest layer, since the roundings of equal weights add up.
        squares = read.offsets[0][:, :, 0] ** 2 + self.spread**2
        for (weight, _), offset in zip(self.layers, read.offsets[1:], strict=True):
            squares = squares @ weight.T**2 + offset[:, :, 0] ** 2
        n_roundings = max(_FEWEST_ROUNDINGS, *(offset.shape[1] for offset in read.offsets))
        error = n_roundings * np.sqrt(squares.max(axis=1))
        return _CleanReluRows(read.offsets, read.missing, read.room, rows, error)

    def _votes(self, parts: Iterable[Array], read: Any, active: Indices, draws: Floats) -> Counts:
        counts, done = np.empty((len(active), self.n_classes), dtype=np.int64), 0
        for logits in parts:
            part = slice(done, done + len(logits))
            counts[part] = self._clear_votes(logits, read.error[active[part], None])
            done = part.stop
        unclear = np.flatnonzero(counts.sum(axis=1) != len(draws))
        if len(unclear):
            counts[unclear] = self.exact.count(read.rows, active[unclear], draws)
        return counts

    def _clear_votes(self, logits: Array, error: Floats) -> Array:
        """Counts that add up to the number of draws only if every lead exceeds the error."""
        precision = np.finfo(logits.dtype)
        near = (error * precision.eps + precision.tiny).astype(logits.dtype)
        if self.n_classes == 2:
            lead = _binary_logit(logits) - logits.dtype.type(self.cut)
            return np.stack([lead < -near, lead > near], axis=1).sum(axis=2, dtype=np.int16)
        least = logits.max(axis=1) - near
        counts = (logits >= least[:, None]).sum(axis=2, dtype=np.int16)
        return counts * np.isfinite(least).all(axis=1, keepdims=True)

    def logits(self, read: Any, active: Indices, draws: Floats) -> Iterator[Array]:
        offsets = [offset[active] for offset in read.offsets]
        is_far = np.max([np.abs(offset).max(axis=(1, 2)) for offset in offsets], axis=0) > self.far
        edges = [0, *(np.flatnonzero(np.diff(is_far)) + 1), len(active)]
        for start, stop in pairwise(edges):
            dtype = np.float64 if is_far[start] else self.dtype
            own = [offset[start:stop].astype(dtype) for offset in offsets]
            rows = active[start:stop]
            yield from self._kernel(
                _CleanRows(own, read.missing[rows], read.room[rows]), draws, dtype
            )

    def _kernel(self, read: _CleanRows, draws: Floats, dtype: Any) -> Iterator[Array]:
        active = np.arange(len(read.missing))
        weights = [weight.astype(dtype) for weight, _ in self.layers]
        widths = [offset.shape[1] for offset in read.offsets]
        size = min(len(active), max(1, _CELLS_IN_CACHE // (max(widths) * len(draws))))
        buffers = [np.empty((size, width, len(draws)), dtype) for width in widths]
        for rows, values in self._shifts(read, active, draws, size, dtype):
            out = [buffer[: len(rows)] for buffer in buffers]
            for depth, weight in enumerate(weights):
                values = np.maximum(values, read.offsets[depth][rows], out=out[depth])
                values = np.matmul(weight, values, out=out[depth + 1])
            yield np.add(values, read.offsets[-1][rows], out=out[-1])


class CurvesVoter(NetVoter):
    """For a float32 curves net on the CPU: the copies of several rows are looked up together.

    Each row still has products of its own, so that its rounding does not depend on the others.
    """

    @torch.no_grad()
    def logits(self, read: Any, active: Indices, draws: Floats) -> Iterator[Array]:
        curves, n_draws = Curves(self.module), len(draws)
        stem, members = curves.stem, curves.members
        table = stem.table() if len(stem.curved) + len(stem.spiked) else None
        moves = torch.from_numpy(self.movement.on_inputs(draws, read.encoder.n_numeric_inputs))
        size = max(1, 2 * _CELLS_IN_CACHE // (n_draws * max(stem.linear.weight.shape)))
        for part in slices(len(active), size):
            batch = read.batch(active[part])
            scores, places, weight = stem.look_up(_noisy_inputs(batch, moves, torch.float32))
            output = _by_row(scores.view(len(batch), n_draws, -1), stem.linear.weight.T)
            output += (stem.linear.bias + stem.levels[batch.codes].sum(1))[:, None]
            if table is not None:
                found = F.embedding_bag(places, table, mode="sum", per_sample_weights=weight)
                output += found.view_as(output)
            if members is not None:
                parts = members.split(output.flatten(0, 1))
                hidden, skip = (each.unflatten(1, (len(batch), n_draws)) for each in parts)
                for weights, bias in zip(members.weights, members.biases, strict=True):
                    hidden = _by_row(hidden.relu_(), weights[:, None]).add_(bias[:, None])
                output = sum(hidden.add_(members.gain * skip)) / members.n_members
            yield output.mT.numpy()


def _by_row(values: Any, weights: Any) -> Any:
    """``values @ weights``, as numpy makes it: one product for each matrix in turn."""
    return torch.from_numpy(values.numpy() @ weights.detach().numpy())


def _array(tensor: Any) -> Floats:
    return tensor.detach().to("cpu", torch.float64).numpy().copy()


def _precision(encoder: ColumnEncoder, movement: Movement, sigma: float) -> Any:
    """Float32, unless the noise is so faint beside some column's values that rounding nears it."""
    size = encoder.clipped_std + np.abs(encoder.median - encoder.center)
    faint = sigma * movement.scale < _FAINT_NOISE * size[movement.columns]
    return np.float64 if faint.any() else np.float32


def net_voter(net: FittedNet, movement: Movement, sigma: float) -> NetVoter:
    """The fastest voter for ``net``, whose module must be in evaluation mode."""
    common = movement, net.n_classes, net.cut
    if net.incumbent is not None:
        return CorrectionVoter(net.module, *common)
    module, layers = net.module, net.architecture.layers()
    if any(map(is_altered, module.modules())):
        return NetVoter(module, *common)
    options, precision = tensor_options(module), _precision(net.encoder, movement, sigma)
    on_cpu, is_double = options["device"].type == "cpu", options["dtype"] == torch.float64
    is_curves = list(map(type, layers)) in ([CurveLayer], [CurveLayer, Members])
    if is_curves and on_cpu and precision is np.float32:
        return CurvesVoter(net.copy().module.float(), *common)
    plain = [layer for layer in layers if type(layer) not in _NO_OPS]
    if not plain or type(plain[0]) not in (nn.Linear, InputLayer, ClippedLayer):
        may_trace = on_cpu and not net.architecture.built_in
        if may_trace and (same := as_relu_layers(module, net.architecture.n_inputs(net.encoder))):
            return net_voter(replace(net, module=same), movement, sigma)
        return NetVoter(module, *common)
    first, *rest = plain
    if on_cpu and list(map(type, rest)) == [nn.ReLU, nn.Linear] * (len(rest) // 2):
        exact = NetVoter(module if is_double else net.copy().module.double(), *common)
        return ReluVoter(first, rest, precision, sigma, exact)
    # In float64, nothing would hide how W x was rounded from a hand-made net with a tied region.
    if not net.architecture.built_in and is_double:
        return NetVoter(module, *common)
    return LinearStartVoter(first, layers[layers.index(first) + 1 :], *common)
