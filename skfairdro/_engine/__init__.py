"""What every estimator shares: columns, the training loop, prediction and saved state."""

from skfairdro._engine._base import NetEstimator
from skfairdro._engine._classifier import NetClassifier
from skfairdro._engine._columns import ColumnEncoder
from skfairdro._engine._forward import forward
from skfairdro._engine._losses import Loss
from skfairdro._engine._methods import Host, Stepper, TrainingMethod
from skfairdro._engine._movement import Movement
from skfairdro._engine._run import Run
from skfairdro._engine._state import saved
from skfairdro._engine._table import Batch, Table

__all__ = [
    "Batch",
    "ColumnEncoder",
    "Host",
    "Loss",
    "Movement",
    "NetClassifier",
    "NetEstimator",
    "Run",
    "Stepper",
    "Table",
    "TrainingMethod",
    "forward",
    "saved",
]
