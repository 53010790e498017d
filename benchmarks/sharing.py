"""Tune a cell beside other searches on one GPU. While one of them times, the others are stopped.

The stops do not count towards the budget. It also runs a release whose trials have no workers.

    python benchmarks/sharing.py WORKERS SET_UP "%%compile_bench --tune ..."
"""

from __future__ import annotations

import contextlib
import fcntl
import importlib
import importlib.util
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import psutil

_TICK_S, _LEAST_STOP_S = 0.05, 0.25
HAS_WORKERS = importlib.util.find_spec("compile_magic.fast") is not None


def signal_all(number: int, but: int | None = None) -> None:
    """Every search of the benchmark, with its workers."""
    searches = psutil.Process(int(os.environ["BENCHMARK_PID"])).children()
    for search in (search for search in searches if search.pid != but):
        with contextlib.suppress(psutil.Error):
            for process in (search, *search.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    process.send_signal(number)


def wake_if_no_one_times() -> None:
    """A worker may be ended in its turn."""
    with open(os.environ["BENCHMARK_LOCK"]) as lock, contextlib.suppress(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        searches = psutil.Process().children()
        with contextlib.suppress(psutil.Error):
            if any(search.status() == psutil.STATUS_STOPPED for search in searches):
                signal_all(signal.SIGCONT)


def _as_our_own() -> contextlib.AbstractContextManager[Any]:
    """Or the barrier would take the lock and the signals for effects of the step."""
    attempt = importlib.import_module("compile_magic.barrier.attempt") if HAS_WORKERS else None
    return attempt.free() if attempt else contextlib.nullcontext()


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    search = int(os.environ["SEARCH_PID"])
    with contextlib.ExitStack() as stack:
        with _as_our_own():
            lock = os.open(os.environ["BENCHMARK_LOCK"], os.O_RDONLY)
            fcntl.flock(lock, fcntl.LOCK_EX)
            signal_all(signal.SIGSTOP, search)
        stack.callback(os.close, lock)
        time.sleep(0.1)  # for their queued work to end
        try:
            yield
        finally:
            with _as_our_own():
                signal_all(signal.SIGCONT, search)


def _time_alone() -> None:
    from compile_magic.measure import timing

    timing.interleave = _alone()(timing.interleave)


def serve(*arguments: Any) -> Any:
    """The job of a search's worker."""
    from compile_magic.tune import budget, seats

    _time_alone()
    stops, left_s = Stops(), budget.FinalBudget.left_s
    budget.FinalBudget.left_s = lambda self: left_s(self) + stops.total_s(self.start_s)
    return seats._serve(*arguments)


class Stops:
    """Tells how long this process has been stopped, by the gaps between a thread's ticks."""

    def __init__(self) -> None:
        self._last_s, self._lock = time.monotonic(), threading.Lock()
        self._gaps: list[tuple[float, float]] = []
        threading.Thread(target=self._tick, daemon=True).start()

    def _tick(self) -> None:
        while True:
            time.sleep(_TICK_S)
            self.total_s()

    def total_s(self, since_s: float = 0.0) -> float:
        with self._lock:
            before_s, self._last_s = self._last_s, time.monotonic()
            if self._last_s - before_s > _LEAST_STOP_S:
                self._gaps.append((before_s, self._last_s))
            return sum(end_s - start_s for start_s, end_s in self._gaps if start_s > since_s)


def _spare_our_budget(stops: Stops, workers: int) -> None:
    from compile_magic.tune import budget, seats, tuning

    spent_s, busy_s = budget.Budget.spent_s, seats.Seat.busy_s.fget
    budget.Budget.spent_s = lambda self: spent_s(self) - stops.total_s()
    seats.Seat.busy_s = property(
        lambda self: max(busy_s(self) - stops.total_s(self.since_s or time.monotonic()), 0.1)
    )
    seats._serve, tuning._MOST_WORKERS = serve, workers


def _spare_a_releases_budget(stops: Stops) -> None:
    """Its search reads the clock, and ends a long compile by a timer."""

    def active_s() -> float:
        return time.monotonic() - stops.total_s()

    class Timer(threading.Timer):
        def run(self) -> None:
            end_s = active_s() + self.interval
            while not self.finished.wait(_TICK_S):
                if active_s() >= end_s:
                    self.function(*self.args)
                    return

    for name in ("benchmark.search", "benchmark.tune"):
        importlib.import_module(f"compile_magic.{name}").time = SimpleNamespace(monotonic=active_s)
    deadline = importlib.import_module("compile_magic.runtime.deadline")
    deadline.threading = SimpleNamespace(Timer=Timer)


def main(workers: str, set_up: str, cell: str) -> None:
    from IPython.core.interactiveshell import InteractiveShell

    os.environ["SEARCH_PID"] = str(os.getpid())
    _time_alone()
    shell = InteractiveShell.instance()
    shell.run_cell(f"%load_ext compile_magic\n{set_up}", store_history=True).raise_error()
    if HAS_WORKERS:
        _spare_our_budget(Stops(), int(workers))
    else:
        _spare_a_releases_budget(Stops())
    shell.run_cell(cell, store_history=True).raise_error()


if __name__ == "__main__":
    importlib.import_module("sharing").main(*sys.argv[1:])  # a worker cannot import __main__
