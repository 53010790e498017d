"""Time several ways to run a step, interleaved in random order."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from compile_magic.errors import ReadBackError
from compile_magic.measure import paging
from compile_magic.measure.statistics import compare, least_rounds
from compile_magic.report.model import RankTiming
from compile_magic.runtime import interrupts
from compile_magic.runtime.collector import collector_paused
from compile_magic.runtime.ranks import Ranks

DEFAULT_BUDGET_S = 1.2
_SAMPLE_S = 2e-3  # short calls are batched up to this, so that clock and sync cost nothing
# On an accelerator nothing hides the Python of a sample's first call, so a sample has several.
_QUEUED_CALLS = 8
_LEAST_QUEUED_S, _MOST_QUEUED_S = 8e-3, 24e-3
# After a switch, the processor's caches and branch predictors hold the other runner. That costs
# about a millisecond, spread over the first few calls: several times a short step's whole time.
_PRIME_CALLS = 5
_PRIME_S = 6e-3
_PRIME_UNDER_S = 50e-3  # a longer call loses under 2% by it
_TIGHT = 0.01
_FIRST_LOOK = 12
_MOST_ROUNDS = 600
_SLOW_ROUNDS = 5
_SLOW_LIMIT_S = 6.0  # past this, the fewest rounds that can give a verdict will do


class Timed(Protocol):
    """Something that can be timed."""

    def active(self) -> AbstractContextManager[Callable[[], Any]]:
        """Switch to it, outside the timer, and give the function that runs one step."""

    @property
    def compiles(self) -> int:
        """A count that grows whenever it compiles."""


@dataclass(frozen=True, kw_only=True)
class Clock:
    """How to take one sample of a step."""

    reset: Callable[[], None] = lambda: None
    synchronize: Callable[[], None] = lambda: None
    queued: bool = False
    """Whether the device works behind the Python code."""
    may_batch: bool = True
    """False for a step that changes its own state, and so needs a reset before each call."""
    ranks: Ranks = field(default_factory=Ranks)

    def sample(self, run: Callable[[], Any], calls: int = 1) -> float:
        """Reset the state, time ``calls`` calls, and give the seconds per call."""
        while True:
            self.reset()
            self.synchronize()
            self.ranks.align()
            with contextlib.suppress(ReadBackError):  # at most once for each line that writes
                return interrupts.allowed(functools.partial(self._elapsed, run, calls)) / calls

    def _elapsed(self, run: Callable[[], Any], calls: int) -> float:
        loop = itertools.repeat(None, calls)
        start = time.perf_counter()
        for _ in loop:
            run()
        self.synchronize()
        return time.perf_counter() - start

    def prime(self, run: Callable[[], Any], call_s: float) -> None:
        """Call it untimed, so that the next sample is as warm as a call in a loop.

        Ranks wait for each other before a sample, which would undo it.
        """
        if call_s < _PRIME_UNDER_S and self.ranks.size == 1:
            for _ in range(min(_PRIME_CALLS, math.ceil(_PRIME_S / call_s))):
                self.sample(run)

    def batch_for(self, call_s: float, in_a_row: int = 1) -> int:
        """``in_a_row`` is how many calls are known to need no reset, though they change state."""
        queued_s = min(max(_QUEUED_CALLS * call_s, _LEAST_QUEUED_S), _MOST_QUEUED_S)
        calls = max(1, math.ceil((queued_s if self.queued else _SAMPLE_S) / call_s))
        return calls if self.may_batch else min(calls, in_a_row)


@dataclass
class Samples:
    """One runner's times: seconds per call, one for each round."""

    calls: int
    times_s: list[float] = field(default_factory=list)
    faulted_bytes: list[float] = field(default_factory=list)
    """The fresh memory that a call touched."""

    @property
    def median_s(self) -> float:
        return statistics.median(self.times_s)


@dataclass(frozen=True)
class WarmUp:
    """What warming up showed."""

    steady_s: float
    """About what a call takes from now on."""
    extra_s: float
    """What the calls so far took beyond that: compiling, autotuning and recording."""


class KeepsCompiling(Exception):
    """A runner compiles again on inputs that it has already seen."""


class SampleFailed(Exception):
    """A runner raised, after it had warmed up. The error is the cause."""

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.index = index


def warm_up(runner: Timed, clock: Clock, *, least: int, calls: int | None = None) -> WarmUp:
    """Call until nothing has compiled for ``least`` calls and the times have stopped falling.

    ``calls`` replaces the test for falling times with that many further calls.
    """
    times: list[float] = []
    since_compile = 0
    with runner.active() as run:
        while True:
            before = runner.compiles
            times.append(clock.ranks.most(clock.sample(run)))
            compiled = clock.ranks.any(runner.compiles != before)
            since_compile = 0 if compiled else since_compile + 1
            if compiled and len(times) > 24:
                raise KeepsCompiling
            if since_compile < least:
                continue
            quiet = times[len(times) - since_compile + least - 1 :]
            if len(quiet) > calls if calls is not None else _settled(quiet):
                break
    steady_s = min(times[-3:])
    return WarmUp(steady_s, sum(t - steady_s for t in times[: len(times) - len(quiet)]))


def _settled(times_s: Sequence[float]) -> bool:
    spent_s = sum(times_s)
    if spent_s > 0.3 or len(times_s) >= 200:
        return True
    return spent_s > 5e-3 and len(times_s) >= 3 and times_s[-1] > 0.95 * min(times_s[:-1])


def _decided(samples: Sequence[Samples], *, tight: bool) -> bool:
    for other in samples[1:]:
        comparison = compare(samples[0].times_s, other.times_s)
        if comparison.verdict == "inconclusive" or (tight and comparison.half_width > _TIGHT):
            return False
    return True


def interleave(
    runners: Sequence[Timed],
    call_s: Sequence[float],
    clock: Clock,
    *,
    references: int = 1,
    repeat: int | None = None,
    budget_s: float | None = None,
    most_s: float = 0.0,
    in_a_row: Sequence[int] = (),
) -> list[Samples]:
    """Time the runners in rounds; the first is the baseline. ``call_s`` is a guess for each.

    The first ``references`` of them need no verdict. ``in_a_row`` is for ``Clock.batch_for``.

    It stops after ``repeat`` rounds, or when every interval is tight, or the budget is spent. For
    the rounds that a verdict needs, it goes on past the budget, up to ``most_s``.
    A round in which anything compiled is thrown away.
    """
    guesses = itertools.zip_longest(map(clock.ranks.most, call_s), in_a_row, fillvalue=1)
    samples = [Samples(clock.batch_for(guess_s, int(most))) for guess_s, most in guesses]
    order = random.Random(int(clock.ranks.most(time.time_ns() % 2**31)))
    start = time.perf_counter()
    next_look, discarded = _FIRST_LOOK, 0
    while True:
        before = [runner.compiles for runner in runners]
        times, faulted = {}, {}
        for index in order.sample(range(len(runners)), len(runners)):
            try:
                with runners[index].active() as run, collector_paused():
                    clock.prime(run, call_s[index])
                    faulted_before = paging.faulted_bytes()
                    times[index] = clock.sample(run, samples[index].calls)
                    faulted[index] = paging.faulted_bytes() - faulted_before
            except Exception as error:
                raise SampleFailed(index) from error
        compiled = [c.compiles != count for c, count in zip(runners, before, strict=True)]
        if clock.ranks.any(any(compiled)):
            if (discarded := discarded + 1) > 8:
                raise SampleFailed(int(clock.ranks.most(_last(compiled)))) from KeepsCompiling()
            continue
        for index, time_s in times.items():
            samples[index].times_s.append(time_s)
            samples[index].faulted_bytes.append(faulted[index] / samples[index].calls)

        judged = [samples[0], *samples[references:]]
        rounds, spent_s = len(samples[0].times_s), time.perf_counter() - start
        if repeat is not None:
            done = rounds >= repeat or (budget_s is not None and spent_s >= budget_s)
        elif budget_s is not None and spent_s >= budget_s:
            done = rounds >= 3 and (spent_s >= most_s or _has_least_rounds(judged))
        elif budget_s is None and spent_s >= DEFAULT_BUDGET_S * len(runners) / 2:
            done = _enough(judged, spent_s)
        else:
            done = budget_s is None and rounds >= _MOST_ROUNDS
            if rounds >= next_look:
                next_look = math.ceil(rounds * 1.6)
                done = done or rounds >= 20 * _MOST_ROUNDS or _decided(judged, tight=True)
        if clock.ranks.first(done):
            return samples


def _last(flags: Sequence[bool]) -> int:
    return max((index for index, flag in enumerate(flags) if flag), default=0)


def _has_least_rounds(samples: Sequence[Samples]) -> bool:
    first = samples[0].times_s
    return all(len(first) >= least_rounds(first, own.times_s) for own in samples)


def _enough(samples: Sequence[Samples], spent_s: float) -> bool:
    """Whether to stop once past the default budget. Slow steps go on, to get a verdict."""
    rounds = len(samples[0].times_s)
    if spent_s >= _SLOW_LIMIT_S:
        return _has_least_rounds(samples) and (
            rounds >= _SLOW_ROUNDS or _decided(samples, tight=False)
        )
    return rounds >= 30 or (rounds >= _FIRST_LOOK and _decided(samples, tight=False))


def across_ranks(own: Samples, ranks: Ranks, device: str) -> tuple[Samples, list[RankTiming]]:
    """The slowest rank's time in each round, which is the step's time, and each rank's own."""
    everyone = ranks.gather((device, own.times_s))
    slowest = [max(times) for times in zip(*(times for _, times in everyone), strict=True)]
    each = [
        RankTiming(rank=rank, device=device, median_s=statistics.median(times), samples_s=times)
        for rank, (device, times) in enumerate(everyone if len(everyone) > 1 else ())
    ]
    return replace(own, times_s=slowest), each
