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
from compile_magic.integrations import ddp, fsdp
from compile_magic.integrations.losses import is_auxiliary
from compile_magic.step.definition import Call, Step

_MOST_FORWARDS = 3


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
    is_called: bool = False
    """For a module in place: whether it has no hooks, and ``forward`` is never called directly."""
    plain: Callable[..., Any] | None = None
    """In a variant: the target with what the variant's code put on it, less the compiling."""

    @property
    def eager(self) -> Callable[..., Any]:
        if self.plain is not None or self.call is not None:
            return self.plain or self.callee
        return past_compile(self.callee) if self.attribute == AROUND_HOOKS else self.callee.forward

    @property
    def is_sharded(self) -> bool:
        """Whether FSDP wraps it or a part of it, so that only those parts can be compiled."""
        return isinstance(self.callee, torch.nn.Module) and bool(fsdp.innermost([self.callee]))

    @property
    def attribute(self) -> str:
        """Where a module takes its stand-in. FSDP's weights exist only between its hooks."""
        return AROUND_HOOKS if self.is_called or fsdp.is_wrapped(self.callee) else "forward"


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
    """Choose what to compile. ``activities`` says what each call did in an eager run."""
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
