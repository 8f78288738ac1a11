"""Torch modules for tabular data."""

from skfairdro.networks._residual import ResidualBlock
from skfairdro.networks._tabular import TabularNet

__all__ = ["ResidualBlock", "TabularNet"]
