"""What tells one report from every other."""

from __future__ import annotations

import uuid
from datetime import UTC, datetime
from typing import Any


def stamp() -> dict[str, Any]:
    """A new report's id and time."""
    return {"id": uuid.uuid4().hex, "created": datetime.now(UTC).isoformat(timespec="seconds")}
