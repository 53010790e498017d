"""A process that stays between requests, and that may be lost at any of them."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from typing import IO, Any

_END = object()
_GRACE_S = 30.0


class Lost(Exception):
    """The process ended, or was ended for its silence."""

    def __init__(self, how: str, log: str, *, timed_out: bool) -> None:
        super().__init__(how)
        self.how, self.log, self.timed_out = how, log, timed_out


def how_it_ended(status: int) -> str:
    return f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"status {status}"


class Resident:
    """Starts ``python -m module``, which talks through a ``Line``. Only ``receive`` waits."""

    def __init__(self, module: str, *arguments: str) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (stop() closes it)
        self._inbox: queue.Queue[Any] = queue.Queue()
        self._outbox: queue.Queue[Any] = queue.Queue()
        # A notebook may have found this package through its own sys.path.
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        # In a session of its own: Jupyter's Stop signals the notebook's whole process group.
        self._process = subprocess.Popen(
            [sys.executable, "-m", module, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, "PYTHONPATH": path},
            start_new_session=True,
        )
        for work, pipe in ((self._read, self._process.stdout), (self._write, self._process.stdin)):
            threading.Thread(target=work, args=(pipe,), daemon=True).start()

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe, contextlib.suppress(Exception):  # whatever a dying process leaves half written
            while pipe.readline() not in (Line.READY, b""):
                pass
            while True:
                self._inbox.put(pickle.load(pipe))
        self._inbox.put(_END)

    def _write(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:  # it has died, as receive() will show
            while (message := self._outbox.get()) is not _END:
                pipe.write(message)
                pipe.flush()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def send(self, message: Any) -> None:
        self._outbox.put(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def receive(self, timeout_s: float) -> Any:
        """The next message. Raises Lost, by when the process is gone."""
        try:
            message = self._inbox.get(timeout=min(timeout_s, threading.TIMEOUT_MAX))
        except queue.Empty:
            raise Lost("", self.stop(), timed_out=True) from None
        if message is _END:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
            log = self.stop()
            raise Lost(how_it_ended(self._process.returncode), log, timed_out=False)
        return message

    def stop(self) -> str:
        """End it, and any compiler that it started. Returns the last that it wrote to stderr."""
        if self._log.closed:
            return ""
        if hasattr(os, "killpg") and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.wait()
        self._outbox.put(_END)
        with self._log as log:
            log.seek(max(log.seek(0, os.SEEK_END) - 2000, 0))
            return log.read().decode(errors="replace").strip()


class Line:
    """The resident's own side. It takes over standard input and output."""

    READY = b"compile-magic resident\n"

    def __init__(self) -> None:
        self._out = os.fdopen(os.dup(1), "wb")
        with open(os.devnull, "wb") as sink:
            os.dup2(sink.fileno(), 1)
        self._out.write(b"\n" + self.READY)  # an import may have printed before

    def send(self, message: Any, *, next_within_s: float) -> None:
        """If the next is much later, the process ends itself: its parent may be gone."""
        faulthandler.dump_traceback_later(min(next_within_s, 1e6) + _GRACE_S, exit=True)
        self._out.write(pickle.dumps(message))
        self._out.flush()

    def receive(self) -> Any:
        """The next request, or None once the parent is gone."""
        try:
            return pickle.load(sys.stdin.buffer)
        except (EOFError, pickle.UnpicklingError):
            return None
