"""Parameter rules, limits, refusals, settings, norms, the wording of messages and type aliases."""
