"""Our own nets: plain ones, curves nets, a user's module, and corrections of an incumbent."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skfairdro._data.containers import count_rows
from skfairdro._data.encoder import Batch
from skfairdro._models.modules import concatenate, tensor_options
from skfairdro._models.net import FittedNet
from skfairdro._models.predictions import IDENTITY
from skfairdro._verify.model import OpenedModel, StagedModel, Uncertifiable, batches
from skfairdro._verify.network.curves import Curve, two_or_more
from skfairdro._verify.network.stages import RELU, Affine, Residual, Stage, dense, run
from skfairdro._verify.readers.estimators import class_logits, module_stages, on_matrix
from skfairdro._verify.readers.modules import check_layers, read_module
from skfairdro.networks._curves.architecture import Curves
from skfairdro.networks._curves.knots import CLIP
from skfairdro.networks._curves.layers import CurveLayer, Members
from skfairdro.networks._tabular import ClippedLayer

_NARROWEST = 1e-30  # a curve's layer divides by no less, and so jumps across a narrower piece

_identity = partial(torch.eye, dtype=torch.float64)


def read_net(opened: OpenedModel) -> StagedModel | None:
    """Read the net of one of our estimators."""
    if (net := opened.net) is None:
        return None
    if net.link.power:
        raise Uncertifiable("The regressor predicts through exp, which has no Lipschitz constant.")
    model, width = read_own_module(net)
    if net.incumbent is not None:
        model = _with_scores(model, net.encoder.n_scores)
    stages, one = list(model.stages), _identity(1)
    if net.link != IDENTITY:
        stages.append(dense(one * net.link.scale, one[0] * net.link.center))
    stages = stages if opened.black_box.regression else class_logits(stages, width)
    if shift := float(net.cut) - opened.cut:  # decision_function is measured from the cut
        stages.append(dense(_identity(2), one.new_tensor([0, -shift])))
    return replace(model, stages=stages, net=net)


def read_own_module(net: FittedNet) -> tuple[StagedModel, int]:
    """The module alone, and its number of outputs."""
    return _curves_net(net) if type(net.architecture) is Curves else _plain_net(net)


@torch.no_grad()
def _state(net: FittedNet, first: Callable[[Batch], Tensor], X: Any) -> Tensor:
    return concatenate(map(first, batches(net, X)), count_rows(X, "X"))


def _through_stem(stem: nn.Module, batch: Batch) -> Tensor:
    numeric = batch.numeric.to(**tensor_options(stem))
    return stem(numeric, batch.codes.to(numeric.device)).flatten(1).cpu().double()


def _plain_net(net: FittedNet) -> tuple[StagedModel, int]:
    n_inputs = net.architecture.n_inputs(net.encoder)
    if net.architecture.built_in:
        stages, width = read_module(net.module, n_inputs)
        stem, limits = net.module.get_submodule("stem"), None
        if isinstance(stem, ClippedLayer):  # whose clip is the first of the stages
            stages, limits = stages[1:], torch.stack([stem.low, stem.high]).to("cpu", torch.float64)
        state = partial(_state, net, partial(_through_stem, stem))
        return StagedModel(state, n_inputs, stages[:1], stages[1:], limits=limits), width
    if net.incumbent is not None:
        raise Uncertifiable("The correction is a module of the user's own, which is not read.")
    stages, width, reason = module_stages(net.module, n_inputs)
    model = on_matrix(stages, n_inputs, reason)
    state = partial(_state, net, lambda batch: run(model.first, batch.dense()))
    return replace(model, state=state), width


def _with_scores(model: StagedModel, n_scores: int) -> StagedModel:
    """A correction plus its incumbent's scores, each of which gets a last entry of the state."""
    (layer,), pad = model.first, partial(F.pad, pad=(0, n_scores))
    assert isinstance(layer, Affine) and layer.matrix is not None
    own, scores = _identity(len(layer.bias) + n_scores).tensor_split([len(layer.bias)], dim=1)
    return replace(
        model,
        state=lambda X: pad(model.state(X)),
        first=[dense(pad(layer.matrix))],
        stages=[Residual([dense(scores)], [dense(own), *model.stages])],
        curve=lambda k: (curve := model.curve(k)) and replace(curve, values=pad(curve.values)),
    )


def _curves_net(net: FittedNet) -> tuple[StagedModel, int]:
    """Read from a float64 copy of the module."""
    check_layers(net.module)
    stem, body = net.module.get_submodule("stem"), net.module.get_submodule("body")
    if (
        type(stem) is not CurveLayer
        or type(stem.linear) is not nn.Linear
        or type(body) is not nn.Sequential
        or [type(layer) for layer in body] not in ([], [Members])
    ):
        raise Uncertifiable("The curves net has layers other than those that it was built with.")
    stem, body = (
        copy.deepcopy(part).to("cpu", torch.float64).requires_grad_(False) for part in (stem, body)
    )
    assert isinstance(stem, CurveLayer) and isinstance(body, nn.Sequential)
    stages, width = [], stem.linear.out_features
    if isinstance(members := next(iter(body), None), Members):
        stages, width = [_side_by_side(members)], members.weights[-1].shape[2]
    state, first = partial(_state, net, partial(_through_stem, stem)), [dense(stem.linear.weight.T)]
    clipped = bool(stem.wide or not stem.n_columns)
    curve = partial(_clipped_line if clipped else _curve, stem)
    n_inputs = stem.linear.in_features
    limits = stem.knots.new_tensor([[-CLIP], [CLIP]]).expand(2, n_inputs) if clipped else None
    return StagedModel(state, n_inputs, first, stages, curve=curve, limits=limits), width


def _side_by_side(members: Members) -> Residual:
    """The members as one net, whose last layer takes their mean."""
    n_members, n_hidden, (*inner, last) = members.n_members, members.n_hidden, members.weights
    biases = [bias.flatten() for bias in members.biases]
    mean = _identity(last.shape[2]).repeat(n_members, 1) / n_members
    hidden = Affine(lambda x: x[:, :n_hidden], mean.new_zeros(n_hidden), lambda s: s.abs().max())
    branch: list[Stage] = [hidden, RELU]
    for weight, bias in zip(inner, biases, strict=False):
        branch += [dense(torch.block_diag(*weight), bias), RELU]
    branch.append(dense(last.flatten(0, 1) / n_members, biases[-1] @ mean))
    return Residual([dense(F.pad(members.gain * mean, (0, 0, n_hidden, 0)))], branch)


def _clipped_line(stem: CurveLayer, column: int) -> Curve:
    ends = stem.knots.new_tensor([-CLIP, CLIP])
    return Curve(ends, ends[:, None] * stem.linear.weight[:, column])


def _curve(stem: CurveLayer, column: int) -> Curve | None:
    """What a numeric input adds to the stem's output, up to a constant, from the stem itself."""
    if column >= stem.n_columns:
        return None
    points = [stem.knots[column]]
    sound = _increases(stem.knots[column])
    for rank in (stem.spiked == column).nonzero()[:, 0]:
        spikes, widths = stem.spikes[rank], stem.half_widths[rank]
        points += [spikes - widths, spikes, spikes + widths]
        gaps, wider = spikes.diff(), widths[1:].maximum(widths[:-1])
        apart = torch.where(gaps > 0, 2 * wider <= gaps, widths.diff() == 0)
        sound &= _increases(spikes) and bool((apart & (wider >= _NARROWEST)).all())
    if not sound:
        raise Uncertifiable(
            f"The curve of numeric column {column} may jump: its knots are out of order or closer "
            f"than {_NARROWEST:g}, or its spikes overlap. Round that column, or leave it out of a "
            "feature_scale dict."
        )
    bends = two_or_more(torch.cat(points))
    numeric = bends.new_zeros(len(bends), stem.linear.in_features)
    numeric[:, column] = bends
    values = stem(numeric, torch.zeros((len(bends), 0), dtype=torch.int64))
    return Curve(bends, values - values[0])


def _increases(points: Tensor) -> bool:
    """Whether some points increase, until the last is repeated."""
    gaps = points.diff()
    return bool(((gaps >= _NARROWEST) | ((gaps == 0) & (points[1:] == points[-1]))).all())
