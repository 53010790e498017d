"""One loop that is being watched: the time of its lines, and a pass to repeat."""

from __future__ import annotations

import ast
import collections
import contextlib
import time
from collections.abc import Callable, Iterator
from enum import Enum, auto
from types import FrameType
from typing import Any

import torch

from compile_magic.cell.watch import ModuleCall
from compile_magic.integrations.trainers import Library
from compile_magic.loop.keeping import Caller, Kept, users_callers
from compile_magic.loop.passes import Passes
from compile_magic.loop.places import Loop, Place, Stack
from compile_magic.loop.plan import Plan
from compile_magic.runtime.lines import locals_of
from compile_magic.state.modes import Modes
from compile_magic.state.nested import tensors_in

LEAST_PASSES = 8
_ENOUGH = ((LEAST_PASSES, 2.0), (2, 30.0), (2000, 0.0))
"""Each is a number of passes and the seconds that they took, which are enough together."""
_PASSES_ON_EVERY_RANK = 20
_MOST_TRIES, _MOST_TRYING_S = 128, 3.0
_MOST_REQUESTS, _MOST_REQUEST_BYTES, _MOST_STREAM_S = 100, 2**28, 4.0


class Clock:
    """The time, less what we spend ourselves. ``recording_s`` gives the recorder's share."""

    def __init__(self, recording_s: Callable[[], float]) -> None:
        self._recording_s, self.own_s = recording_s, 0.0

    def __call__(self) -> float:
        return time.perf_counter() - self.own_s - self._recording_s()

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        start_s = time.perf_counter()
        try:
            yield
        finally:
            self.own_s += time.perf_counter() - start_s


class Turn(Enum):
    NEXT_PASS = auto()
    LEFT = auto()


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


class Watched:
    """``keeps`` is false for a loop that is only to be accounted for."""

    def __init__(
        self, loop: Loop, plan: Plan, clock: Clock, *, trains: bool, keeps: bool, trainer: Any
    ) -> None:
        self.loop, self.plan, self.trains, self.keeps = loop, plan, trains, keeps
        self.trainer, self._clock = trainer, clock
        self.passes = Passes(clock)
        self.outer_loops: list[Loop] = []
        self.kept: Kept | None = None
        self.loaders_s: dict[Any, float] = collections.defaultdict(float)
        self.shapes: set[tuple[Any, ...]] = set()
        """Those of the first call of a model in each pass."""
        self.models: dict[int, torch.nn.Module] = {}
        self.requests: list[dict[str, Any]] = []
        """In a loop over requests, the variables that each gave the step."""
        self.is_running = False
        self._callers: Callable[[], list[Caller]] = list
        self._trying: Kept | None = None
        self._tries, self._trying_s, self._request_bytes = 0, 0.0, 0
        self._line, self._has_started, self._has_called = 0, True, False
        self._is_fresh, self._is_distributed = False, is_distributed()
        self._wants_starts = keeps
        self._is_one_line = loop.node.body[0].lineno == loop.node.lineno

    def enter(self, outer: Stack) -> None:
        """The loop is running again, under these frames."""
        self.is_running, self._has_started, self._line = True, True, 0
        if self.keeps and not self.has_a_whole_pass:
            callers = users_callers(outer)
            self._callers = lambda: callers

    def replan(self, plan: Plan) -> None:
        if plan.work != self.plan.work:
            self._end_try()
            self.kept, self._tries, self.requests = None, 0, []
            self._wants_starts = self.keeps
        self.plan = plan

    @property
    def has_a_whole_pass(self) -> bool:
        """Or else the best that can be had, as where the step has branches."""
        if self.kept is None:
            return False
        is_spent = self._tries >= _MOST_TRIES or self._trying_s > _MOST_TRYING_S
        is_spent = self._tries >= _PASSES_ON_EVERY_RANK if self._is_distributed else is_spent
        return is_spent or self.trainer is not None or self.kept.work_run == len(self.plan.work)

    @property
    def is_stream(self) -> bool:
        return self.keeps and not (self.trains or self.loaders_s or self._is_distributed)

    @property
    def _takes_requests(self) -> bool:
        has_room = len(self.requests) < _MOST_REQUESTS and self._request_bytes < _MOST_REQUEST_BYTES
        is_short = self.passes.settled_s < _MOST_STREAM_S or len(self.requests) < LEAST_PASSES
        return self.is_stream and has_room and is_short

    @property
    def is_known(self) -> bool:
        """Whether it has gone round often enough to tell."""
        passes, time_s = self.passes.settled, self.passes.settled_s
        if self._is_distributed:  # every rank must pause in the same pass
            is_enough = passes >= _PASSES_ON_EVERY_RANK
        else:
            is_enough = any(passes >= least and time_s >= least_s for least, least_s in _ENOUGH)
        if not is_enough or (self.keeps and not self.has_a_whole_pass):
            return False
        return not (self._takes_requests and time_s < _MOST_STREAM_S)

    def at(self, frame: FrameType, line: int) -> Turn | None:
        """Note the line that the loop's frame has reached."""
        if not self.is_running:
            return None
        if line not in self.loop.lines:
            self.leave()
            return Turn.LEFT
        last, line = self._line, self.loop.scope.starts[line]
        if line == last and not self._is_one_line:
            return None
        self._line, self._is_fresh, is_next = line, True, line == self.loop.node.lineno
        (self.passes.next_pass if is_next else self.passes.at)(line)
        if self._trying is not None and last in self.plan.fetches:
            self._trying.note_fetched(self.plan.fetches[last], locals_of(frame))
        if is_next:
            self._has_started = self._has_called = False
            self._end_try(is_whole=True)
        if self._wants_starts and not self._has_started and line == self.plan.statements[0].lineno:
            self._has_started = True
            with self._clock.stopped():
                self._start_step(frame, line)
        if self._trying is not None:
            self._trying.lines_run.add(line)
        return Turn.NEXT_PASS if is_next else None

    def leave(self) -> None:
        if self.is_running:
            self.is_running = False
            self.passes.end_run()
            self._end_try(is_whole=self._line > max(self.plan.work))

    def _start_step(self, frame: FrameType, line: int) -> None:
        if self._takes_requests:
            own = locals_of(frame)
            self.requests.append({name: own[name] for name in self.plan.reads if name in own})
            last = self.requests[-2] if len(self.requests) > 1 else {}
            new = [
                value for name, value in self.requests[-1].items() if value is not last.get(name)
            ]
            self._request_bytes += sum(t.numel() * t.element_size() for t in tensors_in(new))
        if self.has_a_whole_pass or self._trying is not None:
            self._wants_starts = self._takes_requests or not self.has_a_whole_pass
            return
        start_s, scope = time.perf_counter(), self.loop.scope
        here = [Caller.of(frame, Place(scope, line, scope.loops_around(line)))]
        self._trying = Kept(self.plan, [*([] if self.trainer else here), *self._callers()])
        if self.trainer is not None:
            self._trying.note_trainers_step(self.trainer)
        else:
            self._trying.note_state()
            self._trying.note_iterators()
        self._tries += 1
        self._trying_s += time.perf_counter() - start_s
        self.passes.disturb()

    def _end_try(self, *, is_whole: bool = False) -> None:
        if (tried := self._trying) is None:
            return
        if is_whole and self.is_running and tried.training is not None:
            seen = tried.training.step  # Lightning's optimizer may have no state until the next
            if seen is None or (seen.library is Library.LIGHTNING and self._tries < 2):
                self._tries += 1
                self.passes.disturb()
                return
        self._trying = None
        with self._clock.stopped():
            tried.end()
        is_usable = tried.training.step is not None if tried.training else is_whole
        if is_usable and (self.kept is None or tried.work_run > self.kept.work_run):
            self.kept = tried

    def expects_work(self) -> bool:
        """Whether a call is the usual one of a line that has just begun, and so tells nothing new.

        Only the first counts so: were lines no longer told, the next call would show that.
        """
        is_first, self._is_fresh = self._is_fresh, False
        return (
            is_first and self.is_running and self._line in self.plan.work and len(self.passes) > 2
        )

    def called(self, module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if self._line not in self.plan.work:
            return
        self.models[id(module)] = module
        if not self._has_called:
            self._has_called = True
            given = (*args, *kwargs.values())
            found = given if all(type(v) is torch.Tensor for v in given) else tensors_in(given)
            self.shapes.add(tuple(tensor.shape for tensor in found if not tensor.is_nested))
        if self._trying is not None and self._trying.call is None:
            position = self.loop.scope.filename, self._line
            self._trying.call = ModuleCall(module, args, dict(kwargs), Modes.current(), position)

    def loaded(self, loader: Any, iterator: Any, items: list[Any], time_s: float) -> None:
        self.passes.loaded(time_s)
        if self.is_running:
            self.loaders_s[loader] += time_s
        if self._trying is not None and items:
            self._trying.note_loaded(iterator, items[0])

    @property
    def evaluates_later(self) -> bool:
        """Whether the code around a training loop puts a model into evaluation."""
        callers = self.kept.callers if self.kept else []
        modules = {caller.place.scope.module for caller in callers} or {self.loop.scope.module}
        calls = (n for module in modules for n in ast.walk(module) if isinstance(n, ast.Call))
        return self.trains and any(getattr(n.func, "attr", "") == "eval" for n in calls)
