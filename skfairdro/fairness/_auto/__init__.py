"""``solver="auto"``: multipliers that follow the exact gap in training, then a last-layer repair.

Each kind of criterion has one ``Constraint`` that says how its cells are tracked and linearised.
"""
