"""A stub until its last user has switched."""

from skfairdro.wdro._worst_case.gap_pairs import joint_sampling_constant, population_gap

__all__ = ["joint_sampling_constant", "population_gap"]
