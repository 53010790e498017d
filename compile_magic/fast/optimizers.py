"""An optimizer's step in a few kernels. Its settings and its state keep their usual form."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import torch
from torch.autograd.graph import increment_version

from compile_magic.fast.installing import Function, Stage, holding, method_of

_FUSING_DEVICES = ("cpu", "cuda", "mps", "xpu")


def can_fuse_weights(weights: list[torch.Tensor], gradients: list[Any]) -> bool:
    """Whether a fused kernel can walk through each weight and its gradient together."""
    if not all(dtype.is_floating_point for dtype in set(map(attrgetter("dtype"), weights))):
        return False
    if set(map(attrgetter("layout"), gradients)) != {torch.strided}:
        return False
    if all(map(torch.Tensor.is_contiguous, (*weights, *gradients))):
        return True
    return all(
        (weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last))
        and weight.is_cuda
        and weight.stride() == gradient.stride()
        for weight, gradient in zip(weights, gradients, strict=True)
    )


class _CountsOnDevice:
    """Fused and compiled steps count on the device, and the plain step on the host.

    The counts on the host stay the true ones, so a checkpoint is as ever, and so is loading one.
    """

    def __init__(self, *, apart: bool) -> None:
        """With ``apart`` they share no memory, as the compiler needs."""
        self._apart, self._one = apart, torch.ones((), device="cpu")
        self._made: dict[Any, tuple[torch.Tensor, list[torch.Tensor], list[torch.Tensor]]] = {}

    @contextlib.contextmanager
    def of(self, group: dict[str, Any], states: list[Any], device: torch.device) -> Iterator[None]:
        """For a block that makes one step, put these states' counts on the device."""
        on_host: list[Any] = (
            [state.get("step") for state in states] if states and states[0] else [None]
        )
        if device.type == "cpu" or not (torch.is_tensor(on_host[0]) and on_host[0].is_cpu):
            yield
            return
        if (key := (id(group["params"]), device, len(states))) not in self._made:
            views = list(
                (whole := torch.zeros(len(states), dtype=torch.float32, device=device)).unbind()
            )
            self._made[key] = whole, views, [v.clone() for v in views] if self._apart else views
        whole, views, counts = self._made[key]
        whole.copy_(torch.stack(on_host), non_blocking=True)
        if self._apart:
            torch._foreach_copy_(counts, views)
        try:
            for state, count in zip(states, counts, strict=True):
                state["step"] = count
            yield
        finally:
            for state, count in zip(states, on_host, strict=True):
                state["step"] = count
        torch._foreach_add_(on_host, self._one, alpha=1)


def _due(optimizer: Any, group: dict[str, Any]) -> tuple[list[Any], list[Any], Any]:
    """A group's weights that have a gradient, their states, and their device if they have one."""
    weights = [weight for weight in group["params"] if weight.grad is not None]
    devices = set(map(attrgetter("device"), weights))
    return (
        weights,
        list(map(optimizer.state.get, weights)),
        devices.pop() if len(devices) == 1 else None,
    )


def _fusing(optimizer: Any, step: Function) -> Function:
    counts = _CountsOnDevice(apart=False)

    def fuse(group: dict[str, Any], undo: contextlib.ExitStack) -> None:
        """Unless the plain step has yet to make the state."""
        weights, states, device = _due(optimizer, group)
        is_served = device is not None and device.type in _FUSING_DEVICES
        has_state = group.get("momentum") == 0 or all(states)
        if is_served and has_state and can_fuse_weights(weights, [own.grad for own in weights]):
            undo.enter_context(holding([(group, "fused", True), (group, "foreach", None)]))
            undo.enter_context(counts.of(group, states, device))
            undo.callback(increment_version, weights)  # as the plain step does

    def call(*args: Any, **kwargs: Any) -> Any:
        has_closure = any(value is not None for value in (*args, *kwargs.values()))
        with contextlib.ExitStack() as undo:
            for group in () if has_closure else optimizer.param_groups:  # which makes the gradients
                if not (group.get("fused", True) or group.get("differentiable")):
                    fuse(group, undo)
            return step(*args, **kwargs)

    return call


def fuse_optimizer(optimizer: Any) -> Any:
    """Step Adam, AdamW, SGD or Adagrad with its fused kernel, wherever that serves.

    Unlike ``fused=True``, this leaves no trace in a checkpoint, and loading one does not undo it.
    """
    method_of(optimizer, "step").add(Stage.COMPILE, lambda step: _fusing(optimizer, step))
    return optimizer


def _compiled_step(optimizer: Any, step: Function) -> Function:
    compiled, counts, first = torch.compile(step), _CountsOnDevice(apart=True), list[Any]()

    def call(*args: Any, **kwargs: Any) -> Any:
        groups = optimizer.param_groups
        settings = [
            {k: v for k, v in group.items() if k != "params" and not torch.is_tensor(v)}
            for group in groups
        ]
        first[:] = first or settings
        due = [(group, *_due(optimizer, group)) for group in groups]
        # If Dynamo made the state, it would make that of another optimizer: a capturable one.
        has_state = all(all(states) or "capturable" not in group for group, _, states, _ in due)
        has_closure = any(value is not None for value in (*args, *kwargs.values()))
        if settings != first or has_closure or not has_state:
            return step(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            for group, _, states, device in due:
                stack.enter_context(counts.of(group, states, device or torch.device("cpu")))
            return compiled(*args, **kwargs)

    return call


def compile_optimizer(optimizer: Any) -> Any:
    """Compile the step of an optimizer that has no fused kernel.

    With another learning rate or other settings than at first, the plain step runs, since each
    would cost a compile. A learning rate that is a tensor may change freely.
    """
    method_of(optimizer, "step").add(Stage.COMPILE, lambda step: _compiled_step(optimizer, step))
    return optimizer
