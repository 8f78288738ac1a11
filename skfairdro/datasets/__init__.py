"""Real tables to try the estimators on: three embedded ones, and the census on demand."""

from skfairdro.datasets._acs import fetch_acs
from skfairdro.datasets._embedded import load_acs_income, load_letter, load_satimage

__all__ = ["fetch_acs", "load_acs_income", "load_letter", "load_satimage"]
