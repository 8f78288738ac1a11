"""Which training method a fit uses, whoever owns the net."""

from dataclasses import dataclass
from typing import Any

from skfairdro._data.movement import Movement
from skfairdro._models.forward import is_linear
from skfairdro._training.extras import Host, TrainingMethod
from skfairdro._utils import limits
from skfairdro.networks import TabularNet
from skfairdro.wdro._ball import Ball
from skfairdro.wdro._losses import MarginLoss
from skfairdro.wdro._parsing.modules import Uncertifiable
from skfairdro.wdro._robust_training.constant import training_constant
from skfairdro.wdro._robust_training.linear import ConvexFinish
from skfairdro.wdro._robust_training.methods import METHODS


@dataclass
class RobustHost(Host):
    """Resolves ``training`` once the net exists. ``alone`` says that nothing else constrains it."""

    ball: Ball
    loss: MarginLoss
    feature_scale: Any
    training: str | None
    n_rows: int
    alone: bool

    def methods(self, model: Any) -> list[TrainingMethod]:
        movement = Movement.resolve(model.encoder_, self.feature_scale)
        limits.MOVABLE_CELLS.check(self.n_rows * len(movement.columns), "X")
        module = model.module_
        if self.training == "auto" and model.max_epochs == 0:
            self.training = None
        if self.training in ("auto", "lipschitz") and not isinstance(module, TabularNet):
            self.training = self._for_own_module(model, movement)
        elif self.training == "auto":
            self.training = "lipschitz"
        linear = is_linear(module)
        if self.training == "lipschitz" and linear and self.alone:
            return [ConvexFinish(self.ball, movement, self.loss)]
        if self.training is None or not self.ball.radius:
            return []
        return [METHODS[self.training](self.ball, movement, self.loss)]

    def _for_own_module(self, model: Any, movement: Movement) -> str:
        """The Lipschitz penalty, if the user's module has a constant."""
        encoder = model.encoder_
        sizes = encoder.n_numeric_inputs, sum(encoder.level_counts)
        try:
            training_constant(
                model.module_,
                *sizes,
                movement.columns,
                movement.step,
                self.ball.norm,
                self.loss.regression,
            )
        except Uncertifiable as refusal:
            if self.training == "auto":
                return "adversarial"
            raise ValueError(
                f"training='lipschitz' cannot apply: {refusal} Use training='adversarial'."
            ) from None
        return "lipschitz"
