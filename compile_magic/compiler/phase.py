"""Tell which part of a compile is at work, from the files on its stack."""

from __future__ import annotations

import os
import traceback
from collections.abc import Iterable
from types import FrameType

from compile_magic.runtime.progress import Phase

_BY_FILE = (
    ("_inductor/cpp_builder", Phase.BUILDING),
    ("_inductor/async_compile", Phase.BUILDING),
    ("triton/compiler/", Phase.BUILDING),
    ("_inductor/select_algorithm", Phase.AUTOTUNING),
    ("_inductor/runtime/benchmarking", Phase.AUTOTUNING),
    ("_inductor/cudagraph_trees", Phase.RECORDING),
    ("_inductor/compile_fx", Phase.INDUCTOR),
    ("_functorch/aot_autograd", Phase.AOT_AUTOGRAD),
    ("_dynamo/convert_frame", Phase.TRACING),
)


def phase_in(frames: Iterable[FrameType]) -> Phase:
    """The phase of a compile that a stack is in. ``frames`` run from the innermost outwards."""
    for code in (frame.f_code for frame in frames):
        if code.co_name == "call_user_compiler":
            return Phase.BACKEND
        filename = code.co_filename.replace(os.sep, "/")
        is_entry = code.co_name in ("forward", "call")  # compiled code runs through these files too
        if not is_entry and (found := next((p for part, p in _BY_FILE if part in filename), None)):
            return found
    return Phase.RUNNING


def phase_at(frame: FrameType | None) -> Phase:
    return phase_in(own for own, _ in (traceback.walk_stack(frame) if frame else ()))


def phase_of(error: BaseException) -> Phase:
    """The phase of a compile in which an error was raised."""
    return phase_in(reversed([frame for frame, _ in traceback.walk_tb(error.__traceback__)]))
