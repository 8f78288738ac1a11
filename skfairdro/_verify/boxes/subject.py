"""What a prover on boxes is given to read."""

from dataclasses import dataclass

from skfairdro._data.points import Points
from skfairdro._models.black_box import BlackBox
from skfairdro._models.paths import ColumnPaths
from skfairdro._models.stack import NestedModel


@dataclass(frozen=True, eq=False)
class Subject:
    """What a prover is to read: the model of ``black_box``, on ``points``.

    ``decider`` is its final estimator, and ``traced`` leads from the columns of X to that one's
    inputs. Each of those inputs that moves is a function of one column of X alone, and for a
    numeric column an affine one.
    """

    black_box: BlackBox
    points: Points
    decider: NestedModel
    traced: ColumnPaths
