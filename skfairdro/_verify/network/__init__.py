"""Networks as plain float64 functions, and what can be proved about them."""
