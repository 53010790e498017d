"""Follow the step's backward passes, to learn which gradients it takes of each call."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from compile_magic.accuracy.call import CheckedCall
from compile_magic.compiler import backward, hooks
from compile_magic.runtime.user_code import is_users


class Passes:
    """Records the gradients that reach each call. Send each backward pass through ``around``."""

    def __init__(self) -> None:
        self._hooks: dict[CheckedCall, list[Any]] = {}
        self._wanted: tuple[torch.Tensor, ...] = ()
        self._reached: dict[CheckedCall, int] = {}
        """The calls that the running pass has reached, and the order of its gradient there."""
        self._open: set[CheckedCall] = set()
        """The calls whose gradients have a graph, and so may yet be differentiated."""

    def follow(self, call: CheckedCall, name: str, output: torch.Tensor) -> None:
        """Note the gradient that a call's output gets, and whether the step itself looks at it."""
        self._hook(
            call, output, functools.partial(self._at_output, call, name, weakref.ref(output))
        )

    def follows(self, call: CheckedCall) -> bool:
        return call in self._hooks

    def is_done(self, call: CheckedCall) -> bool:
        return bool(call.incoming) and call not in self._open

    def forget(self, call: CheckedCall) -> None:
        self._open.discard(call)
        for hook in self._hooks.pop(call, ()):
            hook.remove()

    def _hook(self, call: CheckedCall, tensor: torch.Tensor, hook: Callable[[Any], None]) -> None:
        self._hooks.setdefault(call, []).append(tensor.register_hook(hook))

    def _at_output(
        self, call: CheckedCall, name: str, reference: Any, gradient: torch.Tensor | None
    ) -> None:
        if gradient is None:
            return
        self._reach(call, 1)
        if (output := reference()) is not None and self._is_looked_at(output):
            call.looked_at.add(name)
        if name not in call.incoming:
            is_broadcast = gradient.layout == torch.strided and not all(gradient.stride())
            call.incoming[name] = gradient.detach() if is_broadcast else gradient.detach().clone()

    def _is_looked_at(self, output: torch.Tensor) -> bool:
        own = (hook for table in hooks.of_tensor(output) for hook in table.values())
        codes = (getattr(hook, "__code__", None) for hook in own)
        has_hook = any(code is not None and is_users(code.co_filename) for code in codes)
        return has_hook or output.retains_grad or any(output is t for t in self._wanted)

    def _reach(self, call: CheckedCall, order: int, *_: Any) -> None:
        self._reached[call] = max(self._reached.get(call, 0), order)
        call.order = max(call.order, order)

    def around(self, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._wanted, self._reached = backward.inputs_of(args), {}
        try:
            results = run(*args, **kwargs)
        finally:
            wanted, self._wanted = self._wanted, ()
        if not backward.makes_graph(args):
            self._open -= self._reached.keys()
            return results
        for call, order in self._reached.items():
            self._open.add(call)
            call.differentiated_by |= set(map(id, wanted)) & set(map(id, call.tensors))
            gradients = results or [t.grad for t in call.tensors if t.is_leaf]
            for gradient in gradients:
                if gradient is not None and gradient.requires_grad:
                    self._hook(call, gradient, functools.partial(self._reach, call, order + 1))
        return results
