"""The two modules of a curves net, and the signs of their weights that make it monotone."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skfairdro._data.encoder import SCORE_UNIT
from skfairdro.networks._curves.knots import CLIP, N_KNOTS, N_SPIKES, among_knots, among_spikes
from skfairdro.networks._tabular import add_levels, linear_layer

SKIP_GAIN = 2.0
_FIRST_WEIGHTS = 2.0  # times the usual size, which leaves fewer units dead
_MOST_CANCELLED = 63 / 64  # of an incumbent's score; what is left outweighs any rounding
Limits = tuple[Tensor, Tensor, Tensor]
"""A parameter, and the least and the greatest value of each entry."""


class Located(NamedTuple):
    """Some rows' inputs to the linear layer, and the rows of the table that each adds up."""

    scores: Tensor
    places: Tensor
    weight: Tensor


class CurveLayer(nn.Module):
    """The sum of a vector for each level and a piecewise-linear curve for each numeric column.

    A curve is continuous, and flat past its column's knots and spikes. It has up to three parts:
    ``linear`` of the normal score, which runs straight from knot to knot; for the ``curved``
    columns, ``increments`` from each knot to the next; and for the ``spiked`` ones, ``heights`` of
    narrow hats. A wide table has no knots, and its score is the value itself, clipped.
    """

    knots: Tensor
    scores: Tensor
    passed: Tensor
    spikes: Tensor
    half_widths: Tensor
    curved: Tensor
    spiked: Tensor

    def __init__(self, spec: Mapping[str, Any], width: int, generator: torch.Generator) -> None:
        super().__init__()
        self.n_columns, self.wide = spec["n_columns"], spec["wide"]
        n_curved, n_spiked = len(spec["curved"]), len(spec["spiked"])
        self.linear = linear_layer(spec["n_numeric"], width, generator, _FIRST_WEIGHTS)
        self.levels = nn.Parameter(_zeros(sum(spec["level_counts"]), width))
        self.increments = nn.Parameter(_zeros(n_curved, N_KNOTS - 1, width))
        self.heights = nn.Parameter(_zeros(n_spiked, N_SPIKES, width))
        for name in ("curved", "spiked"):
            self.register_buffer(name, torch.tensor(spec[name], dtype=torch.int64))
        for name in ("knots", "scores"):
            self.register_buffer(name, _zeros(0 if self.wide else self.n_columns, N_KNOTS))
        self.register_buffer("passed", _zeros(n_curved, N_KNOTS - 1))
        for name in ("spikes", "half_widths"):
            self.register_buffer(name, _zeros(n_spiked, N_SPIKES))

    def basis(self) -> Tensor:
        """From increments to values at the knots, which average about zero over the rows."""
        steps = torch.arange(N_KNOTS, device=self.passed.device)
        return (steps[:, None] > steps[:-1]).to(self.passed) - self.passed[:, None]

    def table(self) -> Tensor:
        """The vectors that ``look_up`` refers to: one a knot, then one a spike."""
        parts = [self.basis() @ self.increments] if len(self.curved) else []
        parts += [self.heights] if len(self.spiked) else []
        return torch.cat([part.flatten(0, 1) for part in parts])

    def look_up(self, numeric: Tensor) -> Located:
        """All that depends on the rows and not on the weights."""
        none = torch.zeros((numeric.shape[0], 0), dtype=numeric.dtype, device=numeric.device)
        if self.wide or not self.n_columns:
            return Located(clipped(numeric), none.long(), none)
        below, share = among_knots(numeric[:, : self.n_columns], self.knots)
        low = self.scores.flatten()[below]
        scores = low + share * (self.scores.flatten()[below + 1] - low)
        index, weight = [], []
        if n_curved := len(self.curved):
            rank = torch.arange(n_curved, device=below.device)
            below = below[:, self.curved] + (rank - self.curved) * N_KNOTS
            index += [below, below + 1]
            weight += [1 - share[:, self.curved], share[:, self.curved]]
        if len(self.spiked):
            nearest, height = among_spikes(numeric[:, self.spiked], self.spikes, self.half_widths)
            index.append(nearest + n_curved * N_KNOTS)
            weight.append(height)
        if self.linear.in_features > self.n_columns:
            scores = torch.cat([scores, numeric[:, self.n_columns :]], 1)
        if not index:
            return Located(scores, none.long(), none)
        return Located(scores, torch.cat(index, 1), torch.cat(weight, 1))

    def forward(self, numeric: Tensor, codes: Tensor) -> Tensor:
        scores, index, weight = self.look_up(numeric)
        output = add_levels(self.linear, self.levels, scores, codes)
        if not index.shape[1]:
            return output
        table = self.table()
        if not torch.compiler.is_compiling():
            return F.embedding_bag(index, table, mode="sum", per_sample_weights=weight).add_(output)
        for column in range(index.shape[1]):  # ONNX would make the bag a loop over the rows
            output = output + table.index_select(0, index[:, column]) * weight[:, column, None]
        return output


class Members(nn.Module):
    """The mean of several ReLU nets, each with its own share of the inputs.

    The inputs are the first hidden layer of each member in turn, before its ReLU, and then for each
    member one value a logit, which skips the hidden layers and is added to that logit.
    """

    gain: Tensor

    def __init__(self, n_members: int, widths: list[int], generator: torch.Generator) -> None:
        super().__init__()
        self.n_members, self.n_hidden = n_members, n_members * widths[0]
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for n_inputs, width in pairwise(widths):
            layer = linear_layer(n_inputs, n_members * width, generator, _FIRST_WEIGHTS)
            weight = layer.weight.detach().view(n_members, width, n_inputs)
            self.weights.append(weight.mT.clone(memory_format=torch.contiguous_format))
            self.biases.append(layer.bias.detach().view(n_members, 1, width) / _FIRST_WEIGHTS)
        self.register_buffer("gain", torch.tensor(SKIP_GAIN, dtype=torch.float32))

    def split(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the hidden and the skipping inputs, each by member, row and unit."""
        hidden, skip = (
            part.unflatten(1, (self.n_members, -1)).transpose(0, 1)
            for part in (inputs[:, : self.n_hidden], inputs[:, self.n_hidden :])
        )
        return hidden, skip

    def last_hidden(self, inputs: Tensor) -> Tensor:
        """What the last layer reads, by member, row and unit."""
        hidden = self.split(inputs)[0].relu()
        for depth in range(len(self.weights) - 1):
            hidden = (hidden @ self.weights[depth] + self.biases[depth]).relu_()
        return hidden

    def each(self, inputs: Tensor) -> Tensor:
        """The logits by member, row and output."""
        deep = self.last_hidden(inputs) @ self.weights[-1] + self.biases[-1]
        return deep + self.gain * self.split(inputs)[1]

    def forward(self, inputs: Tensor) -> Tensor:
        return self.each(inputs).mean(0)


def clipped(numeric: Tensor) -> Tensor:
    """The scores of a wide table, which stay sparse if it is."""
    if not numeric.is_sparse:
        return numeric.clamp(-CLIP, CLIP) if numeric.shape[1] else numeric
    numeric = numeric.coalesce().clone()
    numeric.values().clamp_(-CLIP, CLIP)
    return numeric


def _zeros(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.float32)


def directions(n_units: int) -> Tensor:
    """The direction of each unit of one member's hidden layer."""
    return torch.tensor([1, -1, 0])[torch.arange(n_units) % 3]


def sign_limits(stem: CurveLayer, members: Members | None, spec: Mapping[str, Any]) -> list[Limits]:
    """The limits for the spec's ``monotone``, which pairs each constrained column with its sign.

    They are those of each layer of the members, of the stem's lines and of its increments.

    Each unit has a direction: it moves with the logit (1), against it (-1), or does not see those
    columns (0). A ReLU keeps a direction. So does a weighted sum, if each weight has the sign of
    the directions at its two ends multiplied, and is zero from a unit with one to a unit without.

    To a correction, its incumbent's score is one more rising column. That score is added to the
    logit too, so its weight that skips the hidden layers may be negative, until it nearly cancels
    that. So the correction can weaken a constrained column, and still not reverse it.
    """
    columns = torch.zeros(stem.linear.in_features, dtype=torch.int64)
    for column, sign in [*spec["monotone"], *[(-1, 1)] * bool(spec.get("corrects"))]:
        columns[column] = sign
    first, limits = torch.ones(stem.linear.out_features, dtype=torch.int64), []
    if members is not None:
        layers = [directions(weight.shape[1]) for weight in members.weights] + [first[:1].clone()]
        first[: members.n_hidden] = layers[0].repeat(members.n_members)
        limits = [
            _limits(weight, before[:, None], after)
            for weight, before, after in zip(members.weights, layers, layers[1:], strict=False)
        ]
    lines = _limits(stem.linear.weight, columns, first[:, None])
    if spec.get("corrects"):
        n_hidden, gain = (members.n_hidden, float(members.gain)) if members else (0, 1.0)
        lines[1][n_hidden:, -1] = -_MOST_CANCELLED * SCORE_UNIT / gain
    return [
        *limits,
        lines,
        _limits(stem.increments, columns[stem.curved.cpu(), None, None], first),
    ]


def _limits(weights: Tensor, source: Tensor, target: Tensor) -> Limits:
    free, sign = source == 0, source * target
    low = torch.where(free | (sign < 0), -torch.inf, 0.0)
    high = torch.where(free | (sign > 0), torch.inf, 0.0)
    return weights.detach(), low.to(weights), high.to(weights)
