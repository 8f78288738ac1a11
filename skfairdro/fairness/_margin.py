"""How far inside its bound a fit aims, so that the bound holds for new rows too."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from skfairdro._models.predictions import Predictions
from skfairdro._utils.types import Floats, Mask
from skfairdro._utils.validation import is_auto
from skfairdro.metrics._cells import Cells, DistributionCells
from skfairdro.metrics._intervals.noise import Noise

_LEVEL = 0.9
_TWO_GROUPS = 1.645  # the standard errors that their gap stays within at that level
_SCARCE, _NOISY = (0.85, 1.0), (0.5, 0.8)  # shares of the bound that chance may use up
_HEADROOM = 1.15  # on the rows that are asked for
_TINY = 0.9  # of a pair's variance, that is one cell's
_LEAST_ROOM = 0.15  # standard errors; rates move in jumps, and cannot be made equal
_CLOSEST_DISTRIBUTIONS = 1.5  # standard errors of a mean, by which two samples differ anyway


class Aim(NamedTuple):
    """A ``bound`` that must hold when each of the ``cells`` is off by its margin, either way.

    The margins are in the units of the cells' values. A negative one is a tolerance. ``tiny``
    marks the cells that keep theirs on the training rows too.
    """

    cells: Cells
    bound: float
    margins: Any = 0.0
    tiny: Any = False

    @classmethod
    def at(cls, cells: Cells, bound: float, margin: Any, point: Predictions) -> "Aim":
        """What the parameter ``margin`` asks of a model that now predicts ``point``."""
        if margin is None:
            return cls(cells, bound)
        noise = Noise(cells, point.predicted, point.proba)
        margins = cell_margins(noise, bound, margin, noise.distances)
        return cls(cells, bound, margins, _is_tiny(noise, bound))

    def on_given_rows(self) -> "Aim":
        """What is asked of the gap on the training rows."""
        return Aim(self.cells, self.bound, self.tiny * np.minimum(self.margins, 0))

    def tightened(self, factor: float) -> "Aim":
        """The same, with ``factor`` times the room."""
        return Aim(self.cells, factor * self.bound, factor * self.margins)

    def excess(self, point: Predictions) -> float:
        """How far the gap is above the aim.

        A gap exactly at a positive bound counts as above it, so that no rounding can make it so.
        """
        gap = self.cells.partial_gap(point.predicted, point.proba, self.margins)
        return (gap - self.bound * (1 - 1e-9)) / self.cells.unit


def cell_margins(noise: Noise, bound: float, margin: Any, evidence: Floats) -> Floats:
    """The margin of each cell. ``evidence`` is its distance from its partner before any steering.

    Cells are kept around a common centre, each within its room: half the bound less its margin.
    Where the rows suffice, any two are then ``margin`` standard errors inside the bound.

    A cell whose error is as large as the bound has no such room, and steering it to the centre
    would put that error into the model. It is left where it is while chance explains its distance,
    and is brought the closer, the clearer the evidence.
    """
    if noise.cells.criterion.on_decisions and bound >= 1:  # no population can break it
        return np.zeros(noise.errors.shape)
    chance = max(noise.errors_by_chance(_LEVEL), _TWO_GROUPS)
    # With many groups only some pairs are at the bound, so less than all of chance will do.
    asked = (chance + _TWO_GROUPS) / 2 if is_auto(margin) else margin
    if isinstance(noise.cells, DistributionCells):
        error = noise.errors.max()
        inside = min(asked * error, max(bound - _CLOSEST_DISTRIBUTIONS * error, 0))
        return np.full(noise.errors.shape, inside / 2)
    reach = chance * noise.errors
    used = reach / (bound + 1e-300)  # the rows suffice while this is under 1 for every cell
    noisy = np.interp(used.max(), _SCARCE, (0, 1)) * np.interp(used, _NOISY, (0, 1))
    reach = reach + bound * _is_tiny(noise, bound)  # it must be clearly outside the bound
    kept = reach * np.square(reach / np.maximum(evidence, reach + 1e-300))
    least = np.maximum(
        noisy * kept * noise.parts / (noise.errors + 1e-300), _LEAST_ROOM * noise.parts
    )
    room = bound / 2 - asked * noise.parts
    # The room that one cell lacks, the others of its stratum give up.
    strata = noise.cells.groups.strata
    lacking = ((least - room) * (1 - noisy))[..., strata].max(axis=-1, initial=0)
    room = np.maximum(room - lacking.repeat(strata.shape[1], axis=-1), least)
    return (bound / 2 - room) * noise.unit


def _is_tiny(noise: Noise, bound: float) -> Mask:
    """The cells of so few rows that they can be moved only by moving everyone."""
    return noise.parts > np.maximum(bound, _TINY * noise.errors)


def may_be_noisy(cells: Cells, bound: float) -> Mask:
    """Before there is a model: whether a cell's sampling error may come near the bound."""
    return bound / cells.unit < 1 / np.sqrt(np.maximum(cells.sizes, 1))


def rows_to_suffice(noise: Noise, bound: float) -> Floats:
    """For each group, by what factor its rows must grow to suffice; 1 for all if they do.

    The rows suffice if groups of equal values would show a gap within the bound 9 times in 10.
    A little more is asked, since the margins begin to give way before that.
    """
    limit, chance = np.mean(_SCARCE) * bound, noise.errors_by_chance(_LEVEL)
    if chance * noise.errors.max() <= limit:
        return np.ones(noise.errors.shape[-1])
    # Once the small groups have grown, any pair may be the widest. The errors are uncertain too.
    allowed = np.square(limit / max(chance, -ndtri((1 - _LEVEL) / 2 / noise.n_gaps))) / _HEADROOM
    own = noise.parts * noise.errors  # the cell's part of its gap's variance
    spare = allowed - (np.square(noise.errors) - own) if noise.n_gaps == 1 else 0
    return np.maximum(own / np.maximum(spare, allowed / 2), 1).max(axis=(0, 1))
