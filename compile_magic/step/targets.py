"""Decide what to compile, from what a step's calls turned out to do."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from compile_magic.compiler.dynamo.frames import AROUND_HOOKS, original, past_compile
from compile_magic.compiler.eager_trace import Activity
from compile_magic.integrations import accelerate, ddp, fsdp
from compile_magic.integrations.losses import is_auxiliary
from compile_magic.integrations.transformers import decoding_with
from compile_magic.step.definition import Call, Step

_MOST_FORWARDS = 3
Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]


@dataclass(frozen=True)
class Target:
    """Something to compile: one of the step's calls, or a module's ``forward`` in place."""

    name: str
    callee: Any
    call: int | None = None
    """Its index in ``Step.calls``; None for a module that is compiled in place."""
    definition: str | None = None
    usage: str | None = None
    eager_prefill: bool = False
    """Whether the call that makes a static cache stays eager, as transformers requires."""
    inner: Wrapper | None = None
    """What a rewrite puts around it inside the compiled code."""
    outer: Wrapper | None = None
    """And around the compiled code."""

    def reached_through(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """What stands in for the target, given its compiled ``function``."""
        if self.eager_prefill:
            eager = self.callee.forward if self.inner is None else self.inner(self._plain)
            compiled = decoding_with(compiled, eager)
        return compiled if self.outer is None else self.outer(compiled)

    @property
    def _plain(self) -> Callable[..., Any]:
        if self.call is None:
            return (
                past_compile(self.callee) if fsdp.is_wrapped(self.callee) else self.callee.forward
            )
        return self.callee  # type: ignore[no-any-return]

    @property
    def eager(self) -> Callable[..., Any]:
        function = self._plain if self.inner is None else self.inner(self._plain)
        return function if self.outer is None else self.outer(function)

    @property
    def is_sharded(self) -> bool:
        """Whether FSDP wraps it or a part of it, so that only those parts can be compiled."""
        return isinstance(self.callee, torch.nn.Module) and bool(fsdp.innermost([self.callee]))

    @property
    def attribute(self) -> str:
        """Where a module takes its stand-in. FSDP's weights exist only between its hooks."""
        return AROUND_HOOKS if fsdp.is_wrapped(self.callee) else "forward"

    @property
    def function(self) -> Callable[..., Any]:
        """What is handed to ``torch.compile``."""
        function = self._plain if self.inner is None else self.inner(self._plain)
        if not self.needs_frame:
            return function
        return functools.wraps(function, updated=())(_own_frame(function))

    @property
    def needs_frame(self) -> bool:
        """A built-in ``forward`` is skipped by Dynamo unless other code calls it."""
        if self.inner is not None:
            return False
        if self.call is None:
            return needs_own_frame(self.callee.forward)
        return isinstance(self.callee, types.MethodType) and needs_own_frame(self.callee)


FRAME_SOURCE = "lambda forward: lambda *args, **kwargs: forward(*args, **kwargs)"
"""Dynamo skips a built-in ``forward`` unless other code calls it."""
_FRAME = compile(FRAME_SOURCE, "<forward>", "eval")


def needs_own_frame(function: Callable[..., Any]) -> bool:
    """Whether Dynamo skips this function when it is the outermost, as it does torch's own."""
    inner = function.func if isinstance(function, functools.partial) else function
    return (getattr(inner, "__module__", None) or "").startswith("torch.") or accelerate.owns(inner)


def _own_frame(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same as the lambda in the snippet. Its code is fresh, so Dynamo has not met it."""
    frame: types.FunctionType = eval(_FRAME, {})(function)
    frame.__code__ = frame.__code__.replace()
    return frame


def _in_place(module: torch.nn.Module, names: Mapping[int, str]) -> Target:
    module = original(ddp.unwrapped(original(module)))
    return Target(names.get(id(module), type(module).__name__), module)


def _direct(index: int, call: Call) -> Target:
    return Target(call.name, original(call.callee), index, call.definition, call.usage)


def _targets_of(
    index: int, call: Call, activity: Activity, names: Mapping[int, str]
) -> list[Target]:
    callee = original(call.callee)
    if ddp.is_wrapper(callee):
        return [_in_place(callee, names)]
    if call.is_target and not activity.has_backward:
        return [_direct(index, call)]
    if isinstance(callee, torch.nn.Module) or getattr(callee, "__name__", "") == "forward":
        return [_direct(index, call)]
    modules = [module for module in activity.outermost if not is_auxiliary(module)]
    is_function = isinstance(callee, types.FunctionType | functools.partial)
    drives = activity.has_backward or activity.generator is not None
    if modules and (drives or (not is_function and len(modules) <= _MOST_FORWARDS)):
        return [_in_place(module, names) for module in modules]
    return [_direct(index, call)] if activity.ops else []


def choose(step: Step, activities: Sequence[Activity], names: Mapping[int, str]) -> list[Target]:
    """``activities`` says what each of the step's calls did in an eager run."""
    if step.only is not None:
        wanted = original(step.only.callee)
        for index, call in enumerate(step.calls):
            if original(call.callee) is wanted:
                return _targets_of(index, call, activities[index], names)
        return [Target(step.only.name, wanted)]
    if not any(activity.ops for activity in activities):
        return []
    found = [
        target
        for index, call in enumerate(step.calls)
        for target in _targets_of(index, call, activities[index], names)
    ]
    return list({id(target.callee): target for target in found}.values())


def whole_calls(step: Step) -> list[Target]:
    return [_direct(index, call) for index, call in enumerate(step.calls)]
