"""Stop a compile that runs past its time, as an interrupt would."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from compile_magic.runtime import interrupts


class OutOfTime(BaseException):
    """Not an Exception, so that neither torch nor the user's code takes it for a failure."""


@contextlib.contextmanager
def deadline(seconds: float, kind: type[BaseException] = OutOfTime) -> Iterator[None]:
    """For use inside an experiment, which holds the error back while state is being restored."""
    timer = threading.Timer(min(seconds, 1e6), interrupts.interrupt_with, [kind()])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        with contextlib.suppress(kind):  # it came as the work ended, and is no longer wanted
            interrupts.allowed(lambda: None)
