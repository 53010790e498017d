"""Put the barrier up for the repeats, and listen to the cell's own run before that.

Stand-ins meet each effect that they know, and let the step go on without it. Behind them stands an
audit hook, which can only refuse, for a call that gets past them.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import sys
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
from compile_magic.barrier.callers import step_line
from compile_magic.barrier.changes import Moment
from compile_magic.barrier.left_out import Effect
from compile_magic.barrier.native import Watches
from compile_magic.barrier.own_run import OwnRun
from compile_magic.barrier.scratch import WRITING, Scratch, is_scratch
from compile_magic.barrier.stand_ins import (
    STANDING,
    StandIns,
    barrier_here,
    in_own_run,
    in_references,
    in_repeats,
)
from compile_magic.compiler.dynamo.frames import never_compile
from compile_magic.state.records import Record

_KINDS = (files, open_files, databases, network, processes, queues, threads, libraries)
_EVENTS = {
    **dict.fromkeys(("open", "os.remove", "os.rename", "os.mkdir", "os.rmdir"), Effect.FILE),
    **dict.fromkeys(("os.truncate", "os.link", "os.symlink", "os.chmod", "os.utime"), Effect.FILE),
    **dict.fromkeys(("socket.connect", "socket.sendto", "socket.sendmsg"), Effect.REQUEST),
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.exec", "os.spawn"), Effect.PROCESS),
    **dict.fromkeys(("os.fork", "os.forkpty", "os.posix_spawn", "os.kill"), Effect.PROCESS),
}
_MOST_FILES_READ = 10**5


def _on_event(event: str, args: tuple[Any, ...]) -> None:
    if event in _EVENTS:
        if (barrier := barrier_here()) is not None:
            _refuse(barrier, event, args)
        elif THREAD.own_run is not None and not THREAD.is_free and files.is_path(args and args[0]):
            _note_file(THREAD.own_run, event, args)


def _refuse(barrier: Barrier, event: str, args: tuple[Any, ...]) -> None:
    if event == "open" and (isinstance(args[0], int) or not args[2] & WRITING):
        return
    if files.is_path(args and args[0]) and is_scratch(args[0]):
        return
    if (position := step_line(sys._getframe(2))) is not None:
        barrier.refuse(_EVENTS[event], position)


def _note_file(own_run: OwnRun, event: str, args: tuple[Any, ...]) -> None:
    with free(), contextlib.suppress(OSError):
        path = os.path.abspath(os.fsdecode(args[0]))
        if event in ("os.remove", "os.rename"):
            own_run.before_removal(path)
        elif event == "open" and not args[2] & WRITING and step_line(sys._getframe(2)):
            if len(own_run.files_read) < _MOST_FILES_READ:
                own_run.files_read.add(path)


@functools.cache
def _add_audit_hook() -> None:
    """Python has no way to remove one. It does nothing outside a run."""
    never_compile(_on_event)
    sys.addaudithook(_on_event)


class Listener:
    """During the cell's own run. Under a barrier, as in a sweep, there is nothing to learn."""

    def __init__(self) -> None:
        self.own_run = STANDING[-1].own_run if STANDING else OwnRun()
        self.native = Watches()
        self._stand_ins = StandIns(in_own_run)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        _add_audit_hook()
        with contextlib.ExitStack() as stack:
            stack.callback(self.native.close)
            if not STANDING:
                stack.callback(setattr, THREAD, "own_run", THREAD.own_run)
                stack.callback(self._stand_ins.close)
                THREAD.own_run = self.own_run
                self._stand_ins.add(
                    rule for kind in (network, processes, queues) for rule in kind.OWN_RUN_RULES
                )
            yield

    def follow_imports(self) -> None:
        """Call this between the cell's statements, which may import what a rule is for."""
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
    _add_audit_hook()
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
