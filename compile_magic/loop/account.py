"""Sum up a watched loop as plain data."""

from __future__ import annotations

import collections
from collections.abc import Collection

from compile_magic.compiler.captured import Position
from compile_magic.loop import loaders
from compile_magic.loop.passes import BETWEEN_RUNS
from compile_magic.loop.places import Loop
from compile_magic.loop.watched import Watched
from compile_magic.measure.looped import Looped, Part
from compile_magic.report.model import PartKind, RecompileCause


def _steps_per_pass(watch: Watched, outer: Loop, timed: Collection[int]) -> float:
    """A step that is the whole loop may hold more passes than were watched, but no fewer."""
    passes = watch.passes
    if watch.keeps or watch.loop.node.lineno not in timed:
        return passes.share_with(min(watch.plan.work))
    return (1 if outer.node.lineno in timed else max(passes.runs, 1)) / passes.seen


def account_of(
    watch: Watched, timed: Collection[int], *, evaluates: bool, on_accelerator: bool
) -> Looped:
    """``timed`` has the lines of the loop's file that the step's repeats run."""
    plan, passes, filename = watch.plan, watch.passes, watch.loop.scope.filename
    outer = next((loop for loop in watch.outer_loops if loop.is_users), watch.loop)
    callers = watch.kept.callers if watch.kept else []
    users = [(caller.place.scope.filename, caller.place.line) for caller in callers]

    def position_of(kind: PartKind, line: int) -> Position:
        if watch.trainer is not None and users:
            return users[0]
        if line == BETWEEN_RUNS:
            return watch.loop.position if kind == "data" else outer.position
        return filename, min(plan.work) if kind == "step" else line

    times_s: dict[tuple[PartKind, Position], float] = collections.defaultdict(float)
    waits: dict[int, float] = {}
    for (kind, line), time_s in passes.mean_s(plan.kinds).items():
        kind = "other" if kind == "wait" and not on_accelerator else kind
        kind = "other" if kind == "step" and line not in {*plan.work, *timed} else kind
        times_s[kind, position_of(kind, line)] += time_s
        if kind == "wait" and passes.share_with(line) == 1 and watch.trainer is None:
            waits[line] = time_s
    loader = loaders.main_one(watch)
    causes: list[RecompileCause] = ["evaluation"] if evaluates else []
    if loader is not None and loaders.has_short_batch(loader) and len(watch.shapes) <= 2:
        causes.insert(0, "last_batch")
    elif len(watch.shapes) > 1:
        causes.insert(0, "shapes")
    return Looped(
        position=users[0] if watch.trainer is not None and users else watch.loop.position,
        passes=passes.counted,
        parts=[Part(kind, time_s, at) for (kind, at), time_s in times_s.items() if time_s > 0],
        steps_per_pass=_steps_per_pass(watch, outer, timed),
        is_timed_whole=not watch.keeps,
        recompiles=causes,
        loader=None if loader is None else loaders.facts_of(loader),
        copies_block=plan.copies_block,
        waits_in_each_pass=(filename, max(waits, key=waits.__getitem__)) if waits else None,
    )
