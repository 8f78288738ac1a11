"""Ensembles of trees in one form, and the leaves that a box reaches."""
