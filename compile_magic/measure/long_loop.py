"""Profile only the start of a long loop whose turns are alike, and let it stand for the whole."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch

from compile_magic.backends.eager import Eager
from compile_magic.backends.protocol import Runner, Wrap
from compile_magic.compiler.dynamo.frames import never_compile
from compile_magic.compiler.eager_trace import MANY_OPS
from compile_magic.compiler.observed import Trace
from compile_magic.measure.clock import clock_for
from compile_magic.state.nested import tensors_in
from compile_magic.step.definition import RunStep
from compile_magic.step.prepare import LongLoop, PreparedStep
from compile_magic.step.targets import Target

T = TypeVar("T")
_MOST_SHOWN = 4000
"""How many CPU ops get their true start time. A timeline only counts those past that."""
_LEAST_TURNS, _PROFILED_TURNS = 200, 20


def _before_each_turn(runner: Runner, before: Callable[..., None], wrap: Wrap | None) -> Wrap:
    """A wrap that calls ``before`` ahead of each call of the first target, which starts a turn."""

    def wrapped(target: Target, function: Callable[..., Any]) -> Callable[..., Any]:
        inner = wrap(target, function) if wrap else function

        def turn(*args: Any, **kwargs: Any) -> Any:
            if target is runner.prepared.targets[0]:
                before(*args, *kwargs.values())
            if target.call is not None:
                return inner(*args, **kwargs)
            with runner.unwrapped():
                return inner(*args, **kwargs)

        never_compile(turn)
        return functools.update_wrapper(turn, target.eager, updated=())

    return wrapped


def long_loop_in(prepared: PreparedStep) -> LongLoop | None:
    """The step's long loop, if any. None if its shapes change, or ranks would have to agree."""
    is_plain = prepared.kind != "generation" and prepared.ranks.size == 1
    if not is_plain or prepared.eager_run.whole.ops < MANY_OPS:
        return None
    turns, eager = [], Eager(prepared)

    def note(*given: Any) -> None:
        shapes = (tensor.is_nested or tensor.shape for tensor in tensors_in(given))
        turns.append((torch.is_grad_enabled(), *shapes))

    with eager.active(_before_each_turn(eager, note, None)) as run:
        eager_s = clock_for(prepared).sample(run)
    prepared.guard.reset()
    if len(turns) < _LEAST_TURNS or len(set(turns)) > 1:
        return None
    return LongLoop(len(turns), _PROFILED_TURNS, eager_s)


class _Enough(BaseException):
    """Ends the step. Not an Exception, so that the user's code cannot swallow it."""


class LoopStart:
    """A runner whose step ends after the first turns of its long loop, if it has one."""

    def __init__(self, runner: Any, *, whole: bool = False) -> None:
        self._runner, self._loop = runner, None if whole else runner.prepared.long_loop
        self.share = self._loop.profiled / self._loop.turns if self._loop else 1.0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    @contextlib.contextmanager
    def active(self, wrap: Wrap | None = None) -> Iterator[RunStep]:
        if (loop := self._loop) is None:
            with self._runner.active(wrap) as run:
                yield run
            return
        turns = 0

        def count(*_: Any) -> None:
            nonlocal turns
            if (turns := turns + 1) > loop.profiled:
                raise _Enough

        def start() -> None:
            nonlocal turns
            turns = 0
            with contextlib.suppress(_Enough):
                run()

        with self._runner.active(_before_each_turn(self._runner, count, wrap)) as run:
            yield start

    def repeated(self, items: Sequence[T]) -> list[T]:
        """The profiled turns' items, repeated to as many as the whole loop has."""
        return list(itertools.islice(itertools.cycle(items), round(len(items) / self.share)))

    def repeated_trace(self, trace: Trace) -> Trace:
        if self._loop is None or trace.step_s is None:
            return trace
        step_s = trace.step_s

        def later(items: Sequence[Any], most: int | None = None) -> list[Any]:
            every = self.repeated(items)
            for index, item in enumerate(every[:most]):
                every[index] = replace(item, start_s=item.start_s + index // len(items) * step_s)
            return every

        guards_s = trace.guards_s / self.share
        return Trace(
            later(trace.kernels), guards_s, later(trace.cpu_ops, _MOST_SHOWN), step_s / self.share
        )
