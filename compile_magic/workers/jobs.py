"""Run jobs side by side, each in its own process, but let only one of them time at once.

While one times, the others are stopped with SIGSTOP, compilers and all. A lock would do too, but
each timing would then wait for every compile in progress, and all the others for it.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from compile_magic.errors import SettingsError
from compile_magic.workers.resident import how_it_ended

_SETTLE_S = 0.25  # for a stopped job's queued GPU work to end
_POLL_S = 0.25


@dataclass(frozen=True)
class Finished:
    request: Any
    result: Any
    error: str | None
    """How its process ended, if that was before it sent a result."""
    was_killed: bool
    """By the system, which does so when memory runs out."""
    pauses: list[tuple[float, float]]
    """When it was stopped for another job, by ``time.monotonic``."""

    def active_s(self, start_s: float, end_s: float) -> float:
        """The part of a stretch of time in which it was not paused."""
        overlaps = (min(end, end_s) - max(start, start_s) for start, end in self.pauses)
        return end_s - start_s - sum(max(overlap, 0) for overlap in overlaps)


def _own_group() -> dict[str, Any]:
    if os.name != "posix":
        return {}
    return {"process_group": 0} if sys.version_info >= (3, 11) else {"preexec_fn": os.setpgrp}


class _Job:
    def __init__(
        self, command: Sequence[str], request: Any, env: Mapping[str, str], inbox: queue.Queue[Any]
    ) -> None:
        self.request, self.start_s = request, time.monotonic()
        self.result: Any = None
        self.error: str | None = None
        self.pauses: list[tuple[float, float]] = []
        self._paused_at: float | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (finished() closes it)
        # In a group of its own, but in our session: if we are killed, the system then wakes a
        # stopped job and hangs it up.
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=env,
            **_own_group(),
        )
        self.reader = threading.Thread(target=self._read, args=(inbox,), daemon=True)
        self.reader.start()
        self.tell(request)

    def _read(self, inbox: queue.Queue[Any]) -> None:
        with self.process.stdout or io.BytesIO() as lines:
            for line in lines:
                with contextlib.suppress(ValueError):  # a print from before it took the channel
                    if isinstance(message := json.loads(line), dict):
                        self.result = message.get("result", self.result)
                        inbox.put((self, message))

    def tell(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # it has died, as the next poll will show
            if self.process.stdin is not None:
                self.process.stdin.write(json.dumps(message).encode() + b"\n")
                self.process.stdin.flush()

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)

    def pause(self) -> None:
        if self._paused_at is None:
            self._signal(signal.SIGSTOP)
            self._paused_at = time.monotonic()

    def resume(self) -> None:
        if self._paused_at is not None:
            self._signal(signal.SIGCONT)
            self.pauses.append((self._paused_at, time.monotonic()))
            self._paused_at = None

    def active_s(self) -> float:
        paused_s = sum(end - start for start, end in self.pauses)
        return (self._paused_at or time.monotonic()) - self.start_s - paused_s

    def kill(self) -> None:
        """End it, and any compiler that it left behind."""
        if os.name == "posix":
            self._signal(signal.SIGKILL)
        self.process.kill()
        self.process.wait()

    def finished(self) -> Finished:
        self.kill()
        self.reader.join(5)
        with self._log as log, contextlib.suppress(OSError):
            log.seek(max(log.seek(0, os.SEEK_END) - 2000, 0))
            said = log.read().decode(errors="replace").strip().rpartition("\n")[2][:300]
            if self.process.stdin is not None:
                self.process.stdin.close()
        status = self.process.returncode
        error = self.error or f"Its process ended with {how_it_ended(status)}. {said}".strip()
        was_killed = status == -9 and self.result is None and self.error is None
        return Finished(
            self.request,
            self.result,
            error if self.result is None else None,
            was_killed,
            self.pauses,
        )


def check_count(at_once: int) -> None:
    if at_once > 1 and not hasattr(signal, "SIGSTOP"):
        raise SettingsError("This system cannot pause a process, so --jobs must be 1.")


def run_jobs(
    command: Sequence[str],
    requests: Sequence[Any],
    *,
    at_once: int = 1,
    timeout_s: float = float("inf"),
    env: Mapping[str, str] | None = None,
) -> Generator[Finished, None, None]:
    """Start ``command``, which uses ``Turns``, for each request. ``env`` holds defaults.

    Closing the iterator ends the jobs that still run. Pauses do not count towards ``timeout_s``.
    """
    check_count(at_once)
    if at_once > 1:  # each would otherwise start a compiler on every core
        cores = os.cpu_count() or 1
        share = min(max(4, cores // at_once), cores)
        env = {"TORCHINDUCTOR_COMPILE_THREADS": str(share), **(env or {})}
    inbox: queue.Queue[Any] = queue.Queue()
    todo, running, waiting = list(requests), list[_Job](), list[_Job]()
    holder: _Job | None = None
    try:
        while todo or running:
            while todo and holder is None and len(running) < at_once:
                running.append(_Job(command, todo.pop(0), {**(env or {}), **os.environ}, inbox))
            with contextlib.suppress(queue.Empty):
                job, message = inbox.get(timeout=_POLL_S)
                if message.get("turn"):
                    waiting.append(job)
                elif job is holder:
                    holder = None
            for job in running:
                if job.active_s() > timeout_s:
                    job.error = f"It was stopped after {timeout_s:g} s. Raise --model-timeout."
                    job.kill()
            for job in [job for job in running if job.process.poll() is not None]:
                running.remove(job)
                holder = None if job is holder else holder
                yield job.finished()
            waiting = [job for job in waiting if job in running]
            if holder is None:
                holder = waiting.pop(0) if waiting else None
                _hand_over(running, holder)
    finally:
        for job in running:
            job.finished()


def _hand_over(running: Sequence[_Job], holder: _Job | None) -> None:
    for job in running:
        if holder is None or job is holder:
            job.resume()
        else:
            job.pause()
    if holder is not None:
        time.sleep(_SETTLE_S if len(running) > 1 else 0)
        holder.tell("go")
