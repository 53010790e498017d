"""Tell Dynamo's errors apart."""

from __future__ import annotations

import re
import traceback

from compile_magic.compiler.captured import Recompiled

_UNNAMED_GUARD = "A guard fails, which this version of torch does not name."


def _had_compiled(error: BaseException) -> bool:
    """Whether the frame had a cache entry: torch 2.8 words first compiles like recompiles."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return next(iter(frame.f_locals.get("args", ())), None) is not None


def refused_recompile(error: BaseException) -> Recompiled | None:
    """The guard that failed, if this is the error that the stance ``fail_on_recompile`` raises."""
    message = str(error)
    if "fail_on_recompile" not in message:
        return None
    if "guard failure" not in message:
        return Recompiled(_UNNAMED_GUARD) if _had_compiled(error) else None
    found = re.search(r"filename: '(.*?)', function name: '(.*?)', line number: (\d+)", message)
    guards = message.partition("guard failure(s):")[2]
    return Recompiled(guards, found[2], (found[1], int(found[3]))) if found else Recompiled(guards)


def is_graph_break(error: BaseException) -> bool:
    """Whether an error is a graph break that ``fullgraph`` refused."""
    return type(error).__name__ in ("Unsupported", "UserError", "UncapturedHigherOrderOpError")


def full_text(error: BaseException) -> str:
    text = "".join(traceback.format_exception(error))
    return text if len(text) < 20_000 else f"{text[:8000]}\n[...]\n{text[-12_000:]}"
