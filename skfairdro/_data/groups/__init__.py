"""The one reading of ``sensitive_features``, shared by fit, metrics and scorers."""
