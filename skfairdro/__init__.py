"""Neural networks whose fairness and robustness are stated as numbers and then kept."""

from skfairdro._version import __version__

__all__ = ["__version__"]
