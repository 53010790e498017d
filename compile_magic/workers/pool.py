"""Workers side by side, of which only one at a time is timing.

While one times, the others are stopped with SIGSTOP, compilers and all. A lock would do too, but
each timing would then wait for every compile in progress, and all the others for it.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import time
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from compile_magic.errors import SettingsError
from compile_magic.runtime import interrupts
from compile_magic.workers.channel import Turn
from compile_magic.workers.worker import CAN_PAUSE, Inbox, Job, Lost, Worker

_SETTLE_S = 0.1  # for a stopped worker's queued GPU work to end
POLL_S = 0.25


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def check_count(at_once: int) -> None:
    if at_once > 1 and not CAN_PAUSE:
        raise SettingsError("This system cannot pause a process, so --jobs must be 1.")


class Pool:
    """``at_once`` is how many are to share the machine. ``env`` holds defaults for them."""

    def __init__(self, at_once: int, env: Mapping[str, str] | None = None) -> None:
        check_count(at_once)
        defaults = dict(env or {})
        if at_once > 1:  # each would otherwise start a compiler on every core
            share = min(max(4, cores() // at_once), cores())
            defaults["TORCHINDUCTOR_COMPILE_THREADS"] = str(share)
        self._env = {name: value for name, value in defaults.items() if name not in os.environ}
        self._inbox: Inbox = queue.Queue()
        self._turns: list[Worker] = []
        """Those that want one. The first has it."""
        self.workers: list[Worker] = []

    def start(self, job: Job) -> Worker:
        self.workers.append(worker := Worker(job, self._env, self._inbox))
        if self._turns:
            worker.pause()
        return worker

    def stop(self, worker: Worker) -> None:
        worker.stop()
        self.workers.remove(worker)
        self._end_turn(worker)

    def close(self) -> None:
        while self.workers:
            self.workers.pop().stop()

    def _end_turn(self, worker: Worker) -> None:
        if worker in self._turns:
            had_it = worker is self._turns[0]
            self._turns.remove(worker)
            if had_it:
                self._hand_over()

    def _hand_over(self) -> None:
        for worker in self.workers:
            if self._turns and worker is not self._turns[0]:
                worker.pause()
            else:
                worker.resume()
        if self._turns:
            time.sleep(_SETTLE_S if len(self.workers) > 1 else 0)
            self._turns[0].send(Turn.GIVEN)

    def receive(self, timeout_s: float = POLL_S) -> tuple[Worker, Any] | None:
        """The next message and its sender, if one comes in time. One that died sends a Lost."""
        try:
            worker, data = interrupts.allowed(lambda: self._inbox.get(timeout=max(timeout_s, 0)))
        except queue.Empty:
            return None
        if worker not in self.workers:
            return None
        message = worker.lost() if data is None else pickle.loads(data)
        if message is Turn.WANTED:
            self._turns.append(worker)
            if len(self._turns) == 1:
                self._hand_over()
        elif message is Turn.OVER:
            self._end_turn(worker)
        elif data is None:
            self.stop(worker)
        return None if isinstance(message, Turn) else (worker, message)


@dataclass(frozen=True)
class Finished:
    index: int
    """Of its job."""
    result: Any
    """A Lost if there is none."""
    worker: Worker


def run_jobs(
    jobs: Sequence[Job],
    *,
    at_once: int = 1,
    timeout_s: float = float("inf"),
    env: Mapping[str, str] | None = None,
) -> Generator[Finished, None, None]:
    """Run each job in a new process. Closing the iterator ends those that still run.

    Pauses do not count towards ``timeout_s``.
    """
    todo, indexes = list(enumerate(jobs)), dict[Worker, int]()
    with contextlib.closing(Pool(at_once, env)) as pool:
        while todo or pool.workers:
            while todo and len(pool.workers) < at_once:
                index, job = todo.pop(0)
                indexes[pool.start(job)] = index
            late = (w for w in pool.workers if w.active_s(w.start_s) > timeout_s)
            if ended := pool.receive() or next(((w, Lost(None, "")) for w in late), None):
                if ended[0] in pool.workers:
                    pool.stop(ended[0])
                yield Finished(indexes[ended[0]], ended[1], ended[0])
