"""Saved files: what is written today, and how each earlier format is opened."""
