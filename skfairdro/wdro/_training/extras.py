"""Which training method a fit uses, whoever owns the net."""

from dataclasses import dataclass
from typing import Any

from skfairdro._data.domain import integer_dtypes
from skfairdro._data.movement import Movement
from skfairdro._models.net import FittedNet
from skfairdro._training.state import TrainingMethod
from skfairdro._utils import limits
from skfairdro._verify import Uncertifiable, read_module
from skfairdro.networks._curves.architecture import Curves
from skfairdro.wdro._ball import Ball
from skfairdro.wdro._losses import MarginLoss
from skfairdro.wdro._training.allowed import DomainRequest
from skfairdro.wdro._training.domain_adversary import DomainAdversary
from skfairdro.wdro._training.linear import ConvexFinish
from skfairdro.wdro._training.methods import METHODS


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

    @property
    def _changes_levels(self) -> bool:
        return self.category_cost is not None and len(self.category_cost) > 0

    @property
    def _restricted(self) -> bool:
        return self._changes_levels or self.feature_range is not None

    def resolve(self, net: FittedNet) -> str | None:
        """The method for ``net``: by default the Lipschitz penalty, if the net has a constant.

        Only an adversary follows changes of level, ranges and whole numbers.
        """
        if self.training == "auto" and self._restricted:
            return "adversarial"
        if self.training in ("lipschitz", "gradient") and self._changes_levels:
            raise ValueError(
                f"training={self.training!r} cannot apply with category_cost: it penalises slopes, "
                "which say nothing of a change of level. Use training='adversarial'."
            )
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

    def methods(self, table: Any, net: FittedNet, epochs_before: int) -> list[TrainingMethod]:
        """Only the size and the dtypes of ``table`` are read, as some rows may be held out."""
        movement = Movement.resolve(net.encoder, self.feature_scale, self._changes_levels)
        method = self.resolve(net)
        limits.MOVABLE_CELLS.check(table.shape[0] * len(movement.columns), "X")
        if method == "lipschitz" and net.architecture.linear_layer and self.alone:
            return [ConvexFinish(self.ball, movement, self.loss)]
        if method is None or not self.ball.radius:
            return []
        if method == "adversarial" and self._restricted:
            domain = self.feature_scale, self.category_cost, self.feature_range
            asked = DomainRequest(*domain, integer_dtypes(table, net.encoder))
            return [DomainAdversary(self.ball, movement, self.loss, asked)]
        return [METHODS[method](self.ball, movement, self.loss)]
