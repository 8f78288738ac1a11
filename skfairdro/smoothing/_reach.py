"""What a number of samples can certify, and what to tell the user who asks for more."""

import math
from typing import Any

from scipy.special import bdtr

from skfairdro._utils.text import warn
from skfairdro._utils.validation import check_parameters, integer, number
from skfairdro.smoothing._noise import Noise
from skfairdro.smoothing._statistics import certified_radius, samples_needed

ALPHA = number(0, 0.5, "()")
_MOST_SAMPLES_ADVISED = 10**8


def largest_radius(n_samples: Any, alpha: Any, noise: Noise) -> float:
    """The radius of a unanimous vote. Samples that can certify nothing are refused."""
    check_parameters(
        {"n_samples": integer(1), "alpha": ALPHA}, {"n_samples": n_samples, "alpha": alpha}
    )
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
