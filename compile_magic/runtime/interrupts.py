"""Let an interrupt stop the user's code at once, but never our restoring.

Inside ``deferred()`` Ctrl-C waits by default, and is raised only inside ``allowed()``. Every
undo therefore runs whole, with no window between a ``try`` and its ``finally``. Even there it
waits for a library to finish what it could never take up again, such as an import.
"""

from __future__ import annotations

import _thread
import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TypeVar

from compile_magic.runtime.user_code import is_users

T = TypeVar("T")
_FOR_AN_IMPORT_S, _FOR_A_CONTEXT_S, _RETRY_S = 60.0, 1.0, 0.01


class _Gate:
    installed = False
    open = False
    pending: BaseException | None = None
    cause: BaseException | None = None
    put_off_since_s: float | None = None


def _patience_s(frame: FrameType | None) -> float:
    """How long an interrupt may wait for the library code that a frame is in."""
    patience_s = 0.0
    while frame is not None and frame.f_code is not allowed.__code__:
        code = frame.f_code
        is_file = code.co_name == "<module>" and code.co_filename != "<string>"
        if is_file and is_users(code.co_filename):  # it may run for hours as it is imported
            break
        if code.co_filename.startswith("<frozen importlib") or code.co_name == "lazy_init":
            return _FOR_AN_IMPORT_S
        if code.co_name in ("__enter__", "__exit__"):
            patience_s = _FOR_A_CONTEXT_S
        frame = frame.f_back
    return patience_s


def _is_put_off(frame: FrameType | None) -> bool:
    """Whether an interrupt must wait for library code. If so, it is sent again in a moment."""
    since_s = _Gate.put_off_since_s or time.monotonic()
    is_put_off = time.monotonic() - since_s < _patience_s(frame)
    _Gate.put_off_since_s = since_s if is_put_off else None

    def again() -> None:
        time.sleep(_RETRY_S)
        if _Gate.put_off_since_s == since_s:
            _signal()

    if is_put_off:  # ``threading`` takes locks, which the interrupted code may hold
        _thread.start_new_thread(again, ())
    return is_put_off


def on_signal(number: int, frame: FrameType | None) -> None:
    """Handle Ctrl-C inside ``deferred``. It may fire in compiled code, so is never traced."""
    put_off = _Gate.pending if _Gate.put_off_since_s else None
    error, _Gate.cause = _Gate.cause or put_off or KeyboardInterrupt(), None
    _Gate.pending = error  # torch may swallow or wrap it
    if _Gate.open and not _is_put_off(frame):
        _Gate.open = False
        raise error


def on_stop(number: int, frame: FrameType | None) -> None:
    """Raise KeyboardInterrupt once libraries allow. Nothing is kept, so user code may catch it."""
    if not _is_put_off(frame):
        raise KeyboardInterrupt


@contextlib.contextmanager
def whole_imports() -> Iterator[None]:
    """For a block, Ctrl-C does as usual, but leaves no library half imported."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, on_stop)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is on_stop:  # or else the cell has set its own
            signal.signal(signal.SIGINT, signal.default_int_handler)
        was_put_off, _Gate.put_off_since_s = _Gate.put_off_since_s, None
    if was_put_off:
        raise KeyboardInterrupt


def _raise_pending() -> None:
    error, _Gate.pending = _Gate.pending, None
    if error is not None:
        _Gate.put_off_since_s = None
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
        _signal()


def _signal() -> None:
    if hasattr(signal, "pthread_kill"):  # this also wakes it from waiting for a compiler
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    else:
        signal.raise_signal(signal.SIGINT)
