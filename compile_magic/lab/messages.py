"""What the notebook and the lab's worker tell each other."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from compile_magic.compiler.inductor.editable import Original
from compile_magic.measure.call import KernelCall
from compile_magic.measure.tried import Inputs
from compile_magic.settings.lab import TrySettings


@dataclass(frozen=True, kw_only=True)
class Load:
    """Build the original, and run it alone on each kind of input. The answer is ``Loaded``."""

    original: Original
    call: KernelCall
    threads: int
    refused: frozenset[Inputs]
    """The kinds of input on which the original is known to end the process."""


@dataclass(frozen=True)
class Loaded:
    pass


@dataclass(frozen=True)
class Try:
    """Try this against the kernel that was loaded last. The answer is a ``Tried``."""

    text: str
    settings: TrySettings


@dataclass(frozen=True)
class Unable:
    """The answer where the fault is not the edit's, as when memory runs out."""

    reason: str


class Task(Enum):
    PREPARING = auto()
    REHEARSING = auto()
    BUILDING = auto()
    LAUNCHING = auto()
    COMPARING = auto()
    TIMING = auto()


@dataclass(frozen=True)
class Started:
    """Sent before each task, so that the notebook knows what to blame for silence or death."""

    task: Task
    limit_s: float = 600.0
    inputs: Inputs | None = None
