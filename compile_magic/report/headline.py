"""How a ``summary`` stores its parts: the answer, then its details. Views lay them out apart."""

from __future__ import annotations

_SEPARATOR = " · "


def joined(*parts: str | None) -> str:
    return _SEPARATOR.join(filter(None, parts))


def parts_of(summary: str) -> list[str]:
    """Split a summary into its parts, for layout only: what a result means is in its fields."""
    return summary.split(_SEPARATOR)
