"""Keep the repeats silent, so that what the step prints or displays is shown once."""

from __future__ import annotations

import contextlib
import io
import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch


class _Sink(io.TextIOBase):
    def write(self, text: str) -> int:
        return len(text)


def _handlers() -> set[logging.Handler]:
    loggers = [logging.root, *list(logging.root.manager.loggerDict.values())]
    return {
        handler
        for logger in loggers
        if isinstance(logger, logging.Logger) and logger.name != "torch.__trace"
        for handler in logger.handlers
    }


def _drop(record: logging.LogRecord) -> bool:
    return False


def _repoint(streams: dict[int, Any]) -> None:
    for handler in _handlers():
        stream = vars(handler).get("stream")
        if isinstance(handler, logging.StreamHandler) and id(stream) in streams:
            handler.stream = streams[id(stream)]


@contextlib.contextmanager
def silence() -> Iterator[None]:
    """Drop prints, warnings, log records and this thread's rich displays."""
    out, err = _Sink(), _Sink()
    real = {id(out): sys.stdout, id(err): sys.stderr}
    with contextlib.ExitStack() as stack:
        # A library that is first imported in here would log to the sink for good.
        stack.callback(_repoint, real)
        stack.enter_context(contextlib.redirect_stdout(out))
        stack.enter_context(contextlib.redirect_stderr(err))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        for handler in _handlers():
            handler.addFilter(_drop)
            stack.callback(handler.removeFilter, _drop)
        ipython = sys.modules.get("IPython")
        if shell := ipython and ipython.get_ipython():
            for method in ("publish", "clear_output"):
                muted = _muted_here(getattr(shell.display_pub, method))
                stack.enter_context(patch.object(shell.display_pub, method, muted))
        yield


def _muted_here(method: Any) -> Any:
    here = threading.current_thread()

    def muted(*args: Any, **kwargs: Any) -> None:
        if threading.current_thread() is not here:  # the progress line has its own thread
            method(*args, **kwargs)

    return muted
