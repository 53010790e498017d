"""The baseline: the step with nothing compiled."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from compile_magic.backends.protocol import Wrap
from compile_magic.compiler.dynamo.frames import original
from compile_magic.compiler.dynamo.switches import eagerly
from compile_magic.runtime.patching import ABSENT, replaced
from compile_magic.step.definition import RunStep
from compile_magic.step.prepare import PreparedStep


class Eager:
    """The step with nothing compiled, not even what the user compiled."""

    def __init__(self, prepared: PreparedStep) -> None:
        self.prepared = prepared
        self.targets = prepared.targets
        self.functions: list[Callable[..., Any] | None] = [None] * len(self.targets)
        """A stand-in for each target; None leaves it as it is."""
        self._timed_forwards: dict[int, Any] = {}

    @property
    def compiles(self) -> int:
        return 0

    def _callees(self) -> list[Callable[..., Any]]:
        return [original(call.callee) for call in self.prepared.step.calls]

    def _context(self) -> contextlib.AbstractContextManager[Any]:
        return eagerly()

    def _bound(self, callees: list[Callable[..., Any]]) -> RunStep:
        """The step, where nothing is wrapped."""
        return self.prepared.step.bind(callees)

    def _stand_in(self, index: int) -> Callable[..., Any]:
        """What runs in a target's place."""
        function = self.functions[index]
        return self.targets[index].eager if function is None else function

    @contextlib.contextmanager
    def active(self, wrap: Wrap | None = None) -> Iterator[RunStep]:
        """Switch to it, and give the function that runs one step."""
        step, guard, callees = self.prepared.step, self.prepared.guard, self._callees()
        with contextlib.ExitStack() as stack:
            stack.enter_context(step.modes.applied())
            stack.enter_context(self._context())
            for index, target in enumerate(self.targets):
                function = self.functions[index]
                if target.call is None:
                    timed = (
                        vars(target.callee).get(target.attribute, ABSENT)
                        if function is None
                        else function
                    )
                    self._timed_forwards[index] = timed
                if wrap is not None:
                    function = wrap(target, self._stand_in(index))
                if function is None:
                    continue
                if target.call is not None:
                    callees[target.call] = function
                else:
                    stack.enter_context(
                        guard.holding(vars(target.callee), target.attribute, function)
                    )
            stack.callback(self._timed_forwards.clear)
            run = step.bind(callees) if wrap else self._bound(callees)
            yield _with_fresh_casts(run) if step.modes.autocast else run

    def unreplayed(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def unwrapped(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for index, forward in self._timed_forwards.items():
                target = self.targets[index]
                stack.enter_context(replaced(target.callee, target.attribute, forward))
            yield


def _with_fresh_casts(run: RunStep) -> RunStep:
    """Leaving the cell's autocast block drops the weights that it cast; so must each repeat."""

    def step() -> Any:
        try:
            return run()
        finally:
            torch.clear_autocast_cache()

    return step
