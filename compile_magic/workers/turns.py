"""A job's side of ``jobs.py``: ask for the machine before timing, and hand back a result."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Collection
from typing import Any

from compile_magic.runtime.progress import Doing, Progress, Update


class Turns:
    """It takes over standard input and output."""

    def __init__(self) -> None:
        self._channel = os.fdopen(os.dup(1), "w", encoding="utf-8")
        os.dup2(2, 1)  # what libraries print goes to the log
        self._holding = False
        self.request: Any = json.loads(sys.stdin.readline())

    def _send(self, **message: Any) -> None:
        # On a new line, in case an import left half of one.
        print("\n" + json.dumps(message), file=self._channel, flush=True)

    def take(self) -> None:
        """Return once every other job is paused."""
        if not self._holding:
            self._send(turn=True)
            if not sys.stdin.readline():
                raise SystemExit("The process that started this one is gone.")
            self._holding = True

    def give_back(self) -> None:
        if self._holding:
            self._send(turn=False)
            self._holding = False

    def progress(self, alone_in: Collection[Doing]) -> Progress:
        """Hold the machine while a run does these things."""

        def on_update(update: Update) -> None:
            if update.doing in alone_in:
                self.take()
                return
            self.give_back()
            if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
                torch.cuda.empty_cache()  # other jobs share the device's memory

        return on_update

    def finish(self, work: Callable[[], Any]) -> None:
        """Send what ``work`` returns, as JSON."""
        result = work()
        self.give_back()
        self._send(result=result)
