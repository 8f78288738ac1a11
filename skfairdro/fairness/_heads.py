"""The few weights of a net that the repair may move. A new kind joins ``HEADS``."""

from abc import ABC, abstractmethod
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skfairdro._data.encoder import EncodedTable
from skfairdro._models.forward import concatenate, evaluate, tensor_options
from skfairdro._models.net import FittedNet
from skfairdro._utils.types import Floats, Indices

_MOST_LINEAR_INPUTS = 256


class Head(ABC):
    """A view of a net on some rows, in which its logits move by ``features @ change``.

    That is only a guide for the repair: the moved net is always measured again.
    """

    def __init__(self, net: FittedNet, table: EncodedTable) -> None:
        self.net, self.table = net, table

    @abstractmethod
    def applies(self) -> bool:
        """Whether the net has this kind of head."""

    @abstractmethod
    def features(self) -> Floats:
        """A row for each row of the table, and a column for each weight of one output."""

    @abstractmethod
    def move(self, net: FittedNet, change: Tensor) -> None:
        """Add ``change``, of shape (n_features, n_outputs), to a copy of the net."""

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
        encoder, table = self.net.encoder, self.table
        counts = np.bincount(table.codes.ravel(), minlength=encoder.n_levels)
        numeric = np.full(encoder.n_numeric_inputs, len(table))
        if table.stays_sparse:
            numeric = np.bincount(table.values.indices, minlength=len(numeric))
        in_use = np.concatenate([numeric, counts])
        return np.sort(np.argsort(-in_use, kind="stable")[:_MOST_LINEAR_INPUTS])

    def features(self) -> Floats:
        features = np.ones((len(self.table), len(self._inputs) + 1))
        for chunk in self.table.chunks(256):
            features[chunk, :-1] = self.table.batch(chunk).dense()[:, self._inputs].numpy()
        return features

    def move(self, net: FittedNet, change: Tensor) -> None:
        layer, inputs = net.architecture.linear_layer, torch.tensor(self._inputs)
        assert layer is not None
        width = layer.linear.in_features
        numeric = inputs < width
        layer.linear.weight[:, inputs[numeric]] += change[:-1][numeric].T
        layer.levels[inputs[~numeric] - width] += change[:-1][~numeric]
        layer.linear.bias.add_(change[-1])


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

    def features(self) -> Floats:
        n_bias = self._module.get_submodule(self._name).bias is not None
        chunks = evaluate(self._module, self.table)
        parts = (F.pad(self._calls[-1][1][:n], (0, int(n_bias)), value=1) for n, _ in chunks)
        return concatenate(parts, len(self.table)).numpy()

    def move(self, net: FittedNet, change: Tensor) -> None:
        layer: Any = net.module.get_submodule(self._name)
        if layer.out_features == 2:
            change = torch.cat([-change, change], dim=1) / 2
        layer.weight.add_(change[: layer.in_features].T)
        if layer.bias is not None:
            layer.bias.add_(change[-1])


HEADS: list[type[Head]] = [LinearModelHead, LastLayerHead]


def find_head(net: FittedNet, table: EncodedTable) -> Head | None:
    """The first kind of head that the net has, if any."""
    return next((head for kind in HEADS if (head := kind(net, table)).applies()), None)
