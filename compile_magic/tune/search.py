"""Hand out the policy's trials, keep each within the budget, and have the best timed afresh."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from compile_magic.backends.config import Config
from compile_magic.benchmark.experiment import Experiment
from compile_magic.measure import arguments
from compile_magic.measure.compiles import same_code
from compile_magic.measure.measurements import Failure, Measurements, Stop
from compile_magic.runtime.progress import RunStage, Update
from compile_magic.tune import policy
from compile_magic.tune.attempts import (
    Candidate,
    TrialRecord,
    TrialResult,
    TrialState,
    best_of,
    edge_over,
    leaders,
    takes_over,
    with_no_compiler,
)
from compile_magic.tune.budget import Budget
from compile_magic.tune.moves.extent import BLOCKS, DYNAMIC
from compile_magic.tune.moves.generation import STATIC_CACHE
from compile_magic.tune.policy import Situation
from compile_magic.tune.seats import InThisProcess, InWorkers, Seat, request
from compile_magic.tune.trials import Found, Trials
from compile_magic.workers.worker import Lost

_FROM_THE_CACHE = 0.7
"""The share of a trial's time that it takes to make it again."""
_CHECKS = RunStage.CHECKING, RunStage.CHECKING_FLOAT64, RunStage.CHECKING_NEARBY
_ENOUGH_TO_SPARE_ONE = 3
"""With this many workers, the one that holds the best trial takes no other."""


class Search:
    def __init__(
        self,
        experiment: Experiment,
        situation: Situation,
        budget: Budget,
        seats: InThisProcess | InWorkers,
        earlier: list[TrialRecord],
    ) -> None:
        self._experiment = experiment
        self._situation = replace(situation, seats=seats.count)
        self._budget, self._seats = budget, seats
        self.attempts = list(earlier)
        """In the order in which they ended."""
        self._running: dict[Seat, tuple[Candidate, float]] = {}
        """With the time that each may take."""
        self._runs: dict[str, Measurements] = {}
        """Of the best compiled trial, or else of the first that the compiler got wrong."""
        self._uncompiled_runs: dict[str, Measurements] = {}
        """Of the best uncompiled trial."""
        self._profiled_step_s = experiment.eager.measured.guess_s
        self._profiling: tuple[Seat, str] | None = None
        is_random = experiment.prepared.is_random and experiment.settings.random_check
        self._may_compile_ahead = is_random
        self.interrupted = False

    def _note(self, attempt: TrialRecord) -> None:
        label = attempt.config.label
        self.attempts = [*(a for a in self.attempts if a.config.label != label), attempt]

    def _is_preferred(self, candidate: Candidate) -> bool:
        """Dynamic shapes spare later compiles, so their code is offered even where it loses."""
        return candidate.config in self._situation.plain or DYNAMIC in candidate.moves

    def _finalists(self) -> list[TrialRecord]:
        """The best, and those that it is to be compared with."""
        best = best_of(self.attempts)
        timed = (a for a in self.attempts if a.outcome.ending is TrialState.TIMED and a is not best)
        others = [a for a in timed if self._is_preferred(a.candidate)] if best else []
        return [*leaders(self.attempts), *others]

    def _holds_the_best(self, seat: Seat) -> bool:
        best = best_of(self.attempts)
        return best is not None and best.config.label in seat.held

    def _left_s(self, seat: Seat, **kept: bool) -> float:
        """If a worker that holds the best is ended, another must make that one again.

        ``kept`` is for ``Budget.for_trials_s``.
        """
        left_s = self._budget.for_trials_s(**kept)
        if self._holds_the_best(seat) and self._seats.is_protected:
            return left_s - self._seats.start_s - _FROM_THE_CACHE * self._budget.best_s
        return left_s

    def _start(self, seat: Seat, candidate: Candidate) -> None:
        needed_s, left_s = policy.needed_s(candidate, self.attempts), self._left_s(seat)
        if needed_s >= left_s:
            needs = f"It would take about {needed_s:.0f} s, and" if needed_s else "Only"
            reason = f"{needs} {max(left_s, 0):.0f} s of the budget remained."
            self._note(TrialRecord(candidate, TrialResult(TrialState.SKIPPED, reason)))
            return
        limit_s = left_s
        if len(self._seats.seats) == 1:  # one that hangs must leave time for the others
            has_fallback = {BLOCKS, STATIC_CACHE} & set(self._situation.moves)
            share = 0.5 if needed_s else 0.85 if has_fallback else 1.0
            limit_s = min(max(share * left_s, 2.5 * needed_s), left_s)
        best = best_of(self.attempts, compiled=candidate.config.is_compiled)
        seat.held &= {a.config.label for a in self._finalists()} | self._runs.keys()
        self._note(TrialRecord(candidate))
        self._running[seat] = candidate, self._budget.spent_s() + limit_s
        own_limit_s = math.inf if self._seats.is_protected else limit_s
        given = candidate.changes_answer, own_limit_s, best and best.speedup, set(seat.held)
        self._seats.submit(seat, request(Trials.attempt, candidate.config, *given))

    def _idle_seat(self) -> Seat | None:
        """One that holds the best is asked last. Among several, it is kept for the end."""
        idle = [seat for seat in self._seats.seats if seat.is_idle and not self._profiling]
        if self._seats.count >= _ENOUGH_TO_SPARE_ONE:
            idle = [seat for seat in idle if not self._holds_the_best(seat)]
        return max(idle, key=lambda seat: (self._left_s(seat), not seat.held), default=None)

    def _compile_ahead(self) -> None:
        """The check of a random step compiles it again. Spare the first large trial that wait."""
        lead = next((own for own, _ in self._running.values() if own.is_all_at_once), None)
        if self._may_compile_ahead and lead and not best_of(self.attempts):
            if seat := self._idle_seat():
                self._may_compile_ahead = False
                self._seats.submit(seat, request(Trials.compile_for_check, lead.config))

    def _hand_out(self) -> bool:
        """Says whether anything is left to try."""
        while True:
            self._compile_ahead()  # before another trial takes the last idle seat
            if (candidate := policy.next_candidate(self._situation, self.attempts)) is None:
                return False
            if (seat := self._idle_seat()) is None:
                return True
            is_short = policy.needed_s(candidate, self.attempts) >= self._left_s(seat)
            if is_short and self._left_s(seat) < self._budget.for_trials_s() and self._running:
                return True  # another may have the time
            self._start(seat, candidate)

    def _charged(self, run: Measurements) -> Measurements:
        """A move that leaves the graphs as they are finds them in the cache, as does a finalist."""
        captures = [a.outcome.capture for a in self.attempts if a.outcome.capture]
        variants = []
        for variant in run.variants:
            if variant.capture.cache_hits and not (
                variant.capture.cache_misses or variant.own_compile
            ):
                firsts = (same_code(c, variant.graphs_run, wholly=True) for c in captures)
                first = next((c for c in firsts if c and c.cache_misses), None)
                variant = replace(variant, own_compile=first)
            variants.append(variant.against(run.baseline))
        return replace(run, variants=variants)

    def _ended(self, seat: Seat, outcome: TrialResult, run: Measurements | None = None) -> None:
        candidate, _ = self._running.pop(seat)
        is_compiled, label = candidate.config.is_compiled, candidate.config.label
        best = best_of(self.attempts, compiled=is_compiled)
        if outcome.ending is TrialState.STOPPED and not outcome.reason:
            outcome = replace(
                outcome, reason=f"It was stopped, unfinished, at {seat.busy_s:.0f} s."
            )
        if run is not None:
            seat.held.add(label)
            run = self._charged(run)
            outcome = replace(outcome, compile_s=run.variants[0].compile_s)
        if not is_compiled:
            outcome = with_no_compiler(outcome, best)
            wins = outcome.ending is TrialState.TIMED
            self._note(TrialRecord(candidate, outcome, seat.busy_s, took_over=wins))
            self._uncompiled_runs = {label: run} if wins and run else self._uncompiled_runs
            return
        attempt = TrialRecord(candidate, outcome, seat.busy_s)
        if outcome.ending is TrialState.TIMED and best is not None:
            on_accelerator = bool(self._experiment.prepared.accelerators)
            edge = edge_over(attempt, best, on_accelerator=on_accelerator)
            wins = takes_over(
                outcome, best.outcome, edge, is_preferred=self._is_preferred(candidate)
            )
            attempt = replace(attempt, over_best=(best.config.label, edge.speed), took_over=wins)
        elif outcome.ending is TrialState.TIMED:
            attempt = replace(attempt, took_over=True)
        self._note(attempt)
        if attempt.took_over:
            self._budget.best_s, self._budget.best_check_s = seat.busy_s, outcome.check_s
        is_compilers_fault = outcome.ending is TrialState.REJECTED and not candidate.config.rewrites
        if run is not None and (attempt.took_over or (is_compilers_fault and not self._runs)):
            self._runs = {label: run}

    def _profile_the_best(self, seat: Seat) -> None:
        """It pauses the trials under way, so it is left for the end if no more could follow it."""
        best = best_of(self.attempts)
        if best and best.shares is None and best.config.label in seat.held and not self._profiling:
            next_s = self._budget.profiling_s + policy.needed_s(Candidate(Config()), self.attempts)
            if self._budget.for_trials_s() > (next_s if self._running else 0):
                known = (a.shares for a in reversed(self.attempts) if a.shares)
                given = next(known, self._situation.shares), self._profiled_step_s
                self._profiling = seat, best.config.label
                self._seats.submit(seat, request(Trials.profile, best.config.label, *given))

    def _make_room(self, seat: Seat) -> None:
        """The other workers may have held the memory. Go on with one fewer, and try it again."""
        candidate, _ = self._running.pop(seat)
        self.attempts = [a for a in self.attempts if a.config.label != candidate.config.label]
        self._seats.retire(seat)

    def _take(self, seat: Seat, found: Found | Lost | None) -> None:
        if isinstance(found, Found) and found.outcome is not None:
            if found.outcome.ran_out_of_memory and len(self._seats.seats) > 1:
                self._make_room(seat)
            else:
                self._ended(seat, found.outcome, found.run)
        elif isinstance(found, Found) and found.run is not None:
            label, self._budget.profiling_s = found.run.variants[0].label, seat.busy_s
            self._profiled_step_s = found.run.variants[0].guess_s
            self._runs.update({label: self._charged(found.run)} if label in self._runs else {})
            self.attempts = [
                replace(a, shares=found.shares) if a.config.label == label else a
                for a in self.attempts
            ]
        else:
            if seat in self._running:
                self._ended(seat, TrialResult(TrialState.REJECTED, str(found)))
            if self._profiling and self._profiling[0] is seat:
                self._profiling = None
            seat.since_s = None
            if found is None:
                self._profile_the_best(seat)

    def _stop(self, seat: Seat, reason: str = "") -> None:
        if seat in self._running:
            self._ended(seat, TrialResult(TrialState.STOPPED, reason))
        self._seats.end(seat)

    def _in_overtime(self) -> list[Seat]:
        """Those whose trials may use time that is kept for the end.

        One that is being timed may use the profiles'. One of all moves at once may gain far more
        than a long last timing does, and may use most of that. Once it is compiled, it may use
        the profiles' too.
        """

        def may_go_on(seat: Seat) -> bool:
            own = self._running.get(seat)
            is_promising = own is not None and own[0].is_all_at_once
            is_timing = seat.stage is RunStage.TIMING and not seat.is_idle
            if not (is_timing or (is_promising and self._left_s(seat) <= 0)):
                return False
            is_nearly_done = is_timing or seat.stage in _CHECKS
            kept = {"with_profiles": not is_nearly_done, "with_long_timing": not is_promising}
            return self._left_s(seat, **kept) > 0

        return list(filter(may_go_on, self._seats.seats))

    def _is_time_to_end(self) -> bool:
        """Early, if a worker that holds the best must be ended: making that again takes time."""
        holders = filter(self._holds_the_best, self._running.keys() - self._in_overtime())
        return self._budget.left_s() < 0 or any(self._left_s(seat) < 0 for seat in holders)

    def climb(self) -> None:
        """Go on until no move is promising, the budget is spent, or the user interrupts."""
        seats = self._seats
        try:
            self._experiment.progress(Update(RunStage.STARTING_WORKERS))
            while self._budget.for_trials_s() > 0 or self._profiling or self._in_overtime():
                while event := seats.event(0):
                    self._take(*event)
                if self._hand_out():
                    seats.fill()
                elif all(seat.since_s is None for seat in seats.seats):
                    break
                if event := seats.event():
                    self._take(*event)
                if seats.is_protected and self._is_time_to_end():
                    break
                for seat, (_, end_s) in list(self._running.items()):
                    is_late = self._budget.spent_s() > end_s and seat not in self._in_overtime()
                    if seats.is_protected and is_late:
                        self._stop(seat)
        except KeyboardInterrupt:
            self.interrupted = True
        while not seats.is_protected and (event := seats.event(0)):
            self._take(*event)
        for seat in [seat for seat in seats.seats if seat.since_s is not None]:
            self._stop(seat, "It was interrupted as it compiled." if self.interrupted else "")

    def why_none(self) -> dict[str, Any]:
        """The fields of a variant that says why no trial left any measurements."""
        compiled = (attempt.outcome for attempt in self.attempts if attempt.config.is_compiled)
        crashes = (outcome for outcome in compiled if outcome.ending is TrialState.REJECTED)
        if (first := next(crashes, None)) is None:
            return {"out_of_time": True}
        return {"status": "failed", "failure": Failure(Stop.ERROR, first.reason, first.reason)}

    def _last_seat(self, config: Config) -> Seat | None:
        """The one that holds a configuration, or else any that is ready in time. The rest end."""
        seats = self._seats
        seats.fill(1)
        while not any(seat.is_idle for seat in seats.seats):
            seats.event()
            if self._budget.left_s() < 0 or not seats.seats:
                return None
        seat = max(seats.seats, key=lambda seat: (config.label in seat.held, seat.is_idle))
        for other in [other for other in seats.seats if other is not seat]:
            seats.end(other)
        return seat

    def result(self) -> Measurements | None:
        """Of the finalists, as far as time allows; with none, of a trial that was wrong."""
        finalists, budget, seats = self._finalists(), self._budget, self._seats
        is_uncompiled = bool(finalists) and not finalists[0].config.is_compiled
        run = next(iter((self._uncompiled_runs if is_uncompiled else self._runs).values()), None)
        if run is None or not (finalists or run.variants[0].runs):
            return run
        finalists = finalists or [a for a in self.attempts if a.config.label in self._runs]
        again = [(a.config, _FROM_THE_CACHE * (a.spent_s or 0)) for a in finalists]
        try:
            costliest = best_of(self.attempts) or finalists[0]
            if (seat := self._last_seat(costliest.config)) is None:
                return run
            again = [
                item
                for item in again
                if item is again[0] or item[0].label in seat.held or not self.interrupted
            ]
            seats.submit(seat, request(Trials.finish, again, budget.final()))
            while budget.left_s() > 0 or not seats.is_protected:
                if (event := seats.event(min(budget.left_s(), 1))) is None:
                    continue
                if not isinstance(found := event[1], Found) or found.run is None:
                    break
                run = self._charged(found.run)
                arguments.keep(found.recordings)
        except KeyboardInterrupt:
            self.interrupted = True
        return run
