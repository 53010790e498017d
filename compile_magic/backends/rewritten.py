"""Apply a configuration's rewrites to a step, for a while: the user's objects stay as they are."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from compile_magic.backends.rewrites import (
    MASK_HOOK,
    PADDED_MASK,
    Optimizer,
    Precision,
    Rewrites,
    Wrapper,
)
from compile_magic.compiler.inductor.options import memory_budget
from compile_magic.integrations import torchao, transformers
from compile_magic.step import loss
from compile_magic.step import targets as targeting
from compile_magic.step.definition import WithLoss
from compile_magic.step.prepare import PreparedStep
from compile_magic.step.targets import Target


def with_loss(prepared: PreparedStep) -> WithLoss | None:
    """None if the loss is compiled already, or is out of reach."""
    step, own = prepared.step, prepared.step.with_loss
    if prepared.added_backward or step.trainer or step.only:
        return None
    if own is not None:
        is_compiled = own.is_one_call and any(t.call in own.inside for t in prepared.targets)
        return None if is_compiled else own
    models = [target.name for target in prepared.targets if target.call is None]
    found = (loss.in_a_function(step, index, models) for index in range(len(step.calls)))
    return next(filter(None, found), None) if models else None


def _made(wrapper: Wrapper | None) -> targeting.Wrapper | None:
    """Its code is fresh, so Dynamo has not met it."""
    if wrapper is None:
        return None
    scope: dict[str, Any] = {"functools": functools, "torch": torch, "__name__": "__main__"}
    exec(compile(wrapper.source, "<forward>", "exec"), scope)
    made: targeting.Wrapper = scope[wrapper.name]
    return made


def _wrapped(target: Target, rewrites: Rewrites, device: str) -> Target:
    if rewrites.static_cache and target.call is None:
        target = replace(target, eager_prefill=hasattr(target.callee, "generation_config"))
    if (inner := _made(rewrites.inner(device))) is None:
        return target
    call = None if isinstance(target.callee, torch.nn.Module) else target.call  # it stays a module
    return replace(target, call=call, inner=inner, outer=_made(rewrites.outer()))


def rewritten(prepared: PreparedStep, rewrites: Rewrites) -> PreparedStep:
    """The step whose eager run a variant with these rewrites is checked against."""
    if not rewrites:
        return prepared
    step, targets, eager_run = prepared.step, prepared.targets, prepared.eager_run
    if rewrites.loss and (fused := with_loss(prepared)):
        call, index = fused.call, len(step.calls)
        step = replace(step, calls=[*step.calls, call], bind=fused.bind, with_loss=fused)
        targets = [
            Target(call.name, call.callee, index, call.definition, call.usage),
            *(t for t in targets if t.call is not None and t.call not in fused.inside),
        ]
    if rewrites.precision is Precision.TF32:
        step = replace(step, modes=step.modes.changed(matmul_precision="high"))
    if rewrites.dtype is not None:
        eager_run = copy.copy(eager_run)
        eager_run.float_dtypes = {*eager_run.float_dtypes, getattr(torch, rewrites.dtype)}
    targets = [_wrapped(target, rewrites, prepared.device.type) for target in targets]
    return replace(prepared, step=step, targets=targets, eager_run=eager_run)


class Holdings:
    """The weights, settings and optimizers that stand in for the user's while a variant runs."""

    def __init__(
        self, typed: PreparedStep, rewrites: Rewrites, compiled: Callable[[Any], Any]
    ) -> None:
        self._prepared, self._rewrites = typed, rewrites
        self._entries: list[tuple[dict[str, Any], str, Any]] = []
        self.replaced_bytes = 0
        """Of the weights that the pasted code frees, and we cannot."""
        if rewrites.quantization is not None:
            layers = torchao.linear_layers(typed.models)
            for layer, weight in torchao.quantized_weights(layers, rewrites.quantization.config):
                self._entries.append((vars(layer)["_parameters"], "weight", weight))
                self.replaced_bytes += layer.weight.nbytes
        model: Any = typed.eager_run.whole.generator
        if rewrites.static_cache:
            self._entries.append((vars(model.generation_config), "cache_implementation", "static"))
        if rewrites.mask:
            self._entries.append((vars(model), MASK_HOOK, _made(PADDED_MASK)))
        if rewrites.deferred_stop:
            self._entries += transformers.as_if_self_compiled(model, typed.compile_switches)
        for optimizer in typed.optimizers if rewrites.optimizer is Optimizer.COMPILED else ():
            self._entries.append((vars(optimizer), "step", compiled(optimizer.step)))

    def _fused(self) -> Iterator[tuple[dict[str, Any], str, Any]]:
        for optimizer in self._prepared.optimizers:
            for group in optimizer.param_groups:
                yield from ((group, "fused", True), (group, "foreach", None))
            for weight, state in optimizer.state.items():
                count = state.get("step")
                if isinstance(count, torch.Tensor) and count.device != weight.device:
                    yield state, "step", count.to(weight.device, torch.float32)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        fused = self._fused() if self._rewrites.optimizer is Optimizer.FUSED else ()
        with contextlib.ExitStack() as stack:
            for entry in (*self._entries, *fused):
                stack.enter_context(self._prepared.guard.holding(*entry))
            if self._rewrites.memory_budget is not None:
                stack.enter_context(memory_budget(self._rewrites.memory_budget))
            yield
