"""Compile with the weights as constants, which Inductor folds and packs for its kernels."""

from __future__ import annotations

import contextlib
import copy
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch._inductor.config

from compile_magic.fast.compiling import compiling
from compile_magic.fast.installing import Function, Layer, Stage, faster_for, holding, result_for
from compile_magic.fast.weights import Weights, once_per_generate

_MOST_FREEZES = 3
"""Each costs a compile. Weights that change more often than this are not worth freezing."""


def _versions(inputs: tuple[Any, ...]) -> list[Any]:
    """A tensor of inference mode counts none, so it is taken to change."""
    tensors = (value for value in inputs if isinstance(value, torch.Tensor))
    return [object() if tensor.is_inference() else tensor._version for tensor in tensors]


class _Frozen:
    """Calls a function frozen while its weights stay as they were, and else compiled as usual."""

    def __init__(self, function: Function, owner: Any, arguments: dict[str, Any]) -> None:
        self._function, self._arguments = function, arguments
        self._owners = [owner] if isinstance(owner, torch.nn.Module) else []
        self._unfrozen = compiling(**arguments)(function)
        self._freezes, self._thread = 0, threading.local()
        self._start_again()

    def _start_again(self) -> None:
        self._graphs: list[torch.nn.Module] = []
        self._weights: Weights | None = None
        self._is_stale, self._freezes = False, self._freezes + 1
        # A new function makes a new backend, for which Dynamo has no code yet.
        around = functools.partial(self._unless_stale)
        self._frozen = compiling(**self._arguments, around=(around,))(self._function)

    def _unless_stale(self, graph: torch.fx.GraphModule) -> Layer:
        """A graph holds the weights that it freezes, also those of other models that it calls."""
        self._graphs.append(plain := torch.fx.GraphModule(graph, copy.deepcopy(graph.graph)))
        own, is_pure = Weights([plain]), False
        self._weights = Weights([*self._owners, *self._graphs])

        def call(compiled: Function, *inputs: Any) -> Any:
            nonlocal is_pure
            if not self._is_stale and "is_checked" in vars(self._thread):
                return compiled(*inputs)
            if not self._is_stale and is_pure:  # so a stale result can be thrown away
                self._is_stale, result = own.had_other_values_before(lambda: compiled(*inputs))
            elif not self._is_stale and not own.have_other_values():
                before, result = _versions(inputs), compiled(*inputs)
                is_pure = _versions(inputs) == before
            else:
                self._is_stale = True
            return plain(*inputs) if self._is_stale else result

        return lambda compiled: functools.partial(call, compiled)

    def _follow_the_weights(self) -> None:
        if self._is_stale or (self._weights and self._weights.were_replaced_or_updated()):
            self._start_again()

    @contextlib.contextmanager
    def checked(self) -> Iterator[None]:
        """Look at the weights now, and not again in the block."""
        self._is_stale |= bool(self._weights and self._weights.have_other_values())
        self._follow_the_weights()
        with holding([(vars(self._thread), "is_checked", True)]):
            yield

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if "is_checked" not in vars(self._thread) and not torch.is_grad_enabled():
            self._follow_the_weights()
        if torch.is_grad_enabled() or self._freezes > _MOST_FREEZES:
            return self._unfrozen(*args, **kwargs)
        # Dynamo must know of freezing too, and it sees none of Inductor's options.
        with torch._inductor.config.patch(freezing=True):
            return self._frozen(*args, **kwargs)


def compile_frozen(target: Any, **arguments: Any) -> Any:
    """As ``compile``, and with gradients off the weights are frozen into the compiled code.

    When the weights change it compiles again. After the third change it stops freezing them.
    """
    faster, latest = faster_for(target), list[_Frozen]()

    def layer(function: Function) -> Function:
        latest[:] = [_Frozen(function, faster.owner, arguments)]
        return latest[0]

    faster.add(Stage.COMPILE, layer)
    once_per_generate(faster, Stage.DECODING, lambda: latest[0].checked())
    return result_for(faster)
