"""What the barrier kept the repeats from doing. Plain data."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from compile_magic.compiler.captured import Position


class Effect(Enum):
    """A way for code to change the world outside its own thread's memory."""

    FILE = auto()
    ROW = auto()
    REQUEST = auto()
    PROCESS = auto()
    MESSAGE = auto()
    """Anything that is handed to another thread or process."""
    TRACKER = auto()
    NATIVE = auto()
    """A call into native code that we do not know, and that was seen to write."""


class Outcome(Enum):
    LEFT_OUT = auto()
    SCRATCH_COPY = auto()
    """Done to a copy, because the step reads it back. Its cost is in the timing."""
    REFUSED = auto()
    """The repeat was stopped, because it could not go on without the effect."""
    HAPPENED = auto()
    """The effect really happened, because it was noticed only afterwards."""


@dataclass(frozen=True)
class LeftOut:
    effect: Effect
    position: Position
    """The innermost line of the user's that leads to the effect, or else a library's line."""
    outcome: Outcome = Outcome.LEFT_OUT
