"""Start a job in a process of its own, talk to it, pause it and end it."""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from typing import IO, Any

from compile_magic.runtime import interrupts
from compile_magic.workers.channel import READY, Channel, Paused, frames

Job = Callable[[Channel], Any]
Inbox = queue.Queue[tuple["Worker", bytes | None]]
"""Holds each message with its sender. None says that the process has ended."""
CAN_PAUSE = hasattr(signal, "SIGSTOP")


class Lost(Exception):
    """The process ended, or was ended for its silence."""

    def __init__(self, status: int | None, log: str) -> None:
        """``status`` is None if it was ended for its silence."""
        self.timed_out, self.log = status is None, log
        self.how = "" if status is None else how_it_ended(status)
        self.was_killed = status == -9
        """By the system, which does so when memory runs out."""
        self.last_words = log.rpartition("\n")[2].strip()[:300]
        super().__init__(f"Its process ended with {self.how}. {self.last_words}".strip())


def how_it_ended(status: int) -> str:
    return f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"status {status}"


def _own_group() -> dict[str, Any]:
    """Jupyter's Stop signals the notebook's whole process group. The session stays ours: if we
    are killed, the system then wakes a paused worker and hangs it up."""
    if os.name != "posix":
        return {}
    return {"process_group": 0} if sys.version_info >= (3, 11) else {"preexec_fn": os.setpgrp}


class Worker:
    """Runs ``job(channel)``, whose result is its last message. Only ``receive`` waits."""

    def __init__(
        self, job: Job, env: Mapping[str, str] | None = None, inbox: Inbox | None = None
    ) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (stop() closes it)
        self._inbox: Inbox = queue.Queue() if inbox is None else inbox
        self._outbox: queue.Queue[Any] = queue.Queue()
        self._paused_at: float | None = None
        self.pauses: list[tuple[float, float]] = []
        """When it was stopped for another worker, by ``time.monotonic``."""
        self.start_s = time.monotonic()
        # A notebook may have found this package through its own sys.path.
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        self._process = subprocess.Popen(
            [sys.executable, "-c", "from compile_magic.workers.channel import main; main()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, **(env or {}), "PYTHONPATH": path},
            **_own_group(),
        )
        for work, pipe in ((self._read, self._process.stdout), (self._write, self._process.stdin)):
            threading.Thread(target=work, args=(pipe,), daemon=True).start()
        self.send(job)

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            while pipe.readline() not in (READY, b""):
                pass
            for message in frames(pipe):
                self._inbox.put((self, message))
        self._inbox.put((self, None))

    def _write(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:  # it has died, as receive() will show
            while (message := self._outbox.get()) is not None:
                pickle.dump(message, pipe)
                pipe.flush()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def send(self, message: Any) -> None:
        self._outbox.put(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def lost(self) -> Lost:
        """Call this once its pipe has closed."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        log = self.stop()
        return Lost(self._process.returncode, log)

    def receive(self, timeout_s: float = threading.TIMEOUT_MAX) -> Any:
        """The next message. Raises Lost, by when the process is gone."""
        try:
            _, message = self._inbox.get(timeout=min(max(timeout_s, 0), threading.TIMEOUT_MAX))
        except queue.Empty:
            raise Lost(None, self.stop()) from None
        if message is None:
            raise self.lost()
        return pickle.loads(message)

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)

    def pause(self) -> None:
        """Stop it, and any compiler that it runs."""
        if self._paused_at is None:
            self._signal(signal.SIGSTOP)
            self._paused_at = time.monotonic()

    def resume(self) -> None:
        if self._paused_at is not None:
            self.pauses.append((self._paused_at, time.monotonic()))
            self._outbox.put(Paused(time.monotonic() - self._paused_at))
            self._signal(signal.SIGCONT)
            self._paused_at = None

    def active_s(self, start_s: float, end_s: float | None = None) -> float:
        """The part of a stretch of time, by default up to now, in which it was not paused."""
        end_s = time.monotonic() if end_s is None else end_s
        pauses = [*self.pauses, (self._paused_at or end_s, end_s)]
        return end_s - start_s - sum(max(min(b, end_s) - max(a, start_s), 0) for a, b in pauses)

    def stop(self) -> str:
        """End it, and any compiler that it started. Returns the last that it wrote to stderr."""
        if self._log.closed:
            return ""
        if hasattr(os, "killpg"):
            self._signal(signal.SIGKILL)
        self._process.kill()
        self._process.wait()
        self._outbox.put(None)
        with self._log as log:
            log.seek(max(log.seek(0, os.SEEK_END) - 2000, 0))
            return log.read().decode(errors="replace").strip()


def run_alone(job: Job, env: Mapping[str, str] | None = None) -> Any:
    """Wait for the result of a job that sends nothing else. Raises Lost."""
    worker = Worker(job, env)
    try:
        return interrupts.allowed(worker.receive)
    finally:
        worker.stop()
