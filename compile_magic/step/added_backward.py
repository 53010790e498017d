"""The backward pass that ``--train`` adds to a step that only runs forward."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from compile_magic.errors import StepError
from compile_magic.state.nested import tensors_in
from compile_magic.step.definition import RunStep, Step


def _is_loss(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() == 1


class _Backward:
    """Runs a backward pass from a result's own loss, or else from fixed random gradients.

    The gradient of ``.sum()`` would not do: after a LayerNorm it is almost zero everywhere.
    """

    def __init__(self) -> None:
        self._cotangents: dict[tuple[Any, ...], torch.Tensor] = {}

    def _cotangent(self, output: torch.Tensor) -> torch.Tensor:
        key = output.shape, output.dtype, output.device
        if key not in self._cotangents:
            seeded = torch.Generator().manual_seed(0)
            drawn = torch.randn(output.shape, generator=seeded, device="cpu")
            self._cotangents[key] = drawn.to(output.device, output.dtype)
        return self._cotangents[key]

    def __call__(self, result: Any) -> None:
        loss = (
            result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", result)
        )
        outputs = [t for t in tensors_in(loss if _is_loss(loss) else result) if t.requires_grad]
        if not outputs:
            raise StepError(
                "--train needs a result that has a gradient, and this step gives none. Call the "
                "model itself, as in model(x), and let some weights require grad."
            )
        gradients = None if _is_loss(loss) else [self._cotangent(output) for output in outputs]
        device = outputs[0].device.type
        if not torch.is_autocast_enabled(device):
            return torch.autograd.backward(outputs, gradients)
        with torch.autocast(device, enabled=False):  # as in a training loop
            return torch.autograd.backward(outputs, gradients)


def _trainable(value: Any) -> Any:
    """An argument as a tensor that autograd may save, and at which the backward pass stops."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_inference():
        return value.clone()
    return value if value.grad_fn is None else value.detach().requires_grad_().clone()


def with_backward(step: Step, result: Any) -> Step:
    """The step with a backward pass: from its ``result`` if that is a loss, else from each call."""
    backward, ends_in_loss = _Backward(), _is_loss(result)

    def trained(callee: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with torch.enable_grad():
                output = callee(
                    *map(_trainable, args), **{k: _trainable(v) for k, v in kwargs.items()}
                )
                backward(output)
            return output

        return call

    def bind(callees: Sequence[Callable[..., Any]]) -> RunStep:
        if not ends_in_loss:
            return step.bind(list(map(trained, callees)))
        forward = step.bind(callees)
        return lambda: backward(forward())

    return dataclasses.replace(step, bind=bind, modes=step.modes.changed(grad=True))
