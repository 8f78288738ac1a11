"""The one training loop, and the hooks through which each method takes part in it."""
