"""An optimizer's step in a few kernels. Its settings and its state keep their usual form."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch.autograd.graph import increment_version

from compile_magic.fast.installing import MISSING, Function, Stage, holding, method_of

_FUSING_DEVICES = ("cpu", "cuda", "mps", "xpu")


def _are_alike(weights: list[torch.Tensor], gradients: list[Any]) -> bool:
    """Whether a fused kernel can walk through each weight and its gradient together."""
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


class _Fused:
    """Runs an optimizer's own step with ``fused`` turned on, for the groups that allow it."""

    def __init__(self, optimizer: Any, step: Function) -> None:
        self._optimizer, self._step = optimizer, step
        self._counts: dict[Any, tuple[torch.Tensor, Sequence[torch.Tensor]]] = {}
        self._one = torch.ones((), device="cpu")

    def _fuse(self, group: dict[str, Any], undo: contextlib.ExitStack) -> Function | None:
        """Returns what to do once the step has been made. The plain step makes the first state."""
        if group.get("fused", True) or group.get("differentiable"):
            return None
        weights = [weight for weight in group["params"] if weight.grad is not None]
        states = list(map(self._optimizer.state.get, weights))
        if len(devices := set(map(attrgetter("device"), weights))) != 1:
            return None
        device, dtypes = devices.pop(), set(map(attrgetter("dtype"), weights))
        is_served = device.type in _FUSING_DEVICES and all(d.is_floating_point for d in dtypes)
        has_state = group.get("momentum") == 0 or all(states)
        if not (is_served and has_state and _are_alike(weights, [w.grad for w in weights])):
            return None
        undo.enter_context(holding([(group, "fused", True), (group, "foreach", None)]))
        on_host = [state["step"] for state in states] if "step" in (states[0] or ()) else []
        if device.type == "cpu" or not on_host or not on_host[0].is_cpu:
            return functools.partial(increment_version, weights)  # as the plain step does
        # A fused kernel counts its steps on the device, and the plain optimizer on the host.
        if (key := (id(group), device, len(states))) not in self._counts:
            buffer = torch.zeros(len(states), dtype=torch.float32, device=device)
            self._counts[key] = buffer, buffer.unbind()
        self._counts[key][0].copy_(torch.stack(on_host), non_blocking=True)
        undo.callback(_set_counts, states, on_host)
        _set_counts(states, self._counts[key][1])
        return lambda: (
            increment_version(weights),
            torch._foreach_add_(on_host, self._one, alpha=1),
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if any(value is not None for value in (*args, *kwargs.values())):
            return self._step(*args, **kwargs)  # a closure has yet to make the gradients
        with contextlib.ExitStack() as undo:
            afterwards = [self._fuse(group, undo) for group in self._optimizer.param_groups]
            result = self._step(*args, **kwargs)
        for finish in filter(None, afterwards):
            finish()
        return result


def _set_counts(states: list[Any], counts: Sequence[torch.Tensor]) -> None:
    for state, count in zip(states, counts, strict=True):
        state["step"] = count


def fuse_optimizer(optimizer: Any) -> Any:
    """Step Adam, AdamW, SGD or Adagrad with its fused kernel, wherever that serves.

    Unlike ``fused=True``, this leaves no trace in a checkpoint, and loading one does not undo it.
    """
    method_of(optimizer, "step").add(Stage.COMPILE, functools.partial(_Fused, optimizer))
    return optimizer


def _compiled_step(optimizer: Any, step: Function) -> Function:
    compiled, first, wanted = torch.compile(step), list[Any](), dict[int, Any]()

    def capturable(index: int, group: dict[str, Any]) -> Any:
        """On a GPU some versions of Dynamo turn it on for good, and then depend on that."""
        state = optimizer.state.get(group["params"][0], {})
        is_on_gpu = all(value.is_cuda for value in state.values() if torch.is_tensor(value))
        own = group.get("capturable", MISSING)
        return wanted.get(index, own) if is_on_gpu else own

    def call(*args: Any, **kwargs: Any) -> Any:
        groups = optimizer.param_groups
        settings = [
            {k: v for k, v in group.items() if k != "params" and not torch.is_tensor(v)}
            for group in groups
        ]
        first[:] = first or settings
        if settings != first:
            return step(*args, **kwargs)
        with holding((g, "capturable", capturable(i, g)) for i, g in enumerate(groups)):
            result = compiled(*args, **kwargs)
            wanted.update((i, True) for i, group in enumerate(groups) if group.get("capturable"))
        return result

    return call


def compile_optimizer(optimizer: Any) -> Any:
    """Compile the step of an optimizer that has no fused kernel.

    With another learning rate or other settings than at first, the plain step runs, since each
    would cost a compile. A learning rate that is a tensor may change freely.
    """
    method_of(optimizer, "step").add(Stage.COMPILE, lambda step: _compiled_step(optimizer, step))
    return optimizer
