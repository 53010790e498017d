"""Run a step once and keep its answer: outputs, loss, gradients, and what it changed in place.

The answer is what the compiled code returns, not what the step makes of it, so that an
``argmax`` or a ``.shape`` afterwards neither hides an error nor invents one.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from compile_magic.compiler import backward, tensors
from compile_magic.compiler.dynamo.frames import never_compile
from compile_magic.compiler.eager_trace import in_backward
from compile_magic.state.nested import flatten, tensors_in
from compile_magic.step.hooks import around_backward, around_optimizers, closure_in

Answer = dict[str, Any]
"""Values by name. Tensors are copies on the host: a CUDA graph overwrites its own."""

GRADIENT = ".grad"
_CALLS_OF_A_KIND = 2
_MOST_BYTES = 2**31


class _Enough(BaseException):
    """Ends a long step early. Not an Exception, so that the user's code cannot swallow it."""


def _copy(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    value = value.detach()
    if hasattr(value, "to_local"):  # a DTensor
        value = value.to_local()
    if value.is_nested:
        value = torch.cat([part.reshape(-1) for part in value.unbind()])
    value = value.dequantize() if value.is_quantized else value
    return value.to_dense().to("cpu", copy=True).resolve_conj().as_subclass(torch.Tensor)


@dataclass
class Recorder:
    """Collects one run's answer. Pass ``wrap`` to the runner, then call ``run``."""

    objects: list[Any]
    weights: Mapping[str, torch.Tensor]
    """The tensors whose gradients count."""
    changed: Mapping[str, torch.Tensor]
    """The inputs and buffers that the step changes in place."""
    named_outputs: bool = False
    is_generation: bool = False
    follow: Answer | None = None
    """Outputs to go on from, in place of the run's own, so that it picks the same tokens."""
    is_training: bool = False
    answer: Answer = field(default_factory=dict)
    is_whole: bool = True
    """False if the step gave more than can be kept."""
    _calls: Counter[str] = field(default_factory=Counter)
    _kinds: Counter[Any] = field(default_factory=Counter)
    _has_news: bool = True
    _depth: int = 0
    _bytes: int = 0

    def wrap(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def recorded(*args: Any, **kwargs: Any) -> Any:
            self._depth += 1
            try:
                result = function(*args, **kwargs)
            finally:
                self._depth -= 1
            if not in_backward():  # checkpointing calls it again there
                self._returned(name, (args, kwargs), result)
            return result

        never_compile(recorded)
        return functools.update_wrapper(recorded, function, updated=())

    def _is_news(self, name: str, arguments: Any) -> bool:
        """Of a training loop's calls, those that may reach a graph which is not yet checked."""
        kind = name, torch.is_grad_enabled(), *(tensor.shape for tensor in tensors_in(arguments))
        self._kinds[kind] += 1
        return self._kinds[kind] <= _CALLS_OF_A_KIND

    def _returned(self, name: str, arguments: Any, result: Any) -> None:
        label = self._numbered(f"{name} output" if self.named_outputs else "output")
        if self.is_training and not self._is_news(name, arguments):
            return
        self._has_news = True
        if self._bytes > _MOST_BYTES:
            self.is_whole = False
            return
        for key, value in flatten(result, label, objects=not self.is_generation):
            self._keep(key, value)
            lead = (self.follow or {}).get(key)
            if isinstance(lead, torch.Tensor) and getattr(value, "shape", None) == lead.shape:
                value.detach().copy_(lead)

    def _numbered(self, label: str) -> str:
        self._calls[label] += 1
        return _nth(self._calls[label], label)

    def _keep(self, name: str, value: Any) -> None:
        self.answer[name] = _copy(value)
        self._bytes += value.numel() * 4 if isinstance(value, torch.Tensor) else 0

    def _backward(
        self, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        asked = backward.asked_for(args, kwargs)
        if asked is not None and self._depth:  # it is a part of the target's own answer
            return run(*args, **kwargs)
        label = self._numbered("loss")
        number = self._calls["loss"]
        if not self._has_news and number > _CALLS_OF_A_KIND:
            return run(*args, **kwargs)
        if number > 1 and self._bytes > _MOST_BYTES:
            self.is_whole = False
            raise _Enough
        self._has_news = False
        if losses := [root for root in tensors.leaves(args[0]) if root.numel() == 1]:
            self._keep(label, losses[0])
        result = run(*args, **kwargs)
        if asked is None:
            gradients = {name: weight.grad for name, weight in self.weights.items()}
        else:
            names = {id(weight): name for name, weight in self.weights.items()}
            pairs = enumerate(zip(asked, result, strict=True))
            gradients = {names.get(id(x), f"input {i}"): gradient for i, (x, gradient) in pairs}
        for name, gradient in gradients.items():
            if gradient is not None:
                self._keep(_nth(number, name + GRADIENT), gradient)
        return result

    def run(self, step: Callable[[], Any]) -> Answer:
        """Optimizers do not step in here: the gradients are the compiled code's whole effect."""
        with contextlib.ExitStack() as stack:
            for weight in self.weights.values():
                stack.callback(setattr, weight, "grad", weight.grad)
                weight.grad = None
            stack.enter_context(around_backward(self._backward))
            stack.enter_context(around_optimizers(self.objects, _closure_alone))
            with contextlib.suppress(_Enough):
                step()
        for name, tensor in self.changed.items():
            self._keep(f"{name} (changed in place)", tensor)
        return self.answer


def _nth(number: int, label: str) -> str:
    return label if number == 1 else f"call {number}: {label}"


def _closure_alone(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    closure = closure_in(args, kwargs)
    with torch.enable_grad():
        return None if closure is None else closure()
