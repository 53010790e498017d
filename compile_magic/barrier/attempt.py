"""The barrier's state during one run, and one call that has run into it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from compile_magic.barrier.changes import Changes
from compile_magic.barrier.left_out import Effect, LeftOut, Outcome
from compile_magic.barrier.own_run import OwnRun
from compile_magic.compiler.captured import Position
from compile_magic.errors import EffectError

T = TypeVar("T")
GO_ON: Any = object()
"""A handler returns this to let the call be made as it is."""
_MOST_MADE = 4096


class Barrier:
    """The barrier's state during one run. ``undo`` holds what to do when it is taken down."""

    def __init__(self, own_run: OwnRun, undo: contextlib.ExitStack) -> None:
        self.own_run, self.undo = own_run, undo
        self.changes = Changes()
        self.met: dict[tuple[Effect, Position], Outcome] = {}
        self.on_new_path = False
        """Whether the step may do what it has not done yet, such as reading back a file."""
        self.is_down = False
        self._tools: dict[Any, Any] = {}
        self._made: dict[int, Any] = {}

    @property
    def left_out(self) -> list[LeftOut]:
        return [LeftOut(*key, outcome) for key, outcome in list(self.met.items())]

    def refuse(self, effect: Effect, position: Position) -> NoReturn:
        self.met[effect, position] = Outcome.REFUSED
        raise EffectError(position)

    def tool(self, kind: Callable[[Barrier], T]) -> T:
        """This run's one object of a kind, which is made when it is first needed."""
        if kind not in self._tools:
            self._tools[kind] = kind(self)
        made: T = self._tools[kind]
        return made

    def note_made(self, value: Any) -> None:
        """Remember that a repeat made this object, so it stands for nothing of the user's."""
        self._made[id(value)] = value
        if len(self._made) > _MOST_MADE:
            del self._made[next(iter(self._made))]

    def has_made(self, value: Any) -> bool:
        return id(value) in self._made

    @contextlib.contextmanager
    def new_path(self) -> Iterator[None]:
        """Mark a block whose steps may take a path that no earlier step took."""
        before, self.on_new_path = self.on_new_path, True
        try:
            yield
        finally:
            self.on_new_path = before


class _Thread(threading.local):
    barrier: Barrier | None = None
    own_run: OwnRun | None = None
    """The record of the cell's own run, set only while that runs."""
    is_free = False


THREAD = _Thread()


class free:  # a class, since a generator would add to each timed effect
    """For a block, this thread's effects are real; or with ``False``, the step's again."""

    def __init__(self, is_free: bool = True) -> None:
        self._wanted = is_free

    def __enter__(self) -> None:
        self._before, THREAD.is_free = THREAD.is_free, self._wanted

    def __exit__(self, *_: object) -> None:
        THREAD.is_free = self._before


@dataclass(slots=True)
class Attempt:
    """A call that the step is about to make. Its handler gets this, and then its arguments."""

    barrier: Barrier
    position: Position
    original: Callable[..., Any]

    def leave_out(self, effect: Effect) -> None:
        self.barrier.met.setdefault((effect, self.position), Outcome.LEFT_OUT)

    def refuse(self, effect: Effect) -> NoReturn:
        self.barrier.refuse(effect, self.position)

    def next_answer(self, source: Hashable, effect: Effect) -> Any:
        """The next answer that a source gave in the own run, starting over after the last."""
        if not (answers := self.barrier.own_run.answers.get(source)):
            self.refuse(effect)
        turns = self.barrier.changes.changing("turns", dict[Hashable, int])
        turns[source] = turns.get(source, -1) + 1
        return answers[turns[source] % len(answers)]


Handler = Callable[..., Any]


def leaving_out(effect: Effect, result: Any = None) -> Handler:
    """A handler that does nothing in place of the call."""

    def handler(attempt: Attempt, /, *args: Any, **kwargs: Any) -> Any:
        attempt.leave_out(effect)
        return result

    return handler


def refusing(effect: Effect) -> Handler:
    """A handler for a call that the step cannot do without, and that has no stand-in."""
    return lambda attempt, /, *args, **kwargs: attempt.refuse(effect)


def noting_made(attempt: Attempt, value: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A handler for ``__init__`` that notes the object as made by a repeat."""
    attempt.barrier.note_made(value)
    return GO_ON


def unless_made(handler: Handler) -> Handler:
    """Wrap a method's handler so that objects which a repeat has made work as usual."""

    def chosen(attempt: Attempt, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_own = attempt.barrier.has_made(value)
        return GO_ON if is_own else handler(attempt, value, *args, **kwargs)

    return chosen
