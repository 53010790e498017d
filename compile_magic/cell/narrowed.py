"""The step that is left where the whole cannot be repeated: one call that its model really got."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from compile_magic.barrier.native import suspects_among
from compile_magic.cell.recorder import CallSite
from compile_magic.cell.watch import ModuleCall
from compile_magic.state.reach import reachable
from compile_magic.step.definition import Line, Step, call_step
from compile_magic.step.names import module_names


def narrowed(sites: Sequence[CallSite], names: Mapping[str, Any]) -> Step | None:
    """A step of the first model call that one of the step's functions made, if there was one."""
    call = next((site.first_call for site in sites if site.first_call), None)
    if call is None:
        return None
    if any(site.wrote_natively for site in sites) and suspects_among(reachable([call.module])):
        return None  # the write may be the model's own
    return call_alone(call, names)


def call_alone(call: ModuleCall, names: Mapping[str, Any]) -> Step:
    name = module_names(names).get(id(call.module), "model")
    step = call_step(name, call.module, call.args, call.kwargs, code=f"{name}(...)")
    has_trained = any(weight.grad is not None for weight in call.module.parameters())
    return replace(
        step,
        lines=[Line(*call.position)] if call.position else [],
        modes=call.modes,
        names=dict(names),
        needs_backward=call.modes.grad and (has_trained or call.module.training),
    )
