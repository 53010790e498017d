"""Let an interrupt stop the user's code at once, but never our restoring.

Inside ``deferred()`` Ctrl-C waits by default, and is raised only inside ``allowed()``. Every
undo therefore runs whole, with no window between a ``try`` and its ``finally``.
"""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TypeVar

T = TypeVar("T")


class _Gate:
    installed = False
    open = False
    pending: BaseException | None = None
    cause: BaseException | None = None


def on_signal(number: int, frame: FrameType | None) -> None:
    """It may fire inside compiled code, so the compiler is told not to trace it."""
    error, _Gate.cause = _Gate.cause or KeyboardInterrupt(), None
    if _Gate.open:
        _Gate.open = False
        _Gate.pending = error  # torch may swallow or wrap it
        raise error
    _Gate.pending = error


def _raise_pending() -> None:
    error, _Gate.pending = _Gate.pending, None
    if error is not None:
        raise error


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Hold interrupts back until ``allowed`` is called or the block ends."""
    if _Gate.installed or threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGINT, on_signal)
    _Gate.installed = True
    try:
        yield
    finally:
        _Gate.installed = _Gate.open = False
        signal.signal(signal.SIGINT, previous or signal.default_int_handler)
        _raise_pending()


def allowed(work: Callable[[], T]) -> T:
    """Run ``work``, which an interrupt may stop at any point."""
    _raise_pending()
    was_open = _Gate.open
    try:
        _Gate.open = True
        return work()
    finally:
        _Gate.open = was_open and _Gate.pending is None
        _raise_pending()


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Inside ``allowed``, hold interrupts back again for a block."""
    was_open, _Gate.open = _Gate.open, False
    try:
        yield
    finally:
        _Gate.open = was_open and _Gate.pending is None
    _raise_pending()


def interrupt_with(error: BaseException) -> None:
    """From another thread, stop the run with ``error`` as an interrupt would."""
    if _Gate.installed:
        _Gate.cause = error
        if hasattr(signal, "pthread_kill"):  # this also wakes it from waiting for a compiler
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        else:
            signal.raise_signal(signal.SIGINT)
