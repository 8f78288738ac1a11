"""From attacks and bounds on single rows to brackets on the whole distribution."""

from skfairdro.wdro._worst_case.box_sample import read_sample
from skfairdro.wdro._worst_case.sample import Sample

__all__ = ["Sample", "read_sample"]
