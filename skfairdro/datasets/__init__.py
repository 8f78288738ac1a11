"""Real tables to try the estimators on: three embedded ones, and the census on demand."""

from skfairdro.datasets._embedded import load_acs_income, load_letter, load_satimage

__all__ = ["load_acs_income", "load_letter", "load_satimage"]
