"""Stop a compile that runs past its time, as an interrupt would."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from compile_magic.runtime import interrupts


class OutOfTime(BaseException):
    """The deadline passed. No Exception, so neither torch nor user code takes it for failure."""


@contextlib.contextmanager
def deadline(seconds: float, kind: type[BaseException] = OutOfTime) -> Iterator[None]:
    """Raise ``kind`` after ``seconds``. Use in an experiment, which defers it while restoring."""
    timer = threading.Timer(min(seconds, 1e6), interrupts.interrupt_with, [kind()])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        with contextlib.suppress(kind):  # it came as the work ended, and is no longer wanted
            interrupts.allowed(lambda: None)
