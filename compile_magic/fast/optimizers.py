"""An optimizer's step in a few kernels. Its settings and its state keep their usual form."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from compile_magic.fast.installing import MISSING, Function, Stage, holding, method_of

_FUSING_DEVICES = ("cpu", "cuda", "mps", "xpu")


def _is_fusible(weight: torch.Tensor, gradient: Any) -> bool:
    is_plain = gradient.layout == torch.strided and gradient.stride() == weight.stride()
    is_packed = weight.is_contiguous() or (
        weight.is_cuda and weight.is_contiguous(memory_format=torch.channels_last)
    )
    is_served = weight.is_floating_point() and weight.device.type in _FUSING_DEVICES
    return is_plain and is_packed and is_served


def _fusible_groups(optimizer: Any) -> Iterator[tuple[dict[str, Any], list[torch.Tensor]]]:
    """Each with the weights that have a gradient. The plain step is left to make their state."""
    for group in optimizer.param_groups:
        weights = [weight for weight in group["params"] if weight.grad is not None]
        has_state = group.get("momentum") == 0 or all(map(optimizer.state.get, weights))
        is_usual = not (group.get("fused", True) or group.get("differentiable"))
        if is_usual and has_state and all(_is_fusible(weight, weight.grad) for weight in weights):
            yield group, weights


def _fusing(optimizer: Any, step: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        if any(value is not None for value in (*args, *kwargs.values())):
            return step(*args, **kwargs)  # a closure has yet to make the gradients
        entries: list[tuple[Any, str, Any]] = []
        updated: list[torch.Tensor] = []
        counted: dict[torch.device, list[dict[str, Any]]] = {}
        for group, weights in _fusible_groups(optimizer):
            entries += [(group, "fused", True), (group, "foreach", None)]
            updated += weights
        for weight in updated:
            state = optimizer.state.get(weight, ())
            if not weight.is_cpu and "step" in state and state["step"].is_cpu:
                counted.setdefault(weight.device, []).append(state)
        # A fused kernel counts its steps on the device, and the plain optimizer on the host.
        for device, states in counted.items():
            counts = torch.stack([state["step"] for state in states]).float()
            on_device = counts.to(device, non_blocking=True).unbind()
            entries += [(state, "step", n) for state, n in zip(states, on_device, strict=True)]
        with holding(entries):
            result = step(*args, **kwargs)
        for states in counted.values():
            torch._foreach_add_([state["step"] for state in states], 1)
        torch.autograd.graph.increment_version(updated)  # as the plain step does
        return result

    return call


def fuse_optimizer(optimizer: Any) -> Any:
    """Step Adam, AdamW, SGD or Adagrad with its fused kernel, wherever that serves.

    Unlike ``fused=True``, this leaves no trace in a checkpoint, and loading one does not undo it.
    """
    method_of(optimizer, "step").add(Stage.COMPILE, lambda step: _fusing(optimizer, step))
    return optimizer


def _compiled_step(optimizer: Any, step: Function) -> Function:
    compiled, first = torch.compile(step), list[Any]()

    def call(*args: Any, **kwargs: Any) -> Any:
        groups = optimizer.param_groups
        settings = [
            {k: v for k, v in group.items() if k != "params" and not torch.is_tensor(v)}
            for group in groups
        ]
        first[:] = first or settings
        if settings != first:
            return step(*args, **kwargs)
        # On a GPU, some versions of Dynamo turn this on for good.
        with holding((g, "capturable", g.get("capturable", MISSING)) for g in groups):
            return compiled(*args, **kwargs)

    return call


def compile_optimizer(optimizer: Any) -> Any:
    """Compile the step of an optimizer that has no fused kernel.

    With another learning rate or other settings than at first, the plain step runs, since each
    would cost a compile. A learning rate that is a tensor may change freely.
    """
    method_of(optimizer, "step").add(Stage.COMPILE, lambda step: _compiled_step(optimizer, step))
    return optimizer
