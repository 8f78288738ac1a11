"""Fitted models as values, and the one way to read any model."""
