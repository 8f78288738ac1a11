"""The last linear layer of a net: what it reads, and how to move it."""

import numpy as np
import torch
from torch import Tensor, nn

from skfairdro._data.batch import EncodedTable
from skfairdro._models.forward import dense_input, evaluate, predict_logits, tensor_options
from skfairdro._utils.types import Floats
from skfairdro.networks import TabularNet
from skfairdro.networks._tabular import InputLayer

_MOST_LINEAR_INPUTS = 256


class LastLayer:
    """A view of a net in which its logits move by ``features @ change``.

    For the user's module that is only assumed of the last linear layer that it calls, so the
    caller measures the net again after each move.
    """

    def __init__(self, module: nn.Module, table: EncodedTable) -> None:
        self._module, self._table = module, table
        self._layer = self._find()

    @property
    def found(self) -> bool:
        return self._layer is not None

    def _find(self) -> nn.Module | None:
        if isinstance(self._module, TabularNet):
            linear = [m for m in self._module.body.modules() if isinstance(m, nn.Linear)]
            return linear[-1] if linear else self._module.stem
        called: list[tuple[nn.Module, Tensor]] = []
        layers = [m for m in self._module.modules() if isinstance(m, nn.Linear)]
        hooks = [m.register_forward_hook(lambda m, _, out: called.append((m, out))) for m in layers]
        _, logits = next(evaluate(self._module, self._table))
        for hook in hooks:
            hook.remove()
        if not called:
            return None
        layer, output = called[-1]
        widths = (1, 2) if logits.ndim == 1 else logits.shape[1:]
        fits = any(output.shape == (len(logits), width) for width in widths)
        return layer if fits and isinstance(layer.weight, nn.Parameter) else None

    def read(self) -> tuple[Floats, Floats]:
        """The features of every row, the last being 1 for a bias, and the logits."""
        layer, table = self._layer, self._table
        assert layer is not None
        if isinstance(layer, InputLayer):
            return self._read_inputs(), predict_logits(self._module, table)
        assert isinstance(layer, nn.Linear)
        features = np.ones((len(table), layer.in_features + (layer.bias is not None)))
        inputs: list[Tensor] = []
        hook = layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
        logits, start = [], 0
        for n_rows, part in evaluate(self._module, table):
            block = inputs[-1][:n_rows].cpu().numpy()
            features[start : start + n_rows, : layer.in_features] = block
            logits.append(part[:n_rows])
            inputs.clear()
            start += n_rows
        hook.remove()
        return features, torch.cat(logits).double().cpu().numpy()

    def _read_inputs(self) -> Floats:
        """A linear model's features: its inputs, or the commonest of them if it is wide."""
        table = self._table
        numeric = table.encoder.n_numeric_inputs
        counts = np.bincount(table.codes.ravel(), minlength=sum(table.encoder.level_counts))
        in_use = np.concatenate([np.full(numeric, len(table)), counts])
        self._inputs = np.sort(np.argsort(-in_use, kind="stable")[:_MOST_LINEAR_INPUTS])
        features = np.ones((len(table), len(self._inputs) + 1))
        for chunk in table.chunks(256):
            features[chunk, :-1] = dense_input(table.batch(chunk))[:, self._inputs].numpy()
        return features

    @torch.no_grad()
    def move(self, change: Floats) -> None:
        """Add ``change``, of shape (n_features, n_outputs), to the layer."""
        layer = self._layer
        step = torch.tensor(change, **tensor_options(self._module))
        if isinstance(layer, InputLayer):
            width, inputs = layer.linear.in_features, torch.tensor(self._inputs)
            numeric = inputs < width
            layer.linear.weight[:, inputs[numeric]] += step[:-1][numeric].T
            layer.levels[inputs[~numeric] - width] += step[:-1][~numeric]
            layer.linear.bias.add_(step[-1])
            return
        assert isinstance(layer, nn.Linear)
        if layer.out_features == 2:
            step = torch.cat([-step, step], dim=1) / 2
        layer.weight.add_(step[: layer.in_features].T)
        if layer.bias is not None:
            layer.bias.add_(step[-1])
