"""What came of ``--export``, as plain data."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from compile_magic.compiler.captured import Position
from compile_magic.measure.checked import Check


class Hitch(Enum):
    """Why a file was not written, or not tried."""

    NO_RIGHT_VARIANT = auto()
    NOT_ONE_CALL = auto()
    CHANGES_STATE = auto()
    DEPENDS_ON_DATA = auto()
    FAILED = auto()
    TOO_LONG = auto()
    INTERRUPTED = auto()
    NO_CACHES = auto()
    FAILS_AFRESH = auto()
    WRONG_AFRESH = auto()
    CACHES_MISSED = auto()
    CANNOT_BE_SENT = auto()
    """The step does not pickle. With either of these two, the caches are still written."""


@dataclass(frozen=True, kw_only=True)
class Exported:
    path: str
    """As it was typed."""
    size_bytes: int | None = None
    """None if it was not written."""
    hitch: Hitch | None = None
    message: str = ""
    position: Position | None = None
    first_answer_s: float | None = None
    median_s: float | None = None
    speedup: float | None = None
    check: Check | None = None
    is_dynamic: bool = False
    is_plainer: bool = False
    """Whether a package returns a dict or tuple, where the target returns an object."""

    @property
    def is_package(self) -> bool:
        return is_package(self.path)


def is_package(path: str) -> bool:
    return path.lower().endswith(".pt2")
