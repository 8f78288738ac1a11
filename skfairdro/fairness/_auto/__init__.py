"""``solver="auto"``: multipliers that follow the exact gap in training, then a last-layer repair.

Each cell, one rate of one group, has one signed multiplier, so the cost grows with the groups and
not with their pairs. Multipliers weight the rows' soft decisions in the loss, but step on the rates
of the hard ones: a bound on the mean of a sigmoid would not bound the gap that is promised.

Each kind of criterion has one ``Constraint`` that says how its cells are tracked and linearised.
"""
