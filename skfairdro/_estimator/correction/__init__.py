"""Taking over the estimator whose scores a net will correct."""
