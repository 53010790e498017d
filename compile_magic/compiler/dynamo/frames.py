"""Keep Dynamo out of our own functions, and find what it has wrapped."""

from __future__ import annotations

import contextlib
import inspect
import sys
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from compile_magic.fast.installing import MODULE_CALL, installed_on, is_from_fast
from compile_magic.runtime import interrupts
from compile_magic.runtime.collector import collector_paused
from compile_magic.runtime.patching import ABSENT

AROUND_HOOKS = MODULE_CALL
"""The attribute that a module calls, if it is set, in place of its hooks and ``forward``."""


def past_compile(module: torch.nn.Module) -> Callable[..., Any]:
    """The call that runs a module's hooks and ``forward``, bypassing ``module.compile()``."""
    return module._call_impl


def skips_as_outermost(function: Callable[..., Any]) -> bool:
    """Whether Dynamo skips a function unless other code calls it, as it does torch's own."""
    inner = getattr(function, "func", function)
    return (getattr(inner, "__module__", None) or "").startswith("torch.")


def never_compile(function: Callable[..., Any]) -> None:
    """Keep Dynamo from tracing a callback that may fire in compiled code, as a signal's does."""
    with contextlib.suppress(AttributeError):  # unmarked, it is traced, which only costs time
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def break_graphs_at(function: Callable[..., Any], reason: str) -> None:
    """Mark a function as ``torch.compiler.disable`` would, but with no wrapper and no import."""
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=reason)


def is_backend_at_work(inner: types.FrameType) -> bool:
    """During a compile: whether a frame is the backend's own, and not code that it traces."""
    for frame, _ in traceback.walk_stack(inner):
        if frame.f_code.co_name in ("run_node", "call_user_compiler"):
            return frame.f_code.co_name == "call_user_compiler"
    return False


def is_compiled_entry(code: types.CodeType) -> bool:
    """Whether this is the frame through which a ``torch.compile``d function is entered."""
    return code.co_name == "compile_wrapper" and code.co_filename.endswith("eval_frame.py")


def _is_inline_frame(callee: Any) -> bool:
    """Dynamo calls a built-in module from a function of its own."""
    filename = callee.__code__.co_filename if isinstance(callee, types.FunctionType) else ""
    return filename.endswith("external_utils.py") and hasattr(callee, "__wrapped__")


def original(callee: Any) -> Any:
    """What is left of a module, method or function without ``torch.compile`` and ``fast``."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    while True:
        if is_from_fast(callee) and hasattr(callee, "original"):
            callee = callee.original
        elif frames is not None and isinstance(callee, frames.OptimizedModule):
            callee = callee._orig_mod
        elif isinstance(callee, types.FunctionType) and is_compiled_entry(callee.__code__):
            callee = vars(callee)["_torchdynamo_orig_callable"]
            while _is_inline_frame(callee):
                callee = callee.__wrapped__
            if getattr(callee, "__name__", "") in ("_wrapped_call_impl", "_call_impl"):
                callee = getattr(inspect.unwrap(callee), "__self__", callee)
        elif isinstance(callee, types.MethodType):
            owner, function = original(callee.__self__), original(callee.__func__)
            if owner is not callee.__self__:
                return getattr(owner, callee.__name__)
            return callee if function is callee.__func__ else types.MethodType(function, owner)
        else:
            break
    return callee


@dataclass(frozen=True, eq=False)
class CompiledPart:
    """An entry that makes a step run compiled code, and the value that makes it eager."""

    table: dict[str, Any]
    name: str
    compiled: Any
    plain: Any
    module: Any
    """The module that it runs, or the object whose method it is. None if that is not known."""


def _parts_from_fast(owner: Any) -> Iterator[CompiledPart]:
    if (installed := installed_on(owner)) is None:
        return
    own = vars(owner)
    yield CompiledPart(own, "__getstate__", installed, ABSENT, None)
    for name, faster in installed.methods.items():
        if own.get(name) is not faster:  # somebody has wrapped it, as a scheduler does
            yield CompiledPart(vars(faster), "call", faster.call, faster.original, owner)
        elif name != AROUND_HOOKS:
            plain = ABSENT if type(faster.replaces) is object else faster.replaces
            yield CompiledPart(own, name, faster, plain, owner)


def compiled_parts(objects: Iterable[Any]) -> Iterator[CompiledPart]:
    for module in objects:
        yield from _parts_from_fast(module)
        if not isinstance(module, torch.nn.Module) or original(module) is not module:
            continue
        own = vars(module)
        if (call := own.get("_compiled_call_impl")) is not None:
            yield CompiledPart(own, "_compiled_call_impl", call, None, module)
        forward = own.get("forward")
        if not is_from_fast(forward) and (plain := original(forward)) is not forward:
            yield CompiledPart(own, "forward", forward, plain, module)
        for name, child in (children := own.get("_modules", {})).items():
            if (inner := original(child)) is not child:
                yield CompiledPart(children, name, child, inner, inner)


def import_compiler() -> None:
    """Import the compiler, and make it ready for our callbacks and stand-ins."""
    with collector_paused():
        import torch._dynamo
        import torch._inductor.compile_fx

    # Dynamo lists the builtins on first use, when a stand-in must not be in the place of ``open``.
    torch._dynamo.trace_rules.is_builtin_callable(open)
    never_compile(interrupts.on_signal)
    never_compile(interrupts.on_stop)
