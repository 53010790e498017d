"""Handlers for work that a repeat gives to other threads.

A thread that it starts runs behind the barrier, and ends with it. A job for a pool of the user's
never gets there: it runs in the step's own thread, and only if the step asks for its result.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import Any

from compile_magic.barrier.attempt import (
    GO_ON,
    THREAD,
    Attempt,
    Barrier,
    free,
    leaving_out,
    refusing,
    unless_made,
)
from compile_magic.barrier.left_out import Effect
from compile_magic.barrier.stand_ins import Rule
from compile_magic.runtime.quiet import MUTED_THREADS
from compile_magic.runtime.user_code import is_users

_PATIENCE_S = 0.5


class Started:
    """The threads and jobs that the repeats have started, and that may still be running."""

    def __init__(self, barrier: Barrier) -> None:
        self.threads: list[threading.Thread] = []
        self.jobs: list[futures.Future[Any]] = []

    def end(self) -> None:
        """End them all. They may write to the state, so call this before its last restore."""
        for job in self.jobs:
            job.cancel()
        for thread in self.threads:
            if isinstance(thread, threading.Timer):
                thread.cancel()
        end = time.monotonic() + _PATIENCE_S
        for thread in self.threads:
            thread.join(max(end - time.monotonic(), 0))
        frames = sys._current_frames()
        for thread in filter(threading.Thread.is_alive, self.threads):
            stack = traceback.walk_stack(frames.get(thread.ident or 0))
            if any(is_users(frame.f_code.co_filename) for frame, _ in stack):
                # It ends at its next instruction. A library's own worker is left to go on.
                ident, stop = ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, stop)
            else:
                MUTED_THREADS.discard(thread)
        self.threads, self.jobs = [], []


def _start(attempt: Attempt, thread: threading.Thread) -> None:
    barrier, run = attempt.barrier, thread.run

    def behind_the_barrier() -> None:
        THREAD.barrier = barrier
        try:
            # An error here is not of the user's run, and their excepthook may report it.
            with contextlib.suppress(SystemExit, Exception):
                run()
        finally:
            THREAD.barrier = None
            del vars(thread)["run"]

    vars(thread)["run"] = behind_the_barrier
    MUTED_THREADS.add(thread)
    attempt.original(thread)
    started = barrier.tool(Started)
    started.threads = [*filter(threading.Thread.is_alive, started.threads), thread]


class _OnDemand(futures.Future[Any]):
    """A job that is done when somebody first looks at its state."""

    def __init__(self, work: Callable[[], Any]) -> None:
        super().__init__()
        self._work: Callable[[], Any] | None = work

    def __getattribute__(self, name: str) -> Any:
        own = object.__getattribute__(self, "__dict__")
        if name == "_state" and (work := own.get("_work")) is not None:
            own["_work"] = None
            try:
                self.set_result(work())
            except Exception as error:
                self.set_exception(error)
        return object.__getattribute__(self, name)

    def get(self, timeout: float | None = None) -> Any:
        """The job's result, under the name that a ``multiprocessing`` pool's result uses."""
        return self.result()

    wait = get

    def ready(self) -> bool:
        return self.done()


def _submit(attempt: Attempt, pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if attempt.barrier.has_made(pool):
        with free(False):
            job = attempt.original(pool, function, *args, **kwargs)
        started = attempt.barrier.tool(Started)
        started.jobs = [*itertools.filterfalse(futures.Future.done, started.jobs), job]
        return job
    attempt.leave_out(Effect.MESSAGE)
    return _OnDemand(functools.partial(function, *args, **kwargs))


def _apply(
    attempt: Attempt, pool: Any, func: Any, args: Any = (), kwds: Any = None, *_: Any, **__: Any
) -> Any:
    attempt.leave_out(Effect.MESSAGE)
    return _OnDemand(functools.partial(func, *args, **kwds or {}))


def _map(
    attempt: Attempt, pool: Any, func: Any, iterable: Iterable[Any], *_: Any, **__: Any
) -> Any:
    attempt.leave_out(Effect.MESSAGE)
    name = attempt.original.__name__
    results = (itertools.starmap if name.startswith("star") else map)(func, iterable)
    if name.endswith("_async"):
        return _OnDemand(functools.partial(list, results))
    with free(False):
        return results if name.startswith("imap") else list(results)


def _to_a_loop(attempt: Attempt, loop: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Leave out work for a running event loop, unless a repeat runs that loop itself."""
    threads = (*attempt.barrier.tool(Started).threads, *MUTED_THREADS)
    if loop._thread_id is None or any(thread.ident == loop._thread_id for thread in threads):
        return GO_ON
    attempt.leave_out(Effect.MESSAGE)
    return None


_EXECUTORS = (
    "concurrent.futures.thread:ThreadPoolExecutor",
    "concurrent.futures.process:ProcessPoolExecutor",
)
_POOL = "multiprocessing.pool:Pool"
RULES = (
    Rule("threading:Thread", "start", _start),
    *(Rule(kind, "submit", _submit) for kind in _EXECUTORS),
    *(Rule(kind, "shutdown", unless_made(leaving_out(Effect.MESSAGE))) for kind in _EXECUTORS),
    Rule(_POOL, "__init__", refusing(Effect.PROCESS)),
    Rule(_POOL, "apply_async", _apply),
    Rule(_POOL, "map map_async starmap starmap_async imap imap_unordered", _map),
    Rule("asyncio.base_events:BaseEventLoop", "call_soon_threadsafe", _to_a_loop),
    Rule("asyncio.tasks", "run_coroutine_threadsafe", refusing(Effect.MESSAGE)),
)
