"""The step as it reads with a configuration's rewrites."""

from __future__ import annotations

import copy
from dataclasses import replace

import torch

from compile_magic.backends.rewrites import Rewrites
from compile_magic.integrations.transformers import can_generate
from compile_magic.step.definition import GraphObstacle, InAGraph, WithLoss
from compile_magic.step.in_function import StepFunction
from compile_magic.step.prepare import PreparedStep
from compile_magic.step.targets import Target


def _functions_of(prepared: PreparedStep) -> list[StepFunction]:
    """First the one that makes all of the step's backward passes, if other code calls it."""
    step, callers = prepared.step, list(prepared.eager_run.backward_callers)
    if not (models := [target.name for target in prepared.targets if target.call is None]):
        return []
    is_one = len(callers) == 1 and not step.trainer
    inner = is_one and StepFunction.inside(step, callers[0], prepared.guard.objects, models)
    return [*([inner] if inner else []), *StepFunction.all_of(step, models)]


def with_loss(prepared: PreparedStep) -> WithLoss | None:
    """None if the loss is compiled already, or is out of reach."""
    step, own = prepared.step, prepared.step.with_loss
    if prepared.added_backward or step.trainer or step.only:
        return None
    if any(call.definition for call in step.calls):  # a bare expression is all compiled
        return None
    if own is not None:
        is_compiled = own.is_one_call and any(t.call in own.inside for t in prepared.targets)
        return None if is_compiled else own
    return next(filter(None, (own.with_loss() for own in _functions_of(prepared))), None)


def in_a_graph(prepared: PreparedStep) -> InAGraph | None:
    """The lines of a function of the user's, if others of them need the host; else the step's."""
    inner = (own.in_a_graph() for own in _functions_of(prepared))
    return next(filter(None, inner), prepared.step.in_a_graph)


def graph_obstacle(prepared: PreparedStep) -> GraphObstacle | None:
    """Why the step cannot be one graph, if a line can be named."""
    inner = (own.graph_obstacle for own in _functions_of(prepared))
    return next(filter(None, inner), prepared.step.graph_obstacle)


def rewritten(prepared: PreparedStep, rewrites: Rewrites) -> PreparedStep:
    """The step whose eager run a variant with these rewrites is checked against."""
    if not rewrites:
        return prepared
    step, targets, eager_run = prepared.step, prepared.targets, prepared.eager_run
    if rewrites.takes_loss and (fused := with_loss(prepared)):
        call, index = fused.call, len(step.calls)
        step = replace(step, calls=[*step.calls, call], bind=fused.bind, with_loss=fused)
        step = replace(step, in_a_graph=fused.in_a_graph)
        targets = [
            Target(call.name, call.callee, index, call.definition, call.usage),
            *(t for t in targets if t.call is not None and t.call not in fused.inside),
        ]
    elif rewrites.graph:
        step = replace(step, in_a_graph=in_a_graph(prepared))
    if rewrites.graph and step.in_a_graph is None:
        raise ValueError("The lines of the loss are not among those that can be one graph.")
    if rewrites.dtype is not None:
        eager_run = copy.copy(eager_run)
        eager_run.float_dtypes = {*eager_run.float_dtypes, getattr(torch, rewrites.dtype)}
    if rewrites.has_decode_loop and (model := eager_run.whole.generator) is not None:
        # An encoder of text would compile again for a longer prompt.
        parts = list(model.modules())[1:] if model.main_input_name == "input_ids" else []
        targets = [target for target in targets if target.callee not in parts]
    if rewrites.decoding is not None:
        targets = [
            replace(t, eager_prefill=t.call is None and can_generate(t.callee)) for t in targets
        ]
    return replace(prepared, step=step, targets=targets, eager_run=eager_run)
