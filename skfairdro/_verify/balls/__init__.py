"""Bounds on a model's outputs around each row, with one prover a file."""
