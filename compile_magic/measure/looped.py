"""What was seen of the loop around a step, and what a faster step makes of it. Plain data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from compile_magic.compiler.captured import Position
from compile_magic.report.model import LoaderTrial, PartKind, RecompileCause, Stream

_SLOWER_IN_A_LOOP = 1.3
"""How much longer a step may take among a loop's other work than repeated alone, as with cold
caches. More than that is other work on the step's lines, which does not gain."""


@dataclass(frozen=True)
class Part:
    kind: PartKind
    time_s: float
    position: Position


@dataclass(frozen=True, kw_only=True)
class LoaderFacts:
    workers: int
    pins_memory: bool
    keeps_workers: bool
    is_iterable: bool
    cores: int


@dataclass(frozen=True, kw_only=True)
class Looped:
    position: Position
    passes: int
    parts: Sequence[Part]
    steps_per_pass: float
    is_timed_whole: bool = False
    """Whether the timed step is the loop itself, of which a pass is a fraction."""
    recompiles: Sequence[RecompileCause] = ()
    loader: LoaderFacts | None = None
    loader_trials: Sequence[LoaderTrial] = ()
    copies_block: bool = False
    waits_in_each_pass: Position | None = None
    stream: Stream | None = None

    def time_s(self, *kinds: PartKind) -> float:
        """The time of a pass, or of its parts of some kinds."""
        return sum(part.time_s for part in self.parts if part.kind in kinds or not kinds)

    def time_with_s(self, speedup: float, step_s: float, *, on_accelerator: bool) -> float:
        """A pass, once its step, which takes ``step_s`` alone, is ``speedup`` times as fast.

        An accelerator works on while the host loads, so its time shows in the waits and copies,
        or not at all. The host's own work is then the bound.
        """
        gaining_s = self.time_s("step", "wait", "copy") if on_accelerator else self.time_s("step")
        slack = 1.0 if on_accelerator else _SLOWER_IN_A_LOOP
        gaining_s = min(gaining_s, slack * step_s * self.steps_per_pass)
        host_s = self.time_s("data", "other") + min(self.time_s("step"), gaining_s) / speedup
        return max(self.time_s() - gaining_s * (1 - 1 / speedup), host_s)


class NoPatch(Enum):
    """Why ``--patch`` wrote nothing."""

    NOT_RIGHT = auto()
    NO_WINNER = auto()
    NOT_A_FILE = auto()
    FILE_CHANGED = auto()
    NO_PLACE = auto()


@dataclass(frozen=True)
class Patched:
    path: str
    problem: NoPatch | None = None
