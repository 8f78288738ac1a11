"""Networks as plain float64 functions, and the one relaxation that bounds them on a region."""
