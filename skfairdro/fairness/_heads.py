"""The few weights of a net that the repair may move. A new kind joins ``HEADS``."""

from abc import ABC, abstractmethod
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skfairdro._data.encoder import Batch, EncodedTable
from skfairdro._models.modules import concatenate, evaluate, tensor_options
from skfairdro._models.net import FittedNet
from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro.networks._curves.architecture import Curves
from skfairdro.networks._curves.knots import largest
from skfairdro.networks._curves.layers import CurveLayer
from skfairdro.networks._tabular import InputLayer

_MOST_LINEAR_INPUTS = 256
_CURVES_FEATURES = 36, 72  # the fewest and the most, between which they fit in _MOST_CELLS
_MOST_CELLS = 2**24
_LEAST_ROOM = 0.01  # in standard deviations of the change in the logits


class Head(ABC):
    """A view of a net on some rows, in which its logits move by ``features @ change``.

    That is only a guide for the repair: the moved net is always measured again.
    """

    def __init__(self, net: FittedNet, table: EncodedTable, most: int | None = None) -> None:
        self.net, self.table, self.most = net, table, most

    @abstractmethod
    def applies(self) -> bool:
        """Whether the net has this kind of head."""

    @abstractmethod
    def features(self, table: EncodedTable) -> Floats:
        """A row for each row of ``table``, and a column for each weight of one output."""

    @abstractmethod
    def move(self, net: FittedNet, change: Tensor) -> None:
        """Add ``change``, of shape (n_features, n_outputs), to a copy of the net."""

    def features_of(self, table: EncodedTable, member: Indices | None) -> Floats:
        """The same, where a ``member`` alone may decide each row."""
        assert member is None
        return self.features(table)

    def limits(self, net: FittedNet) -> Floats | None:
        """For a net with one output, the least and the greatest change of each weight."""
        return None

    def movable(self, features: Floats) -> Mask:
        """The weights that are far enough inside their limits to go some way up or down."""
        if (limits := self.limits(self.net)) is None:
            return np.ones(features.shape[1], bool)
        room = np.abs(limits).min(axis=0)
        return np.isinf(room) | (room > _LEAST_ROOM / (features.std(axis=0) + 1e-12))

    def moved(self, net: FittedNet, change: Floats) -> FittedNet:
        """``net``, which may have been moved before, with ``change`` added."""
        net = net.copy()
        with torch.no_grad():
            self.move(net, torch.tensor(change, **tensor_options(net.module)))
        return net


class LinearModelHead(Head):
    """The inputs of a linear model, or the commonest of them if it is wide."""

    def applies(self) -> bool:
        return self.net.architecture.linear_layer is not None

    @cached_property
    def _inputs(self) -> Indices:
        return largest(_rows_in_use(self.table), _MOST_LINEAR_INPUTS)

    def features(self, table: EncodedTable) -> Floats:
        features = np.ones((len(table), len(self._inputs) + 1))
        for chunk in table.chunks(256):
            features[chunk, :-1] = table.batch(chunk).dense()[:, self._inputs].numpy()
        return features

    def move(self, net: FittedNet, change: Tensor) -> None:
        layer = net.architecture.linear_layer
        assert layer is not None
        _add_to_inputs(layer, self._inputs, change)


class CurvesHead(Head):
    """The liveliest last hidden units of a curves net, and the commonest inputs that skip them."""

    def applies(self) -> bool:
        return isinstance(self.net.architecture, Curves)

    @cached_property
    @torch.no_grad()
    def _chosen(self) -> tuple[Indices, Indices]:
        """The units, counted through all members, and the inputs."""
        curves, table = cast(Curves, self.net.architecture), self.table
        most = self.most or int(np.clip(_MOST_CELLS // len(table), *_CURVES_FEATURES))
        rows = table[:: len(table) // table.rows_at_once(2048) + 1]
        hidden = _hidden(curves, rows.batch(**tensor_options(curves.module)))
        size, in_use = np.empty(0), _rows_in_use(table)
        if curves.members is not None:
            spread, weights = hidden.std(0, correction=0), curves.members.weights[-1].norm(dim=2)
            size = (spread * (spread > 1e-3) * (weights.ravel() + 0.01)).cpu().numpy()
        units = largest(size, 2 * most // 3, above=0)
        return units, largest(in_use, most - len(units) if len(size) else 3 * most, above=0)

    @torch.no_grad()
    def features(self, table: EncodedTable) -> Floats:
        curves = Curves(self.net.copy().module.float())  # a guide may be rough
        (units, inputs), width = self._chosen, table.encoder.n_numeric_inputs
        numeric, levels = torch.tensor(inputs[inputs < width]), inputs[inputs >= width] - width
        owners = np.cumsum(table.encoder.level_counts).searchsorted(levels, side="right")
        features = np.ones((len(table), len(units) + len(inputs) + 1))
        for chunk in table.chunks(keep_sparse=True):
            batch = table.batch(chunk, keep_sparse=True, **tensor_options(curves.module))
            scores = curves.stem.look_up(batch.numeric).scores.cpu().index_select(1, numeric)
            parts = _hidden(curves, batch)[:, units].cpu(), scores.to_dense()
            features[chunk, :-1] = np.hstack([*parts, table.codes[chunk][:, owners] == levels])
        return features

    def limits(self, net: FittedNet) -> Floats | None:
        """Those that keep a monotone net's signs."""
        curves, (units, inputs) = cast(Curves, net.architecture), self._chosen
        if not (signed := curves.sign_limits()):
            return None
        *layers, lines, _ = (
            torch.stack([low - own, high - own]).cpu() for own, low, high in signed
        )
        limits = np.tile([[-np.inf], [np.inf]], len(units) + len(inputs) + 1)
        if (members := curves.members) is not None:
            limits[:, : len(units)] = layers[-1].flatten(1).numpy()[:, units] / members.n_members
            lines = lines[:, members.n_hidden :] * float(members.gain)
        numeric = inputs[inputs < lines.shape[2]]
        shared = torch.stack([lines[0].amax(0), lines[1].amin(0)]).numpy()
        limits[:, len(units) : len(units) + len(numeric)] = shared[:, numeric]
        return limits

    @property
    def owners(self) -> Indices:
        """The member that has each feature; -1 for the inputs and the constant, which all have."""
        (units, inputs), members = self._chosen, cast(Curves, self.net.architecture).members
        width = members.weights[-1].shape[1] if members else 1
        return np.append(units // width, np.full(len(inputs) + 1, -1))

    def move(self, net: FittedNet, change: Tensor) -> None:
        n_members, n_units = net.architecture.n_members, len(self._chosen[0])
        each = change.repeat(n_members, 1, 1)
        each[:, :n_units] *= n_members
        self.move_members(net, each)

    def move_members(self, net: FittedNet, changes: Tensor) -> None:
        """Add one of ``changes`` to each member, for the features that it has."""
        curves, (units, inputs) = cast(Curves, net.architecture), self._chosen
        direct = torch.cat(list(changes[:, len(units) :]), dim=1)
        if (members := curves.members) is not None:
            own = changes[self.owners[: len(units)], np.arange(len(units))]
            members.weights[-1].flatten(0, 1)[units] += own
            direct = F.pad(direct / members.gain, (members.n_hidden, 0))
        _add_to_inputs(curves.stem, inputs, direct)
        curves.projection()()


def _hidden(curves: Curves, batch: Batch) -> Tensor:
    """The last hidden units of all members, side by side."""
    if curves.members is None:
        return torch.empty(len(batch), 0, dtype=batch.numeric.dtype, device=batch.codes.device)
    hidden = curves.members.last_hidden(curves.stem(batch.numeric, batch.codes))
    return hidden.transpose(0, 1).flatten(1)


def _rows_in_use(table: EncodedTable) -> Indices:
    """For each numeric input and then each level, about how many rows it is not zero in."""
    encoder = table.encoder
    numeric = np.full(encoder.n_numeric_inputs, len(table))
    if table.stays_sparse:
        numeric = np.bincount(table.values.indices, minlength=len(numeric))
    return np.concatenate([numeric, np.bincount(table.codes.ravel(), minlength=encoder.n_levels)])


def _add_to_inputs(stem: InputLayer | CurveLayer, inputs: Indices, change: Tensor) -> None:
    """Add a row of ``change`` to the weights of each sorted input, and its last to the bias."""
    width = stem.linear.in_features
    n_numeric = int(inputs.searchsorted(width))
    stem.linear.weight[:, inputs[:n_numeric].tolist()] += change[:n_numeric].T
    stem.levels[(inputs[n_numeric:] - width).tolist()] += change[n_numeric:-1]
    stem.linear.bias.add_(change[-1])


class LastLayerHead(Head):
    """The last linear layer that a module calls, if its output has the shape of the logits."""

    def applies(self) -> bool:
        self._module = self.net.copy().module  # hooks on a published net would see other threads
        self._calls: list[tuple[str, Tensor, Tensor]] = []
        for name, layer in self._module.named_modules():
            if isinstance(layer, nn.Linear):
                layer.register_forward_hook(partial(self._note, name))
        _, logits = next(evaluate(self._module, self.table[:2]))
        if not self._calls:
            return False
        self._name, _, output = self._calls[-1]
        widths = (1, 2) if logits.ndim == 1 else logits.shape[1:]
        fits = any(output.shape == (len(logits), width) for width in widths)
        return fits and isinstance(self._module.get_submodule(self._name).weight, nn.Parameter)

    def _note(self, name: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        self._calls[:] = [(name, inputs[0], output)]

    def features(self, table: EncodedTable) -> Floats:
        n_bias = self._module.get_submodule(self._name).bias is not None
        chunks = evaluate(self._module, table)
        parts = (F.pad(self._calls[-1][1][:n], (0, int(n_bias)), value=1) for n, _ in chunks)
        return concatenate(parts, len(table)).numpy()

    def move(self, net: FittedNet, change: Tensor) -> None:
        layer: Any = net.module.get_submodule(self._name)
        if layer.out_features == 2:
            change = torch.cat([-change, change], dim=1) / 2
        layer.weight.add_(change[: layer.in_features].T)
        if layer.bias is not None:
            layer.bias.add_(change[-1])


HEADS: list[type[Head]] = [LinearModelHead, CurvesHead, LastLayerHead]


def find_head(net: FittedNet, table: EncodedTable, most: int | None = None) -> Head | None:
    """The first kind of head that the net has, if any. Curves offer up to ``most`` features."""
    return next((head for kind in HEADS if (head := kind(net, table, most)).applies()), None)
