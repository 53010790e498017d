"""What the user's other threads can reach is left alone, unless the step is seen to write it."""

from __future__ import annotations

import contextlib
import sys
import threading
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from compile_magic.runtime.user_code import is_users
from compile_magic.state.reach import Variables, key_of, names_in, reachable
from compile_magic.state.records import OTHER_KEYS, Record, records_of

_JOB = ("_target", "_args", "_kwargs", "function", "args", "kwargs")
"""Where a Thread and a Timer keep what they are to run."""
WHOLE = object()
"""The key of a piece of state that has no entries."""


@dataclass
class Sharing:
    objects: dict[int, Any] = field(default_factory=dict)
    """By id."""
    variables: set[tuple[int, str]] = field(default_factory=set)
    """The id of the scope, and the name."""
    steps: dict[Any, dict[Any, Record]] = field(default_factory=dict)
    """By holder and key, the pieces that the step alone writes."""

    def holds(self, value: Any) -> bool:
        if isinstance(value, Variables):
            return any((id(value.scope), name) in self.variables for name in value.names)
        return id(value) in self.objects

    def records_of(self, value: Any) -> Iterator[Record]:
        if isinstance(value, torch.Tensor) or not self.holds(value):
            yield from records_of(value)
            return
        if isinstance(value, Variables):
            own = frozenset(n for n in value.names if (id(value.scope), n) not in self.variables)
            yield from records_of(Variables(value.scope, own))
        yield from (record.renewed() for record in self.steps.get(key_of(value), {}).values())

    def leaves_alone(self, holder: Any, key: Any = WHOLE) -> bool:
        if isinstance(holder, Variables) and (id(holder.scope), key) not in self.variables:
            return False
        if not self.holds(holder) or isinstance(holder, torch.nn.Parameter):
            return False
        return self.steps.get(key_of(holder), {}).keys().isdisjoint((key, WHOLE, OTHER_KEYS))


_SETTLED: list[Sharing] = []


def _roots_of(thread: threading.Thread, frame: types.FrameType | None) -> Iterator[Any]:
    job = [getattr(thread, name, None) for name in _JOB]
    codes = (getattr(part, "__code__", None) for part in job)
    if any(isinstance(code, types.CodeType) and is_users(code.co_filename) for code in codes):
        yield from job
    while frame is not None:
        if is_users(frame.f_code.co_filename) and frame.f_locals is not frame.f_globals:
            yield Variables(frame.f_globals, names_in(frame.f_code))
            yield from list(frame.f_locals.values())
        frame = frame.f_back


def sharing() -> Sharing:
    """As it was settled for the present run, or else with nothing known to be the step's."""
    if _SETTLED:
        return _SETTLED[-1]
    frames, found = sys._current_frames(), Sharing()
    del frames[threading.get_ident()]  # a cycle, which would keep the callers' tensors alive
    others = (
        thread for thread in threading.enumerate() if thread is not threading.current_thread()
    )
    for value in reachable(r for t in others for r in _roots_of(t, frames.get(t.ident or 0))):
        if isinstance(value, Variables):
            found.variables |= {(id(value.scope), name) for name in value.names}
        else:
            found.objects[id(value)] = value
    return found


def leaves_alone(holder: Any, key: Any = WHOLE) -> bool:
    return sharing().leaves_alone(holder, key)


@contextlib.contextmanager
def settled() -> Iterator[Sharing]:
    """For a block, hold on to who shares what."""
    _SETTLED.append(sharing())
    try:
        yield _SETTLED[-1]
    finally:
        _SETTLED.pop()
