"""What a run has left changed. Plain data."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto


class Cause(Enum):
    NO_COPY = auto()
    """A tensor that was written without notice, and was too large to copy beforehand."""
    NO_WAY_BACK = auto()
    SHARED = auto()
    """The step and another thread both write it."""


@dataclass(frozen=True)
class Difference:
    path: str
    cause: Cause
