"""What the search for a fault found, as plain data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from compile_magic.backends.code import Code
from compile_magic.compiler.captured import Statement
from compile_magic.measure.statistics import Comparison
from compile_magic.report.model import FaultStage


class Ending(Enum):
    DONE = auto()
    OUT_OF_TIME = auto()
    INTERRUPTED = auto()


class Way(Enum):
    OPTION = auto()
    SWITCH = auto()
    EAGER_LINES = auto()
    GRAPH_BREAKS = auto()


@dataclass(frozen=True)
class WayRound:
    """A workaround for the fault, which was checked and timed."""

    way: Way
    code: Code
    median_s: float
    comparison: Comparison


@dataclass(frozen=True, kw_only=True)
class Located:
    stage: FaultStage | None = None
    region: Sequence[Statement] = ()
    """The fewest statements in a row that were seen to have the fault when compiled alone."""
    is_narrowed: bool = False
    """False if the search ended with a wider region than it might have found."""
    is_everywhere: bool = False
    """Whether the rest has the fault too, so that it has no one place."""
    way_round: WayRound | None = None
    reproducer: str | None = None
    compiles: int = 0
    ending: Ending = Ending.DONE
