"""How a report that was saved without a format version is brought up to the present one."""

from typing import Any


def migrate_report(state: dict[str, Any]) -> dict[str, Any]:
    """The attributes of today's ``AuditReport``."""
    return state
