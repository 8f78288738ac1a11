"""A curves net, rewritten as a curve for each column and a trunk above their sum."""

import copy

import torch
from torch import Tensor, nn

from skfairdro._verify.network.curves import Curve
from skfairdro._verify.network.trunk import Trunk
from skfairdro._verify.readers.modules import Uncertifiable, check_layers
from skfairdro.networks._curves.knots import CLIP
from skfairdro.networks._curves.layers import CurveLayer, Members

_NARROWEST = 1e-30  # the layer divides by no less, and so jumps across a narrower piece


def read_curves_net(module: nn.Module) -> tuple[CurveLayer, Trunk]:
    """A float64 copy of the stem, and the trunk that the body amounts to."""
    check_layers(module)
    stem, body = module.get_submodule("stem"), module.get_submodule("body")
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
    members = next(iter(body), None)
    if isinstance(members, Members):
        return stem, _side_by_side(members)
    return stem, Trunk(torch.eye(stem.linear.out_features, dtype=torch.float64))


def _side_by_side(members: Members) -> Trunk:
    """The members as one net, whose last layer takes their mean."""
    n_members, (*inner, last) = members.n_members, members.weights
    biases = [bias.flatten() for bias in members.biases]
    mean = torch.eye(last.shape[2], dtype=torch.float64).repeat(n_members, 1) / n_members
    return Trunk(
        torch.cat([mean.new_zeros(members.n_hidden, mean.shape[1]), members.gain * mean]),
        [*(torch.block_diag(*weight) for weight in inner), last.flatten(0, 1) / n_members],
        [*biases[:-1], biases[-1] @ mean],
        n_members,
    )


def read_curve(stem: CurveLayer, column: int, step: float) -> Curve:
    """What a numeric column adds to the stem's output, up to a constant, from the stem itself."""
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
    return _tabulated(stem, column, torch.cat(points).unique(), step)


def read_input(stem: CurveLayer, column: int) -> Curve | Tensor:
    """What any numeric input adds to the stem's output: a curve of it, or a slope."""
    if stem.wide or not stem.n_columns:
        slope, ends = stem.linear.weight[:, column], stem.knots.new_tensor([-CLIP, CLIP])
        return Curve(ends, ends[:, None] * slope, 1.0)
    if column < stem.n_columns:
        return read_curve(stem, column, 1.0)
    return stem.linear.weight[:, column]


def _tabulated(stem: CurveLayer, column: int, bends: Tensor, step: float) -> Curve:
    if len(bends) == 1:
        bends = torch.cat([bends, bends + bends.abs() + 1])
    numeric = bends.new_zeros(len(bends), stem.linear.in_features)
    numeric[:, column] = bends
    values = stem(numeric, torch.zeros((len(bends), 0), dtype=torch.int64))
    return Curve(bends, values - values[0], step)


def _increases(points: Tensor) -> bool:
    """Whether some points increase, until the last is repeated."""
    gaps = points.diff()
    return bool(((gaps >= _NARROWEST) | ((gaps == 0) & (points[1:] == points[-1]))).all())
