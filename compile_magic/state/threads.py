"""What the user's other threads can reach is left alone, unless the step is seen to write it."""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
import traceback
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from compile_magic.compiler.captured import Position
from compile_magic.runtime.quiet import MUTED_THREADS
from compile_magic.runtime.user_code import home_of, is_users, is_users_class
from compile_magic.state.reach import Variables, is_machinery, key_of, names_in, reachable
from compile_magic.state.records import OTHER_KEYS, Record, records_of
from compile_magic.state.written import Writes

_MOST_DEPTH, _MOST_HELD = 6, 2000
_JOB = ("_target", "_args", "_kwargs", "function", "args", "kwargs")
"""Where a Thread and a Timer keep what they are to run."""
WHOLE = object()
"""The key of a piece of state that has no entries."""


@dataclass
class Sharing:
    objects: dict[int, Any] = field(default_factory=dict)
    """The objects that other threads can reach, by id."""
    variables: set[tuple[int, str]] = field(default_factory=set)
    """The globals that other threads name, each as the id of its scope and its name."""
    steps: dict[Any, dict[Any, Record]] = field(default_factory=dict)
    """By holder and key, the pieces that the step alone writes."""
    writes: Writes = field(default_factory=Writes)
    """What the threads' code could write, however rarely it does."""

    def first_line_to_feed_a_thread(self, objects: Sequence[Any]) -> Position | None:
        """Where some code adds to a list or a deque from which another thread takes its work."""
        if not self.writes.taken_from:
            return None
        added_to = Writes.of(objects).added_to
        return next((added_to[key] for key in added_to if key in self.writes.taken_from), None)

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


def _roots_of(thread: threading.Thread, frames: list[types.FrameType]) -> Iterator[Any]:
    job = [getattr(thread, name, None) for name in _JOB]
    codes = (getattr(part, "__code__", None) for part in job)
    if any(isinstance(code, types.CodeType) and is_users(code.co_filename) for code in codes):
        yield from job
    for frame in frames:
        if is_users(frame.f_code.co_filename):
            yield Variables(frame.f_globals, names_in(frame.f_code))
            yield from list(frame.f_locals.values())
    if not any(is_machinery(str(frame.f_globals.get("__name__"))) for frame in frames):
        yield from _users_code_in([thread, *(v for f in frames for v in list(f.f_locals.values()))])


def _users_code_in(values: list[Any]) -> Iterator[Any]:
    """What a library's thread may call later: a server's handler, or a job that is waiting."""
    seen: set[int] = set()
    for _ in range(_MOST_DEPTH):
        inner: list[Any] = []
        for value in values[:_MOST_HELD]:
            if id(value) in seen or isinstance(value, types.ModuleType | types.FrameType):
                continue
            seen.add(id(value))
            if isinstance(value, types.FunctionType):
                yield from [value] if is_users(value.__code__.co_filename) else []
            elif is_users_class(value) or is_users_class(type(value)):
                yield value
            elif not isinstance(value, type) and not is_machinery(home_of(type(value))):
                if not (isinstance(value, dict) and "__builtins__" in value):
                    inner += filter(gc.is_tracked, gc.get_referents(value))
        values = inner


def _frames_under(frame: types.FrameType | None) -> list[types.FrameType]:
    frames = [outer for outer, _ in traceback.walk_stack(frame)] if frame else []
    return [outer for outer in frames if outer.f_locals is not outer.f_globals]


def sharing(*, with_writes: bool = False) -> Sharing:
    """What other threads reach: as settled for this run, or else with nothing as the step's."""
    if _SETTLED:
        return _SETTLED[-1]
    frames, found = sys._current_frames(), Sharing()
    del frames[threading.get_ident()]  # a cycle, which would keep the callers' tensors alive
    stacks = {
        thread: _frames_under(frames.get(thread.ident or 0))
        for thread in threading.enumerate()
        if thread is not threading.current_thread() and thread not in MUTED_THREADS
    }
    objects = reachable(root for pair in stacks.items() for root in _roots_of(*pair))
    if with_writes:
        found.writes = Writes.of(objects, [frame for stack in stacks.values() for frame in stack])
    for value in objects:
        if isinstance(value, Variables):
            found.variables |= {(id(value.scope), name) for name in value.names}
        else:
            found.objects[id(value)] = value
    return found


def leaves_alone(holder: Any, key: Any = WHOLE) -> bool:
    return sharing().leaves_alone(holder, key)


@contextlib.contextmanager
def settled() -> Iterator[Sharing]:
    """For a block, work out once what other threads share, and have ``sharing`` return that."""
    _SETTLED.append(sharing(with_writes=True))
    try:
        yield _SETTLED[-1]
    finally:
        _SETTLED.pop()
