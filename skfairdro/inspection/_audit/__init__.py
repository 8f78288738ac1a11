"""The audit of a model: what it reads, what it claims, and the report."""
