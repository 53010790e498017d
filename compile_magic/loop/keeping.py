"""Keep what the step started from in one pass, so that it can be repeated later."""

from __future__ import annotations

import ast
import collections
import contextlib
import types
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from compile_magic.cell.watch import ModuleCall, Training, Watch
from compile_magic.loop.places import Place, Stack
from compile_magic.loop.plan import Plan
from compile_magic.runtime.lines import locals_of
from compile_magic.runtime.user_code import is_users
from compile_magic.state import iterators
from compile_magic.state.modes import Modes
from compile_magic.state.reach import reachable
from compile_magic.state.snapshot import Snapshot
from compile_magic.state.stand_ins import Taken


@dataclass(frozen=True)
class Caller:
    """A frame that was running, with the variables that it had."""

    place: Place
    own: dict[str, Any]
    module: dict[str, Any]

    @classmethod
    def of(cls, frame: FrameType, place: Place) -> Caller:
        return cls(place, locals_of(frame), frame.f_globals)

    @property
    def variables(self) -> dict[str, Any]:
        return {**self.module, **self.own}


def users_callers(stack: Stack) -> list[Caller]:
    return [Caller.of(frame, place) for frame, place in stack if is_users(place.scope.filename)]


@dataclass
class Kept:
    """One pass, from the step's first statement on. Call ``end`` when the pass is over."""

    plan: Plan
    callers: list[Caller]
    """The frame with the step's statements, and then those of the user's that led to it."""
    modes: Modes = field(default_factory=Modes.current)
    moment: Snapshot = field(default_factory=lambda: Snapshot.of([]))
    """The objects that the step reaches, as they were. Tensors' numbers are not in it."""
    fetched: dict[int, list[Any]] = field(default_factory=lambda: collections.defaultdict(list))
    """By line, what each fetch gave."""
    taken: dict[int, Taken] = field(default_factory=dict)
    call: ModuleCall | None = None
    """The first call of a model."""
    lines_run: set[int] = field(default_factory=set)
    training: Training | None = None
    """For a library's trainer, the step that it made."""
    _loaded: dict[int, Taken] = field(default_factory=dict)
    _undo: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    @property
    def roots(self) -> list[tuple[str, Any]]:
        variables = self.callers[0].variables
        named = ((name, variables[name]) for name in sorted(self.plan.reads) if name in variables)
        return [pair for pair in named if not isinstance(pair[1], types.ModuleType)]

    def note_state(self) -> None:
        self.moment = Snapshot.of(reachable(value for _, value in self.roots))

    def note_iterators(self) -> None:
        self._undo.enter_context(iterators.noting(self.roots, self.taken))

    def note_trainers_step(self, trainer: Any) -> None:
        place = self.callers[0].place
        watch = Watch(place.scope.statement_at(place.line))
        self.training = watch.training = Training(trainer, watch.call)
        self._undo.callback(watch.stop)
        watch.start()

    def note_fetched(self, node: ast.Assign, variables: dict[str, Any]) -> None:
        names = ast.unparse(node.targets[0])
        with contextlib.suppress(NameError):  # the fetch raised, and a handler has taken over
            self.fetched[node.lineno].append(eval(names, {}, variables))

    def note_loaded(self, iterator: Any, item: Any) -> None:
        """For a loader's iterator that is a function's variable, where no stand-in can be put."""
        self._loaded.setdefault(id(iterator), Taken(iterator)).add(item)

    def end(self) -> None:
        self._undo.close()
        for key, taken in self.taken.items():
            taken.is_over = True
            if key in self._loaded and not taken.items:
                taken.items = self._loaded[key].items
        self.taken = {key: taken for key, taken in self.taken.items() if taken.items != []}
        self._loaded.clear()

    @property
    def work_run(self) -> int:
        return len(self.plan.work & self.lines_run)
