"""What the step, as it is typed, already runs compiled."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from compile_magic.compiler.dynamo.frames import CompiledPart, original
from compile_magic.compiler.eager_trace import EagerRun
from compile_magic.integrations import transformers
from compile_magic.step.definition import Step
from compile_magic.step.targets import Target


@dataclass(frozen=True)
class OwnCompiledCode:
    parts: list[CompiledPart]
    """What is taken off for eager, and has to be put back to run the step as typed."""
    wrappers: list[Any]
    """The compiled modules and functions that it can reach."""
    is_the_target: bool
    """Whether the target itself is compiled, and not only parts inside it or beside it."""


def _owner(callee: Any) -> Any:
    return getattr(callee, "__self__", callee)


def own_compiled_code(
    step: Step,
    objects: Sequence[Any],
    parts: Sequence[CompiledPart],
    eager_run: EagerRun,
    targets: Sequence[Target],
) -> OwnCompiledCode | None:
    used = (part for part in parts if part.module is not None)
    ran = [p for p in used if id(p.module) in eager_run.modules_run or p.name in ("step", "call")]
    calls_compiled = any(original(call.callee) is not call.callee for call in step.calls)
    compiles_itself = any(t.eager_prefill and transformers.own_compile(t.callee) for t in targets)
    if not (ran or calls_compiled or eager_run.enters_compiled_code or compiles_itself):
        return None
    wrapped = [v for v in objects if callable(v) and original(v) is not v]
    compiled = {id(_owner(original(v))) for v in wrapped} | {id(part.module) for part in ran}
    is_the_target = calls_compiled or all(id(_owner(t.callee)) in compiled for t in targets)
    return OwnCompiledCode(list(parts), wrapped, is_the_target and not compiles_itself)
