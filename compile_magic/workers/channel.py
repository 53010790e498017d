"""A worker's own side: its job is a function of the ``Channel`` to the process that started it."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import IO, Any

from compile_magic.runtime.collector import collector_paused
from compile_magic.runtime.progress import Progress, RunStage, Update

READY = b"compile-magic worker\n"
_GRACE_S = 30.0


class Turn(Enum):
    """Only one worker at a time may time anything."""

    WANTED = auto()
    GIVEN = auto()
    OVER = auto()


@dataclass(frozen=True)
class Paused:
    """Tells a worker how long it was stopped for another's turn."""

    time_s: float


class Channel:
    """It takes over standard input and output. What the job prints goes to the log."""

    def __init__(self) -> None:
        self._in, self._out = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        with open(os.devnull, "r+b") as nothing:
            os.dup2(nothing.fileno(), 0)
            os.dup2(nothing.fileno(), 1)
        self._out.write(b"\n" + READY)  # an import may have printed before
        self._inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._has_turn = False
        self.paused_s = 0.0
        self.when_orphaned: Callable[[], object] = lambda: None
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        for message in frames(self._in):
            if isinstance(message, Paused):
                self.paused_s += message.time_s
            else:
                self._inbox.put(message)
        self.when_orphaned()
        if hasattr(os, "killpg"):
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    def send(self, message: Any, *, next_within_s: float | None = None) -> None:
        """If the next is much later than said, the process ends itself, even from native code."""
        if next_within_s is not None:
            faulthandler.dump_traceback_later(min(next_within_s, 1e6) + _GRACE_S, exit=True)
        pickle.dump(pickle.dumps(message), self._out)
        self._out.flush()

    def receive(self) -> Any:
        return pickle.loads(self._inbox.get())

    def _set_turn(self, is_wanted: bool) -> None:
        if is_wanted != self._has_turn:
            if (
                not is_wanted
                and (torch := sys.modules.get("torch"))
                and torch.cuda.is_initialized()
            ):
                torch.cuda.empty_cache()  # other workers share the device's memory
            self._has_turn = is_wanted
            self.send(Turn.WANTED if is_wanted else Turn.OVER)
            if is_wanted:
                self.receive()

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """For a block, the pool's other workers are paused."""
        before = self._has_turn
        self._set_turn(True)
        try:
            yield
        finally:
            self._set_turn(before)

    def alone_in(self, *stages: RunStage) -> Progress:
        """A run's progress, which pauses the other workers while the run does these things."""

        def on_update(update: Update) -> None:
            self._set_turn(update.stage in stages)

        return on_update


def frames(pipe: IO[bytes]) -> Iterator[Any]:
    """All that comes through a pipe. A message stays bytes, since loading it may import."""
    with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            yield pickle.load(pipe)


def main() -> None:
    """Run the job that arrives first, and send what it returns."""
    channel = Channel()
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # if memory runs out, Linux should end this and no notebook
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        with collector_paused():  # loading the job imports torch
            job = channel.receive()
        channel.send(job(channel))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    threading.Event().wait()  # to be ended, with no destructor of the user's run
