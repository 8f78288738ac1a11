"""Confidence limits: on one figure, on the gap between proportions, and on a criterion's gap."""
