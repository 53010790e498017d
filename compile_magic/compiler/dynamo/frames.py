"""Keep Dynamo out of our own functions, and find what it has wrapped."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from compile_magic.runtime import interrupts
from compile_magic.runtime.patching import replaced


def never_compile(function: Callable[..., Any]) -> None:
    """Mark a callback that may fire inside compiled code, such as a signal handler."""
    with contextlib.suppress(AttributeError):  # unmarked, it is traced, which only costs time
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def is_compiled_entry(code: types.CodeType) -> bool:
    """Whether this is the frame through which a ``torch.compile``d function is entered."""
    return code.co_name == "compile_wrapper" and code.co_filename.endswith("eval_frame.py")


def original(callee: Any) -> Any:
    """What is left of a module, method or function with every ``torch.compile`` taken off."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    while frames is not None:
        if isinstance(callee, frames.OptimizedModule):
            callee = callee._orig_mod
        elif isinstance(callee, types.FunctionType) and is_compiled_entry(callee.__code__):
            callee = vars(callee)["_torchdynamo_orig_callable"]
            if getattr(callee, "__name__", "") in ("_wrapped_call_impl", "_call_impl"):
                callee = callee.__self__
        elif isinstance(callee, types.MethodType):
            owner, function = original(callee.__self__), original(callee.__func__)
            if owner is not callee.__self__:
                return getattr(owner, callee.__name__)
            return callee if function is callee.__func__ else types.MethodType(function, owner)
        else:
            break
    return callee


@contextlib.contextmanager
def uncompiled(objects: Iterable[Any]) -> Iterator[None]:
    """For the block, take off what the user compiled inside these modules."""
    with contextlib.ExitStack() as stack:
        for module in objects:
            if not isinstance(module, torch.nn.Module) or original(module) is not module:
                continue
            own = vars(module)
            if own.get("_compiled_call_impl") is not None:
                stack.enter_context(replaced(module, "_compiled_call_impl", None))
            if "forward" in own and (forward := original(own["forward"])) is not own["forward"]:
                stack.enter_context(replaced(module, "forward", forward))
            children = own.get("_modules", {})
            for name, child in list(children.items()):
                if (inner := original(child)) is not child:
                    stack.callback(children.__setitem__, name, child)
                    children[name] = inner
        yield


def import_compiler() -> None:
    """Import the compiler now: an interrupt halfway through would leave it broken for good."""
    import torch._dynamo
    import torch._inductor.compile_fx  # noqa: F401

    never_compile(interrupts.on_signal)
