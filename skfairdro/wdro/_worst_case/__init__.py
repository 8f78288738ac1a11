"""From attacks and bounds on single rows to brackets on the whole distribution."""

from skfairdro.wdro._worst_case.sample import Sample, read_sample

__all__ = ["Sample", "read_sample"]
