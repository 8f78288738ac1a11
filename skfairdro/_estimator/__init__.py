"""What every estimator shares: parameters, fitting, wrapping another model, and saving."""
