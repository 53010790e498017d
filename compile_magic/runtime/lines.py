"""Be told of each line that a few running frames reach, while what they call is not slowed."""

from __future__ import annotations

import dis
import inspect
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

RETURNED, RAISED = 0, -1
"""These stand in a line's place when a frame ends."""
OnLine = Callable[[FrameType, int], None]


class LineTracer(Protocol):
    def follow(self, frame: FrameType) -> bool:
        """Start on a frame of this thread's stack. Says whether its lines were all told so far."""

    def drop(self, frame: FrameType) -> None: ...

    def close(self) -> None: ...


def _forget_variables(frame: FrameType) -> None:
    """Before Python 3.13 a look at a function's variables leaves a copy, which keeps them alive."""
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        frame.f_locals.clear()


def locals_of(frame: FrameType) -> dict[str, Any]:
    """A copy of a running frame's own variables; at the top of a module, of the module's."""
    found = dict(frame.f_locals)
    if frame.f_trace is None:  # after a trace function, Python writes that copy back
        _forget_variables(frame)
    return found


class _WhenFreed:
    """A trace function that acts when its frame lets go of it."""

    def __init__(self, action: Callable[[], None], on_event: Callable[..., Any] | None = None):
        self._action, self.on_event = action, on_event

    def __call__(self, frame: FrameType, event: str, _: Any) -> Any:
        return self.on_event(frame, event) if self.on_event else None

    def __del__(self) -> None:
        self._action()


def _ignore(*_: Any) -> None:
    """A trace function for a frame that is no longer followed."""


class _ByTraceFunction:
    """Up to Python 3.11. Tracing slows all code, so it is off from each call until that returns."""

    def __init__(self, on_line: OnLine) -> None:
        self._on_line, self._thread = on_line, threading.get_ident()
        self._outer = sys.gettrace()
        self._frames: dict[FrameType, Any] = {}
        """Each with the trace function that it had."""
        self._telling: FrameType | None = None

    def _resume(self) -> None:
        if self._frames and threading.get_ident() == self._thread:
            sys.settrace(self._on_call)

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        if frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE):
            return None  # its frame outlives the call
        if frame.f_globals is globals():
            return None  # or else each __del__ would lead to another
        sys.settrace(None)
        return _WhenFreed(self._resume)

    def _on_event(self, frame: FrameType, event: str) -> Any:
        if event not in ("line", "return"):
            return None
        line = frame.f_lineno
        if event == "return":
            is_return = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "RETURN_VALUE"
            line = RETURNED if is_return else RAISED
        earlier, self._telling = self._frames.get(frame), frame
        try:
            self._on_line(frame, line)
        finally:
            self._telling = None
        return None if frame in self._frames else earlier or _ignore

    def follow(self, frame: FrameType) -> bool:
        if frame in self._frames:
            inner = sys._getframe(1)
            while inner.f_back is not None and inner is not frame:
                if isinstance(inner.f_trace, _WhenFreed):
                    return True
                inner = inner.f_back
            self._resume()  # something kept a callee's frame, as a stored exception does
            return False
        earlier = frame.f_trace
        self._frames[frame] = None if isinstance(earlier, _WhenFreed) else earlier
        frame.f_trace = _WhenFreed(lambda: _forget_variables(frame), self._on_event)
        self._resume()
        return True

    def drop(self, frame: FrameType) -> None:
        if frame in self._frames:
            earlier = self._frames.pop(frame)
            if frame is not self._telling:  # whose variables are yet to be written back
                frame.f_trace = earlier
            if not self._frames:
                sys.settrace(self._outer)

    def close(self) -> None:
        for frame in list(self._frames):
            self.drop(frame)


class _ByMonitoring:
    """From Python 3.12, events can be asked for in one function alone."""

    def __init__(self, on_line: OnLine) -> None:
        self._on_line, self._frames = on_line, set[FrameType]()
        self._api: Any = vars(sys)["monitoring"]
        self._tool: int | None = None

    def _callbacks(self) -> dict[int, Callable[..., None]]:
        events = self._api.events
        return {events.LINE: self._line, events.JUMP: self._jump, events.PY_RETURN: self._return}

    def _tell(self, line: int | None) -> None:
        if (frame := sys._getframe(2)) in self._frames:
            self._on_line(frame, frame.f_lineno if line is None else line)

    def _line(self, code: Any, line: int) -> None:
        self._tell(line)

    def _jump(self, code: Any, source: int, target: int) -> None:
        """A loop on one line has no other event."""
        if target < source:
            lines = {n for start, end, n in code.co_lines() if start <= source and end > target}
            if len(lines - {None}) == 1:
                self._tell(None)

    def _return(self, *_: Any) -> None:
        self._tell(RETURNED)

    def follow(self, frame: FrameType) -> bool:
        if self._tool is None:
            self._tool = next(tool for tool in (4, 3, 2, 1, 0) if not self._api.get_tool(tool))
            self._api.use_tool_id(self._tool, "compile-magic")
            for event, callback in self._callbacks().items():
                self._api.register_callback(self._tool, event, callback)
        if frame not in self._frames:
            self._frames.add(frame)
            self._api.set_local_events(self._tool, frame.f_code, sum(self._callbacks()))
        return True

    def drop(self, frame: FrameType) -> None:
        self._frames.discard(frame)
        if self._tool is not None and all(f.f_code is not frame.f_code for f in self._frames):
            self._api.set_local_events(self._tool, frame.f_code, 0)

    def close(self) -> None:
        for frame in list(self._frames):
            self.drop(frame)
        if self._tool is not None:
            for event in self._callbacks():
                self._api.register_callback(self._tool, event, None)
            self._api.free_tool_id(self._tool)
            self._tool = None


def line_tracer(on_line: OnLine) -> LineTracer:
    """``on_line`` gets a followed frame and the line that it is about to run."""
    return (_ByMonitoring if sys.version_info >= (3, 12) else _ByTraceFunction)(on_line)
