"""The experiments behind ``skfairdro benchmark``."""
