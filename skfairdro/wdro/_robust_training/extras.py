"""Which training method a fit uses, whoever owns the net."""

from dataclasses import dataclass
from typing import Any

from skfairdro._data.movement import Movement
from skfairdro._models.net import FittedNet
from skfairdro._training.state import TrainingMethod
from skfairdro._utils import limits
from skfairdro.networks._curves.architecture import Curves
from skfairdro.wdro._ball import Ball
from skfairdro.wdro._losses import MarginLoss
from skfairdro.wdro._parsing.modules import Uncertifiable, read_module
from skfairdro.wdro._robust_training.linear import ConvexFinish
from skfairdro.wdro._robust_training.methods import METHODS


@dataclass(frozen=True)
class RobustTraining:
    """The ``training`` that was asked for. ``alone`` says that nothing else constrains the net."""

    ball: Ball
    loss: MarginLoss
    feature_scale: Any
    training: str | None
    alone: bool
    category_cost: Any = None
    feature_range: Any = None

    def resolve(self, net: FittedNet) -> str | None:
        """The method for ``net``: by default the Lipschitz penalty, if the net has a constant."""
        if self.training == "gradient" and isinstance(net.architecture, Curves):
            raise ValueError(
                "training='gradient' cannot apply to a curves net, whose gradient at a row says "
                "little of a move past the next knot. Use training='adversarial'."
            )
        if self.training not in ("auto", "lipschitz"):
            return self.training
        try:
            read_module(net.module, net.architecture.n_inputs(net.encoder), training=True)
        except Uncertifiable as refusal:
            if self.training == "auto":
                return "adversarial"
            raise ValueError(
                f"training='lipschitz' cannot apply: {refusal} Use training='adversarial'."
            ) from None
        return "lipschitz"

    def methods(self, n_rows: int, net: FittedNet, epochs_before: int) -> list[TrainingMethod]:
        movement = Movement.resolve(net.encoder, self.feature_scale, bool(self.category_cost))
        method = self.resolve(net)
        limits.MOVABLE_CELLS.check(n_rows * len(movement.columns), "X")
        if method == "lipschitz" and net.architecture.linear_layer and self.alone:
            return [ConvexFinish(self.ball, movement, self.loss)]
        if method is None or not self.ball.radius:
            return []
        return [METHODS[method](self.ball, movement, self.loss)]
