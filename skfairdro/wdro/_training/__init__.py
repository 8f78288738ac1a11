"""Training a net against the worst case."""
