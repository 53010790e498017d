"""Keep the repeats silent, so that what the step prints or displays is shown once."""

from __future__ import annotations

import contextlib
import io
import logging
import sys
import threading
import warnings
import weakref
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

MUTED_THREADS: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
"""The threads whose output is dropped: those that run the repeats, or that a repeat started."""


def _is_muted() -> bool:
    """Whether this thread's output is dropped. Autograd's is too; Python sees it as a dummy."""
    thread = threading.current_thread()
    return thread in MUTED_THREADS or type(thread).__name__ == "_DummyThread"


class _Sink(io.TextIOBase):
    """A stream that drops what muted threads write, and passes on the rest."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        if not _is_muted() and self._stream is not None:
            self._stream.write(text)
        return len(text)


def _handlers() -> set[logging.Handler]:
    loggers = [logging.root, *list(logging.root.manager.loggerDict.values())]
    return {
        handler
        for logger in loggers
        if isinstance(logger, logging.Logger) and logger.name != "torch.__trace"
        for handler in logger.handlers
    }


def _passes(record: logging.LogRecord) -> bool:
    return not _is_muted()


def _repoint(streams: dict[int, Any]) -> None:
    for handler in _handlers():
        stream = vars(handler).get("stream")
        if isinstance(handler, logging.StreamHandler) and id(stream) in streams:
            handler.stream = streams[id(stream)]


@contextlib.contextmanager
def silence() -> Iterator[None]:
    """Drop warnings, and this thread's prints, log records and rich displays."""
    here = threading.current_thread()
    if here in MUTED_THREADS:
        yield
        return
    out, err = _Sink(sys.stdout), _Sink(sys.stderr)
    real = {id(out): sys.stdout, id(err): sys.stderr}
    with contextlib.ExitStack() as stack:
        MUTED_THREADS.add(here)
        stack.callback(MUTED_THREADS.discard, here)
        # A library that is first imported in here would log to the sink for good.
        stack.callback(_repoint, real)
        stack.enter_context(contextlib.redirect_stdout(out))
        stack.enter_context(contextlib.redirect_stderr(err))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        for handler in _handlers():
            handler.addFilter(_passes)
            stack.callback(handler.removeFilter, _passes)
        ipython = sys.modules.get("IPython")
        if shell := ipython and ipython.get_ipython():
            for method in ("publish", "clear_output"):
                muted = _muted_here(getattr(shell.display_pub, method))
                stack.enter_context(patch.object(shell.display_pub, method, muted))
        yield


def _muted_here(method: Any) -> Any:
    def muted(*args: Any, **kwargs: Any) -> None:
        if not _is_muted():  # the progress line has its own thread
            method(*args, **kwargs)

    return muted
