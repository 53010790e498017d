"""The id and creation time that tell one report from every other."""

from __future__ import annotations

import uuid
from datetime import datetime, timezone
from typing import Any


def stamp() -> dict[str, Any]:
    """A new report's id and time."""
    return {
        "id": uuid.uuid4().hex,
        "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),
    }
