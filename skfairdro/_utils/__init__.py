"""Parameter rules, limits, optional imports, the wording of messages and type aliases."""
