"""The ``skfairdro`` command: the demo and the papers' experiments."""
