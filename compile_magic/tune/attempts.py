"""What a search has tried, and what came of each: the plain data that its policy decides by."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from compile_magic.backends.config import Config
from compile_magic.compiler.captured import Capture
from compile_magic.measure.statistics import LEAST_GAP, Comparison
from compile_magic.tune.moves.move import Move
from compile_magic.tune.shares import Shares

_UNSURE_GAP = 1.2
"""What a trial must gain where its short timing is too noisy to show that it is faster."""
_SAME_MEMORY = 0.02
_DEVICE_BOUND = 0.3
"""Under this share of Python and launches, a step's time on a GPU is the same in any process."""
_STEADIER = 2
"""Times that are this much steadier than their ratio to eager's do not share eager's noise."""


@dataclass(frozen=True)
class Candidate:
    config: Config
    base: Config | None = None
    """The trial that it builds on."""
    moves: tuple[Move, ...] = ()
    more_s: float = 0.0
    is_sure: bool = False
    """Whether it is so likely to win that others may build on it before it has."""
    is_all_at_once: bool = False
    """Whether it is the one that makes every customary move."""

    @property
    def name(self) -> str:
        """What it adds to its base. A move that a later one takes out again is not named."""
        kept = (move for move in self.moves if self.base and self._without(move) != self.config)
        return " + ".join(move.name for move in kept) or self.config.label

    def _without(self, left_out: Move) -> Config:
        config = self.base or Config()
        for move in (move for move in self.moves if move is not left_out):
            config = move.apply(config) or config
        return config

    @property
    def cost(self) -> float:
        """In plain compiles."""
        if not self.config.is_compiled:
            return 0.0
        return max((move.cost for move in self.moves), default=1.0)

    @property
    def changes_answer(self) -> bool:
        """Whether it does so in a way that its base does not."""
        return self.config.rewrites.lossy != (self.base or Config()).rewrites.lossy


class TrialState(Enum):
    RUNNING = auto()
    TIMED = auto()
    REJECTED = auto()
    """It failed, crashed, gave a wrong answer or was over the bound on its error."""
    SLOW_UNCOMPILED = auto()
    """It was timed with no compiler, and gained nothing."""
    STOPPED = auto()
    SKIPPED = auto()


@dataclass(frozen=True)
class TrialResult:
    """What a trial found."""

    ending: TrialState
    reason: str = ""
    against_baseline: Comparison | None = None
    median_s: float | None = None
    median_noise: float = math.inf
    """The half-width of that time's own interval, as a fraction of it."""
    error: float | None = None
    peak_memory_bytes: int | None = None
    fits: bool = True
    compile_s: float | None = None
    check_s: float = 0.0
    """What its check of one step took."""
    is_whole: bool = True
    """False if it did not compile, or only in pieces."""
    ran_out_of_memory: bool = False
    capture: Capture | None = field(default=None, repr=False)


_BASELINE = TrialResult(TrialState.TIMED, "", Comparison(1.0, (1.0, 1.0), "no_difference"))


@dataclass(frozen=True)
class TrialRecord:
    candidate: Candidate
    outcome: TrialResult = TrialResult(TrialState.RUNNING)
    spent_s: float | None = None
    over_best: tuple[str, float] | None = None
    """The label of the best before it, and its speed over that one's."""
    took_over: bool = False
    """Whether it became the best of the compiled trials, or of the uncompiled ones."""
    shares: Shares | None = None
    """Its own profile, if it became the best."""
    is_earlier: bool = False
    """Whether it is from an earlier search of the same step."""

    @property
    def config(self) -> Config:
        return self.candidate.config

    @property
    def speedup(self) -> float:
        return self.outcome.against_baseline.speedup if self.outcome.against_baseline else 0.0


@dataclass(frozen=True)
class Edge:
    """One trial's speed over another's."""

    speed: float
    noise: float
    """How far from 1 chance may have put that."""


def best_of(attempts: Sequence[TrialRecord], *, compiled: bool = True) -> TrialRecord | None:
    """The best compiled trial, or uncompiled one. ``attempts`` are in the order of their ends."""
    alike = (attempt for attempt in reversed(attempts) if attempt.config.is_compiled == compiled)
    return next((attempt for attempt in alike if attempt.took_over), None)


def leaders(attempts: Sequence[TrialRecord]) -> list[TrialRecord]:
    """The best compiled trial, and the best uncompiled one if that may win. The likelier first."""
    compiled, plain = best_of(attempts), best_of(attempts, compiled=False)
    if compiled is None or plain is None:
        return list(filter(None, [compiled, plain]))
    if LEAST_GAP * plain.speedup >= compiled.speedup or not compiled.outcome.fits:
        return [plain, compiled]
    return [compiled, plain] if _UNSURE_GAP * plain.speedup >= compiled.speedup else [compiled]


def with_no_compiler(outcome: TrialResult, best: TrialRecord | None) -> TrialResult:
    """An uncompiled trial counts only if it beats the baseline, and the ``best`` such before it."""
    found = outcome.against_baseline
    if found is None:
        return outcome
    if not outcome.fits:
        return replace(outcome, ending=TrialState.REJECTED)
    before = best.outcome if best else _BASELINE
    if takes_over(outcome, before, _by_speedups(outcome, before), is_preferred=False):
        return outcome
    than = f"`{best.config.label}`" if best else "the step as it is"
    reason = f"It is not shown to be faster than {than}."
    return replace(outcome, ending=TrialState.SLOW_UNCOMPILED, reason=reason)


def _by_speedups(new: TrialResult, best: TrialResult) -> Edge:
    own, other = new.against_baseline, best.against_baseline
    if own is None or other is None:
        return Edge(0.0, math.inf)
    return Edge(own.speedup / other.speedup, math.hypot(own.half_width, other.half_width))


def _by_times(new: TrialResult, best: TrialResult) -> Edge:
    speed = (best.median_s or 0.0) / (new.median_s or math.inf)
    return Edge(speed, math.hypot(new.median_noise, best.median_noise))


def edge_over(new: TrialRecord, best: TrialRecord, *, on_accelerator: bool) -> Edge:
    """Each was timed against the baseline in its own process, and Python's speed drifts.

    A speed-up cancels that drift from a step that is mostly Python, but adds it to one that is not.
    """
    edge, by_times = _by_speedups(new.outcome, best.outcome), _by_times(new.outcome, best.outcome)
    is_busy = best.shares is not None and best.shares.overhead < _DEVICE_BOUND
    has_graphs, had_graphs = new.config.wants_cuda_graphs, best.config.wants_cuda_graphs
    is_steady = has_graphs and had_graphs and _STEADIER * by_times.noise < edge.noise
    if on_accelerator and (is_busy or is_steady):
        edge = by_times
    # What makes the best's time unsteady is the wait for launches, which graphs do away with.
    return replace(edge, noise=0.0) if has_graphs and not had_graphs else edge


def takes_over(new: TrialResult, best: TrialResult, edge: Edge, *, is_preferred: bool) -> bool:
    """Until one fits, less memory comes before speed. Of two that are level the plainer is kept."""
    if new.fits != best.fits:
        return new.fits
    memory = (new.peak_memory_bytes or 1) / (best.peak_memory_bytes or 1)
    if not new.fits and abs(memory - 1) > _SAME_MEMORY:
        return memory < 1
    if is_preferred:
        return edge.speed >= 1 / LEAST_GAP
    return edge.speed >= min(max(LEAST_GAP, 1 + edge.noise), _UNSURE_GAP)


def cut_short(attempts: Sequence[TrialRecord]) -> TrialRecord | None:
    """Of the trials of all moves at once that the budget stopped, the one that changes most."""
    stopped = (a for a in attempts if a.outcome.ending is TrialState.STOPPED)
    promising = (attempt for attempt in stopped if attempt.candidate.is_all_at_once)
    return max(
        promising, key=lambda a: (a.config.rewrites.is_lossy, len(a.candidate.moves)), default=None
    )
