"""Lipschitz constants of a network, which hold for moves of any length."""
