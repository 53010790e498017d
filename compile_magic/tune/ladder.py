"""The table of a search's trials, on one scale, and the rungs that lead up to its result."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from compile_magic.report.model import Trial
from compile_magic.tune.attempts import TrialRecord, TrialState

_WON = "It is the fastest that is right."
_WON_A_TIE = "It was chosen before the last timing, in which another is as fast."
_BUILT_ON = "A trial that builds on it is faster."
_SLOWER = "It is slower than the best."
_NO_GAIN = "It is the best that was tried, but gains nothing."
_NOT_SHOWN = "Its gain is not beyond the noise."
_LEVEL = "It is level with the best, to within the noise."
_EARLIER = "It was tried in an earlier search of this step."
_OUTCOMES: dict[TrialState, Any] = {
    TrialState.TIMED: "slower",
    TrialState.SLOW_UNCOMPILED: "slower",
    TrialState.REJECTED: "rejected",
}


def _speedups(attempts: Sequence[TrialRecord], fresh: Mapping[str, float]) -> dict[str, float]:
    """Each trial was compared with the best before it. Those ratios tie it to the last timing."""
    ratios = [(a.over_best[0], a.config.label, a.over_best[1]) for a in attempts if a.over_best]
    ratios += [(other, one, 1 / ratio) for one, other, ratio in ratios if ratio > 0]
    speedups, waiting = dict(fresh), list(fresh)
    for known in waiting:  # it grows as we go
        for one, other, ratio in ratios:
            if one == known and other not in speedups:
                speedups[other] = speedups[one] * ratio
                waiting.append(other)
    timed = (attempt for attempt in attempts if attempt.outcome.ending is TrialState.TIMED)
    return {a.config.label: speedups.get(a.config.label, a.speedup) for a in timed}


def _row(attempt: TrialRecord) -> Trial:
    outcome, reason = attempt.outcome, attempt.outcome.reason
    return Trial(
        label=attempt.config.label,
        outcome=_OUTCOMES.get(outcome.ending, "skipped") if outcome.fits else "rejected",
        reason=reason,
        spent_s=attempt.spent_s,
        error=outcome.error,
        peak_memory_bytes=outcome.peak_memory_bytes,
        compile_s=outcome.compile_s,
        move=None if outcome.ending is TrialState.SKIPPED else attempt.candidate.name,
    )


def trials_of(
    attempts: Sequence[TrialRecord], fresh: Mapping[str, float], top: str | None, *, won: bool
) -> list[Trial]:
    """``fresh`` has the last timing's speed-ups, and ``top`` is the best that was found."""
    parents = {a.config.label: getattr(a.candidate.base, "label", None) for a in attempts}
    speedups, rungs, rung = _speedups(attempts, fresh), list[str](), top
    while rung is not None and rung in parents and rung not in rungs:
        rungs.append(rung)
        rung = parents[rung]
    trials = []
    for attempt, trial in zip(attempts, map(_row, attempts), strict=True):
        speedup, parent = speedups.get(trial.label), parents[trial.label]
        if trial.label == top and won:
            is_tied = any(own > (speedup or 0) for own in fresh.values())
            trial, why = replace(trial, outcome="winner"), _WON_A_TIE if is_tied else _WON
        elif trial.outcome != "slower" or trial.reason:
            why = trial.reason
        elif trial.label == top:
            why = _NOT_SHOWN if (speedup or 0) > 1 else _NO_GAIN
        elif (speedup or 0) >= speedups.get(top or "", math.inf):
            speedup, why = fresh.get(trial.label), _LEVEL
        else:
            why = _BUILT_ON if trial.label in rungs else _SLOWER
        trial = replace(trial, reason=f"{why} {_EARLIER}" if attempt.is_earlier else why)
        before = 1.0 if parent is None else speedups.get(parent)
        gain = speedup / before if speedup and before else None
        is_rung = trial.label in rungs and trial.label in speedups
        trials.append(replace(trial, speedup=speedup, gain=gain, is_rung=is_rung))
    # Side by side, a rung may end before the one under it.
    in_order = iter(sorted((t for t in trials if t.is_rung), key=lambda t: -rungs.index(t.label)))
    trials = [next(in_order) if trial.is_rung else trial for trial in trials]
    return sorted(trials, key=lambda trial: trial.spent_s is None)
