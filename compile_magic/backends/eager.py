"""The baseline: the step with nothing compiled."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from compile_magic.backends.protocol import Wrap
from compile_magic.compiler.dynamo.frames import original
from compile_magic.step.definition import RunStep
from compile_magic.step.prepare import PreparedStep
from compile_magic.step.targets import Target


class Eager:
    """The step with nothing compiled, not even what the user compiled."""

    def __init__(self, prepared: PreparedStep) -> None:
        self.prepared = prepared
        self.targets = prepared.targets
        self.functions: list[Callable[..., Any] | None] = [None] * len(self.targets)
        """A stand-in for each target; None leaves it as it is."""

    @property
    def compiles(self) -> int:
        return 0

    def _context(self) -> contextlib.AbstractContextManager[Any]:
        stance: contextlib.AbstractContextManager[Any] = torch.compiler.set_stance("force_eager")
        return stance

    @contextlib.contextmanager
    def active(self, wrap: Wrap | None = None) -> Iterator[RunStep]:
        """Switch to it, and give the function that runs one step."""
        step = self.prepared.step
        callees = [original(call.callee) for call in step.calls]
        with contextlib.ExitStack() as stack:
            stack.enter_context(step.modes.applied())
            stack.enter_context(self._context())
            for target, function in zip(self.targets, self.functions, strict=True):
                if wrap is not None:
                    function = wrap(target.name, _or_own(function, target))
                if function is None:
                    continue
                if target.call is not None:
                    callees[target.call] = function
                else:
                    stack.enter_context(self.prepared.guard.overriding(target.callee, function))
            run = step.bind(callees)
            yield _with_fresh_casts(run) if step.modes.autocast else run


def _or_own(function: Callable[..., Any] | None, target: Target) -> Callable[..., Any]:
    if function is not None:
        return function
    own: Callable[..., Any] = target.callee if target.call is not None else target.callee.forward
    return own


def _with_fresh_casts(run: RunStep) -> RunStep:
    """Leaving the cell's autocast block drops the weights that it cast; so must each repeat."""

    def step() -> Any:
        try:
            return run()
        finally:
            torch.clear_autocast_cache()

    return step
