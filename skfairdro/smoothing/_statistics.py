"""From vote counts to certificates, by exact binomial tests; and from those to figures by class."""

import bisect
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import bdtr, bdtrc

from skfairdro._utils.text import warn
from skfairdro._utils.types import Floats, Indices, Mask
from skfairdro._utils.validation import integer, number
from skfairdro.metrics._intervals.single import clopper_pearson, lower_bound
from skfairdro.smoothing._noise import FIRST_BLOCK, Noise

ALPHA = number(0, 0.5, "()")
_MOST_SAMPLES_ADVISED = 10**8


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


def largest_radius(n_samples: Any, alpha: Any, noise: Noise) -> float:
    """The radius of a unanimous vote. Samples that can certify nothing are refused."""
    integer(1).check("n_samples", n_samples)
    ALPHA.check("alpha", alpha)
    largest = float(certified_radius(n_samples, n_samples, alpha, noise))
    if largest <= 0:
        raise ValueError(
            f"n_samples={n_samples} is too few to certify anything at alpha={alpha}: even a "
            f"unanimous vote would abstain. Raise n_samples to at least "
            f"{samples_needed(0.5, alpha)}, and to thousands for useful radii, or raise alpha."
        )
    return largest


def check_reachable(radius: float, n_samples: int, alpha: float, noise: Noise) -> None:
    """Warn of a radius that no row can be certified at."""
    largest = largest_radius(n_samples, alpha, noise)
    if radius <= largest:
        return
    needed = samples_needed(noise.share(radius), alpha)
    remedy = "No practical number of samples reaches it: fit with a larger sigma."
    if math.isfinite(needed) and needed <= _MOST_SAMPLES_ADVISED:
        remedy = f"Raise n_samples to at least {needed:,}, or fit with a larger sigma."
    warn(
        f"No row can be certified at radius {radius:g}: with sigma={noise.sigma:g} and "
        f"alpha={alpha:g}, n_samples={n_samples:,} reaches at most {largest:.3g}. {remedy}"
    )


def warn_of_few_votes(n_samples: int) -> None:
    """Warn if ``predict`` has too few votes to stand for the classifier that is certified."""
    if (chance := float(bdtr(n_samples // 2, n_samples, 0.6))) > 0.01:
        warn(
            f"With n_samples={n_samples}, predict misses the certified label {chance:.0%} of the "
            "time where 60% of all votes would go to it. Radii are about the winner of unlimited "
            "votes: raise n_samples to 200 or more for predict to follow them."
        )


def class_table(certified: Mask, y: Indices, classes: Any, confidence: float) -> pd.DataFrame:
    """The share of each class's rows that are ``certified``; NaN for a class without rows."""
    sizes = np.bincount(y, minlength=len(classes))
    hits = np.bincount(y[certified], minlength=len(classes))
    lower, upper = clopper_pearson(hits, sizes, 1 - confidence)
    columns = {
        "certified_accuracy": hits / np.where(sizes > 0, sizes, np.nan),
        "lower": lower,
        "upper": upper,
        "n_certified": hits,
        "n_rows": sizes,
    }
    return pd.DataFrame(columns, index=pd.Index(classes, name="class"))


def worst_class_summary(table: pd.DataFrame, confidence: float) -> dict[str, Any]:
    """One ``class_table`` in a few figures.

    The lower bound holds for all its classes at once, and so is 0 if one has no rows.
    """
    accuracy = table["certified_accuracy"]
    hits, sizes = table["n_certified"].to_numpy(), table["n_rows"].to_numpy()
    return {
        "certified_accuracy": hits.sum() / sizes.sum(),
        "worst_class": accuracy.idxmin(),
        "worst_class_accuracy": accuracy.min(),
        "worst_class_lower": lower_bound(hits, sizes, (1 - confidence) / len(table)).min(),
        "class_std": accuracy.std(ddof=0),
    }


@dataclass(frozen=True)
class MarginConfusion:
    """``matrix[i, j]`` is the share of class j that fails, with class i as its strongest rival.

    A row fails if its own class leads by at most the margin, in shares of the votes. The diagonal
    is zero, and each column sums to that class's margin error.
    """

    matrix: Floats
    rival: Indices
    fails: Mask

    @classmethod
    def measure(
        cls, shares: Floats, y: Indices, weight: Floats, margin: float
    ) -> "MarginConfusion":
        """From each row's shares of the votes by class, its class and its weight."""
        n_classes, every = shares.shape[1], np.arange(len(y))
        others = np.where(np.arange(n_classes) == y[:, None], -1.0, shares)
        rival = others.argmax(axis=1)
        fails = shares[every, y] <= others[every, rival] + margin
        cells = np.bincount(rival * n_classes + y, weight * fails, minlength=n_classes**2)
        totals = np.bincount(y, weight, minlength=n_classes)
        matrix = cells.reshape(n_classes, n_classes) / np.where(totals > 0, totals, 1)
        return cls(matrix, rival, fails)

    def leading(self) -> tuple[float, Floats]:
        """The top singular value and its gradient in the matrix, u v^T."""
        u, values, vt = np.linalg.svd(self.matrix)
        return float(values[0]), np.outer(np.abs(u[:, 0]), np.abs(vt[0]))

    def worst_class_bound(self) -> float:
        """sqrt(K) times the top singular value, which no column sum exceeds."""
        return math.sqrt(len(self.matrix)) * self.leading()[0]
