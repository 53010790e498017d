"""Turn ``torch.compile`` off, or find the setting that has turned it off."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch

from compile_magic.compiler.captured import Disabled, Switch
from compile_magic.compiler.dynamo.frames import never_compile
from compile_magic.compiler.features import Unavailable, optional
from compile_magic.runtime.patching import replaced

_STANCE = "_stance"


def disabling_switch(unavailable: list[Unavailable]) -> Disabled | None:
    """The setting that turns compiling off, if any. One missed here shows as no graphs."""
    for variable in ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"):
        if os.environ.get(variable) == "1":
            return Disabled(Switch.VARIABLE, variable)
    with optional("The settings that turn torch.compile off", unavailable):
        from torch._dynamo import config, eval_frame

        if config.disable:
            return Disabled(Switch.CONFIG)
        stance = getattr(eval_frame, _STANCE)
        if stance.stance != "default":
            return Disabled(Switch.STANCE, stance.stance)
        if stance.backend is not None:
            return Disabled(Switch.FORCED_BACKEND)
    return None


def _serves_an_eager_op() -> bool:
    """Whether the compiled function that is being entered is one that ``torch.cond`` made."""
    caller = sys._getframe(3).f_globals.get("__name__", "")
    return bool(caller.startswith("torch._higher_order_ops")) and "flex" not in caller


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Compile nothing. Eager ``torch.cond`` still traces its branches, or it has no gradient."""
    from torch._dynamo import eval_frame

    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        if chosen := getattr(eval_frame, "_callback_from_stance", None):

            def but_for_eager_ops(callback: Any) -> Any:
                is_off = getattr(eval_frame, _STANCE).stance == "force_eager"
                return (
                    callback if callback and is_off and _serves_an_eager_op() else chosen(callback)
                )

            never_compile(but_for_eager_ops)
            stack.enter_context(replaced(eval_frame, "_callback_from_stance", but_for_eager_ops))
        yield


def tracing_as_for_fullgraph() -> contextlib.AbstractContextManager[Any]:
    """Trace as ``fullgraph`` does: ``.item()`` and data-dependent shapes break no graph."""
    patch: contextlib.AbstractContextManager[Any] = torch._dynamo.config.patch(
        capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True
    )
    return patch


def switches_named_in(message: str) -> dict[str, bool]:
    """The settings that an error of torch's says to change, but for those that hide errors."""
    pattern = r"(torch\._(?:dynamo|functorch|inductor)\.config)\.(\w+)\s*=\s*(True|False)"
    return {
        f"{owner}.{name}": value == "True"
        for owner, name, value in re.findall(pattern, message)
        if name not in ("suppress_errors", "verbose") and hasattr(import_module(owner), name)
    }
