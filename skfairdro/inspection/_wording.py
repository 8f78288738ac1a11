"""Small pieces of the sentences in a report."""


def spoken(name: str) -> str:
    """One of our own identifiers as words."""
    return name.replace("_", " ")


def percent(level: float) -> str:
    """A confidence level, with no digit rounded away."""
    return f"{100 * level:.10g}%"


def rows(count: int) -> str:
    """A number of rows."""
    return f"{count:,} row{'' if count == 1 else 's'}"
