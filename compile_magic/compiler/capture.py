"""The capture hook: a handler on torch's structured trace, which fires on cache hits too.

It needs no environment variable and changes no compile option. Loggers are found by name, so the
hook is in place before torch is imported, and this module imports none of it.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

from compile_magic.compiler.captured import Capture

TRACE_LOGGER = "torch.__trace"


class _Hook(logging.Handler):
    """Sends each event to the innermost listener."""

    def __init__(self) -> None:
        super().__init__()
        self.listeners: list[Callable[[], Capture]] = []

    def handle(self, record: logging.LogRecord) -> bool:
        metadata = getattr(record, "metadata", None)
        if self.listeners and metadata:
            from compile_magic.compiler.events import handle

            handle(self.listeners[-1], metadata, getattr(record, "payload", None) or "")
        return True


_HOOK = _Hook()


def _despite_silence(logger: logging.Logger, *args: Any, **kwargs: Any) -> None:
    """Stand in for ``logger.debug``, so that the hook sees events even if logging is silenced."""
    if logger.disabled or not logger.isEnabledFor(logging.DEBUG):
        _HOOK.handle(logging.makeLogRecord(kwargs.get("extra") or {}))
    else:
        kwargs["stacklevel"] = kwargs.get("stacklevel", 1) + 1
        logging.Logger.debug(logger, *args, **kwargs)


@contextlib.contextmanager
def listening(destination: Callable[[], Capture]) -> Iterator[None]:
    """Send what torch compiles to the capture that ``destination`` returns at that time."""
    logger = logging.getLogger(TRACE_LOGGER)
    if not _HOOK.listeners:
        vars(logger)["debug"] = functools.partial(_despite_silence, logger)
    _HOOK.listeners.append(destination)
    logger.addHandler(_HOOK)
    try:
        yield
    finally:
        _HOOK.listeners.remove(destination)
        if not _HOOK.listeners:
            logger.removeHandler(_HOOK)
            del vars(logger)["debug"]


def into(capture: Capture) -> contextlib.AbstractContextManager[None]:
    """Send what a block compiles to one capture."""
    return listening(lambda: capture)


@contextlib.contextmanager
def present_or_new() -> Iterator[Capture]:
    """The capture that a block's compiles go to, without taking them from a listener."""
    if _HOOK.listeners:
        yield _HOOK.listeners[-1]()
        return
    with into(made := Capture()):
        yield made
