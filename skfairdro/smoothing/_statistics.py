"""From vote counts to certificates, by exact binomial tests."""

import bisect
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import bdtrc

from skfairdro._utils.types import Floats
from skfairdro.metrics._intervals import lower_bound
from skfairdro.smoothing._noise import FIRST_BLOCK, Noise


def certified_radius(votes: Any, n_samples: int, alpha: float, noise: Noise) -> Floats:
    """The radius that ``votes`` of ``n_samples`` certify; 0 where they show no majority."""
    return noise.radius(np.maximum(lower_bound(votes, n_samples, alpha), 0.5))


def reaches(radii: Any, radius: float) -> Any:
    """Which ``radii`` certify ``radius``. An abstention certifies nothing, not even 0."""
    return (radii > 0) & (radii >= radius)


def samples_needed(share: float, alpha: float) -> float:
    """The fewest unanimous votes that prove ``share``; infinite for a share of 1."""
    return math.floor(math.log(alpha) / math.log(share)) + 1 if share < 1 else math.inf


def convert_norm(radii: Floats, n_columns: Any, certified: float, asked: float) -> Floats:
    """The largest balls in the ``asked`` norm that fit inside those of the ``certified`` one."""
    return radii * np.maximum(n_columns, 1.0) ** min(0.0, 1 / asked - 1 / certified)


@dataclass(frozen=True)
class SequentialTest:
    """Whether a row is certified at one radius, decided as early as its votes allow.

    ``looks`` maps a number of draws to two counts of votes: below the first the answer is no,
    and from the second on it is yes. The last look is the test of ``certified_radius``. As votes
    are whole numbers, that test uses a little less than ``alpha``; the earlier looks share the
    rest. So the chance of a false yes, over all looks, is at most ``alpha``.
    """

    n_samples: int
    looks: dict[int, tuple[int, int]]

    @classmethod
    def plan(cls, radius: float, n_samples: int, alpha: float, noise: Noise) -> "SequentialTest":
        share = noise.share(radius)
        needed = bisect.bisect_left(
            range(n_samples + 1),
            True,
            key=lambda votes: reaches(certified_radius(votes, n_samples, alpha, noise), radius),
        )
        early = [2**i for i in range(n_samples.bit_length()) if FIRST_BLOCK <= 2**i < n_samples]
        spare = alpha - bdtrc(needed - 1, n_samples, share)
        looks = {}
        for n in early:
            yes = _fewest_votes(n, share, spare / len(early))
            no = min(_fewest_votes(n, share, 1 - alpha / 10) - 1, yes)
            looks[n] = no, yes
        return cls(n_samples, {**looks, n_samples: (needed, needed)})


def _fewest_votes(n: int, share: float, level: float) -> int:
    """The least k with P[Binomial(n, share) >= k] <= level, or n + 1."""
    return bisect.bisect_left(range(n + 1), True, key=lambda k: bdtrc(k - 1, n, share) <= level)
