"""Put the barrier up for the repeats, and listen to the cell's own run before that.

An audit hook would see some of the same calls, but Python cannot remove one, and it slows every
``id()`` for good: a small eager step by 8%, and ``deepcopy`` threefold. So there is none.
"""

from __future__ import annotations

import contextlib
import operator
import os
from collections.abc import Iterator, Sequence
from typing import Any

from compile_magic.barrier import (
    databases,
    files,
    libraries,
    network,
    open_files,
    processes,
    queues,
    threads,
)
from compile_magic.barrier.attempt import THREAD, Barrier, free
from compile_magic.barrier.changes import Moment
from compile_magic.barrier.native import Watches
from compile_magic.barrier.own_run import OwnRun
from compile_magic.barrier.scratch import Scratch
from compile_magic.barrier.stand_ins import (
    STANDING,
    StandIns,
    before_in_own_run,
    in_own_run,
    in_references,
    in_repeats,
)
from compile_magic.state.records import Record

_ANSWERING = (network, processes, queues)
_KINDS = (files, open_files, databases, network, processes, queues, threads, libraries)


class Listener:
    """Records the cell's own run. Under a barrier, as in a sweep, there is nothing to learn."""

    def __init__(self) -> None:
        self.own_run = STANDING[-1].own_run if STANDING else OwnRun()
        self.native = Watches()
        self._stand_ins = StandIns(in_own_run)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if not STANDING:
                stack.callback(setattr, THREAD, "own_run", THREAD.own_run)
                THREAD.own_run = self.own_run
                stack.callback(self._stand_ins.close)
                self._stand_ins.add(rule for kind in _ANSWERING for rule in kind.OWN_RUN_RULES)
                stack.callback((removals := StandIns(before_in_own_run)).close)
                removals.add(files.OWN_RUN_RULES)
                removals.follow_imports()
            stack.callback(self.native.close)
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For a block that is no part of the run."""
        own_run, THREAD.own_run = THREAD.own_run, None
        try:
            yield
        finally:
            THREAD.own_run = own_run

    def follow_imports(self) -> None:
        """Apply rules to newly imported modules. Call this between the cell's statements."""
        (STANDING[-1].tool(_stand_ins) if STANDING else self._stand_ins).add()


def _stand_ins(barrier: Barrier) -> StandIns:
    barrier.undo.callback((stand_ins := StandIns(in_repeats)).close)
    stand_ins.add(rule for kind in _KINDS for rule in kind.RULES)
    stand_ins.follow_imports()
    return stand_ins


@contextlib.contextmanager
def standing(own_run: OwnRun | None) -> Iterator[Barrier]:
    """For a block, the step has no effect outside the process. Nested blocks share one."""
    if STANDING:
        yield STANDING[-1]
        return
    with contextlib.ExitStack() as undo:
        barrier = Barrier(own_run or OwnRun(), undo)
        barrier.tool(_stand_ins)
        for path, content in barrier.own_run.files_used_up.items():
            if not os.path.exists(path):
                barrier.tool(Scratch).put_back(path, content)
        STANDING.append(barrier)
        THREAD.barrier = barrier
        try:
            yield barrier
        finally:
            barrier.tool(threads.Started).end()
            THREAD.barrier, barrier.is_down = None, True
            STANDING.pop()


@contextlib.contextmanager
def around(barrier: Barrier, objects: Sequence[Any]) -> Iterator[Watches]:
    """For a block, also meet the calls that these objects make through references of their own."""
    (stand_ins := barrier.tool(_stand_ins)).add()
    with in_references(objects, stand_ins.in_place_of), contextlib.closing(Watches()) as watches:
        watches.add(objects)
        yield watches


def record_of(barrier: Barrier) -> Record:
    """What the repeats have changed behind the barrier, for the state guard to put back."""

    def go_to(barrier: Barrier, moment: Moment) -> None:
        barrier.changes.go_to(moment)
        with free():
            barrier.tool(processes.Settings).follow(moment)

    return Record(barrier, lambda barrier: barrier.changes.moment(), go_to, operator.is_)
