"""Bounds on a ball of free numeric moves around each row."""
