"""What a wrapper adds to the fit of a net, its own or that of the estimator which it wraps."""

from collections.abc import Callable
from dataclasses import dataclass

from skfairdro._data.encoder import ColumnEncoder, EncodedTable
from skfairdro._models.net import FittedNet
from skfairdro._training.state import TrainingMethod
from skfairdro._utils.types import Floats, Indices


@dataclass(frozen=True)
class Vote:
    """How a wrapper decides, if not by the net's logits.

    ``decide`` gives class indices, by the code that the wrapper's ``predict`` runs. ``scores``
    stand to those decisions as logits do, and guide the cut and the repair.
    """

    decide: Callable[[FittedNet, EncodedTable], Indices]
    scores: Callable[[FittedNet, EncodedTable], Floats]


@dataclass(frozen=True)
class TrainingExtras:
    """Pure functions of the net.

    ``methods`` also gets the number of epochs that it has been trained for. ``rescale`` gives the
    encoder for a built-in net that has not been trained yet. ``causes`` say why the wrapper may
    have left a model of no use, and ``weights_classes`` that it gives up accuracy for some class.
    ``robust`` says that it trains the net against moved rows, and ``strict`` that it refuses
    unknown levels, so that the net must name every level of its rows. With ``needs_units``, the
    encoder of a built-in net must have those of ``feature_scale="auto"``.
    """

    methods: Callable[[FittedNet, int], list[TrainingMethod]] = lambda net, epochs_before: []
    rescale: Callable[[ColumnEncoder], ColumnEncoder] = lambda encoder: encoder
    vote: Vote | None = None
    causes: Callable[[ColumnEncoder], list[str]] = lambda encoder: []
    weights_classes: bool = False
    robust: bool = False
    strict: bool = False
    needs_units: bool = False
