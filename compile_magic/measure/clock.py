"""The clock for a prepared step."""

from __future__ import annotations

from compile_magic.measure.timing import Clock
from compile_magic.runtime.devices import synchronizer
from compile_magic.step.prepare import PreparedStep


def clock_for(prepared: PreparedStep) -> Clock:
    return Clock(
        reset=prepared.guard.reset,
        synchronize=synchronizer(prepared.accelerators),
        queued=bool(prepared.accelerators),
        may_batch=not prepared.changes_state,
        ranks=prepared.ranks,
    )
