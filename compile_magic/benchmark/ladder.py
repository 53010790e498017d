"""The table of a search's trials, on one scale, and the rungs that lead up to its result."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from compile_magic.measure.measurements import VariantMeasurements
from compile_magic.report.model import Trial

_NOT_SHOWN = "Its gain is not beyond the noise."
_LEVEL = "It is level with the best, to within the noise."


class Ladder:
    """A trial is timed against the best before it. Those ratios tie it to the last timing."""

    def __init__(self) -> None:
        self._trials: dict[str, Trial] = {}
        self._parents: dict[str, str | None] = {}
        self._duels: list[tuple[str, str, float]] = []

    def __contains__(self, label: str) -> bool:
        return label in self._trials

    def skip(self, label: str, reason: str) -> None:
        self._trials[label] = Trial(label=label, outcome="skipped", reason=reason)

    def start(self, label: str, move: str, parent: str | None) -> None:
        """``parent`` is the configuration that the move was made from."""
        self._trials[label] = Trial(label=label, outcome="skipped", move=move)
        self._parents[label] = parent

    def note(self, label: str, **fields: Any) -> None:
        self._trials[label] = replace(self._trials[label], **fields)

    def note_costs(self, variant: VariantMeasurements) -> None:
        error = variant.deviation.error if variant.deviation else math.nan
        self.note(
            variant.label,
            error=error if math.isfinite(error) else None,
            peak_memory_bytes=variant.peak_memory_bytes,
            compile_s=variant.compile_s,
        )

    def note_duel(self, label: str, against: str, speedup: float) -> None:
        if speedup > 0:
            self._duels += [(against, label, speedup), (label, against, 1 / speedup)]

    def _speedups(self, fresh: Mapping[str, float]) -> dict[str, float]:
        speedups, waiting = dict(fresh), list(fresh)
        for known in waiting:  # it grows as we go
            for one, other, ratio in self._duels:
                if one == known and other not in speedups:
                    speedups[other] = speedups[one] * ratio
                    waiting.append(other)
        timed = {t.label: t.speedup for t in self._trials.values() if t.speedup is not None}
        return {label: speedups.get(label, own) for label, own in timed.items()}

    def trials(self, fresh: Mapping[str, float], top: str | None, *, won: bool) -> list[Trial]:
        """``fresh`` has the last timing's speed-ups, and ``top`` is the best that was found."""
        speedups, rungs, rung = self._speedups(fresh), set(), top
        while rung is not None and rung in self._parents and rung not in rungs:
            rungs.add(rung)
            rung = self._parents[rung]
        trials = []
        for label, trial in self._trials.items():
            speedup, parent = speedups.get(label), self._parents.get(label)
            if label == top and won:
                trial = replace(trial, outcome="winner")
            elif trial.outcome == "slower" and label != top:
                if (speedup or 0) >= speedups.get(top or "", math.inf):
                    speedup, trial = None, replace(trial, reason=f"{trial.reason} {_LEVEL}")
            elif trial.outcome == "slower" and (speedup or 0) > 1:
                trial = replace(trial, reason=f"{trial.reason} {_NOT_SHOWN}")
            before = 1.0 if parent is None else speedups.get(parent)
            gain = speedup / before if speedup and before else None
            trials.append(replace(trial, speedup=speedup, gain=gain, is_rung=label in rungs))
        return sorted(trials, key=lambda trial: trial.spent_s is None)
